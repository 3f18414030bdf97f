# `cargo xtask dist` defines the version, and the tree of files that are built already.
%global _build_id_links none
%global _rpmfilename %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm
%global __os_install_post %{nil}
%global __requires_exclude_from ^/usr/share/

Name: profilerd
Version: %{version}
Release: 1
Summary: Always-on, system-wide eBPF profiler
License: MIT OR Apache-2.0
Requires(post): systemd

%description
profilerd samples whole Python, Cython, native and kernel stacks of every
process, and keeps a week of them. profctl asks it where the time went, and
counts calls exactly.

%install
cp -a %{tree}/. %{buildroot}
mv %{buildroot}/usr/share/zsh/vendor-completions %{buildroot}/usr/share/zsh/site-functions

%post
systemd-sysusers profilerd.conf
# An upgrade leaves a service that was turned off as it is.
if [ "$1" = 1 ]; then
    systemctl enable --quiet profilerd.service
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    if systemctl is-enabled --quiet profilerd.service; then action=restart; else action=try-restart; fi
    systemctl "$action" profilerd.service || echo "profilerd did not start: run 'sudo profctl doctor'" >&2
fi

%preun
if [ "$1" = 0 ]; then
    systemctl disable --quiet profilerd.service
    if [ -d /run/systemd/system ]; then systemctl stop profilerd.service; fi
fi

%postun
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
fi

%files
%dir /etc/profilerd
%config(noreplace) /etc/profilerd/profilerd.toml
/usr/bin/*
/usr/lib/systemd/system/*
/usr/lib/sysusers.d/*
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
/usr/share/man/man?/*
/usr/share/profilerd
%doc /usr/share/doc/profilerd
