//! The Debian package, the tarball and the image, from the release binaries.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{output, run};
use crate::{image, target_dir, tools, workspace};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
const PROGRAMS: [&str; 2] = ["profilerd", "profctl"];
const CERTIFICATES: &str = "/etc/ssl/certs/ca-certificates.crt";

pub struct Dist {
    pub deb: PathBuf,
    pub tarball: PathBuf,
    pub image: PathBuf,
}

fn install(from: impl AsRef<Path>, to: &Path, mode: &str) -> Result<()> {
    run(Command::new("install").args(["-D", "-m", mode]).arg(workspace().join(from)).arg(to))
}

fn write(path: &Path, text: &str) -> Result<()> {
    std::fs::create_dir_all(path.parent().context("no folder")?)?;
    Ok(std::fs::write(path, format!("{text}\n"))?)
}

pub fn build(folder: &Path) -> Result<Dist> {
    if folder.exists() {
        std::fs::remove_dir_all(folder)?;
    }
    let name = format!("profilerd-{VERSION}");
    let (tree, root) = (folder.join(&name), folder.join("image"));
    let dist = Dist {
        deb: folder.join(format!("profilerd_{VERSION}_amd64.deb")),
        tarball: folder.join(format!("{name}-x86_64.tar.gz")),
        image: folder.join(format!("{name}-image.tar")),
    };
    fill_tree(&tree)?;
    fill_image(&root, &tree)?;
    run(Command::new("chmod").args(["-R", "go=rX"]).args([&tree, &root]))?;
    image::tar(&dist.tarball, folder, &[&name])?;
    image::write(&dist.image, &root, &format!("localhost/profilerd:{VERSION}"), "/usr/bin/profilerd")?;

    run(Command::new("cp").arg("-r").arg(workspace().join("deploy/debian")).arg(tree.join("DEBIAN")))?;
    let glibc = output(Command::new("getconf").arg("GNU_LIBC_VERSION"))?.replace("glibc ", "");
    let control = std::fs::read_to_string(tree.join("DEBIAN/control"))?;
    write(
        &tree.join("DEBIAN/control"),
        control.replace("@VERSION@", VERSION).replace("@GLIBC@", &glibc).trim_end(),
    )?;
    run(Command::new("chmod").args(["-R", "go=rX"]).arg(tree.join("DEBIAN")))?;
    output(
        Command::new("dpkg-deb").args(["--root-owner-group", "-Zgzip", "--build"]).args([&tree, &dist.deb]),
    )?;
    [tree, root].iter().try_for_each(std::fs::remove_dir_all)?;
    Ok(dist)
}

/// The files as they lie on a host.
fn fill_tree(tree: &Path) -> Result<()> {
    let (bin, share) = (tree.join("usr/bin"), tree.join("usr/share"));
    for program in PROGRAMS {
        install(target_dir().join("release").join(program), &bin.join(program), "755")?;
        run(Command::new("strip").arg(bin.join(program)))?;
        let option = if program == "profctl" { "completions" } else { "--completions" };
        for (shell, path) in [
            ("bash", format!("bash-completion/completions/{program}")),
            ("zsh", format!("zsh/vendor-completions/_{program}")),
            ("fish", format!("fish/vendor_completions.d/{program}.fish")),
        ] {
            write(&share.join(path), &output(Command::new(bin.join(program)).args([option, shell]))?)?;
        }
    }
    write(
        &share.join("man/man8/profilerd.8"),
        &output(Command::new(bin.join("profilerd")).args(["--config=/dev/null", "--manual"]))?,
    )?;
    std::fs::create_dir(share.join("man/man1"))?;
    run(Command::new(bin.join("profctl")).arg("manuals").arg(share.join("man/man1")))?;
    run(Command::new("gzip").arg("-9nr").arg(share.join("man")))?;
    for (from, to) in [
        ("deploy/profilerd.service", "usr/lib/systemd/system/profilerd.service"),
        ("deploy/profilerd.sysusers", "usr/lib/sysusers.d/profilerd.conf"),
        ("deploy/profilerd.toml", "etc/profilerd/profilerd.toml"),
        ("tools/mypyc_trace.py", "usr/share/profilerd/mypyc_trace.py"),
        ("README.md", "usr/share/doc/profilerd/README.md"),
        ("LICENSE-MIT", "usr/share/doc/profilerd/copyright"),
    ] {
        install(from, &tree.join(to), "644")?;
    }
    run(Command::new("cp").arg("-r").arg(workspace().join("docs")).arg(share.join("doc/profilerd")))
}

/// The programs and this machine's libraries for them, and no shell.
fn fill_image(root: &Path, tree: &Path) -> Result<()> {
    for program in PROGRAMS.map(|program| Path::new("usr/bin").join(program)) {
        install(tree.join(&program), &root.join(&program), "755")?;
        for library in output(Command::new("ldd").arg(tree.join(&program)))?.split_whitespace() {
            library.strip_prefix('/').map(|path| install(library, &root.join(path), "755")).transpose()?;
        }
    }
    install(CERTIFICATES, &root.join(&CERTIFICATES[1..]), "644")
}

/// `deploy/kubernetes.yaml`: the chart with its defaults.
pub fn manifests() -> Result<String> {
    let mut helm = Command::new(tools::kubernetes("helm"));
    let rendered = output(
        helm.args(["template", "profilerd", "deploy/chart", "--namespace=profilerd"])
            .current_dir(workspace()),
    )?;
    let namespace = "apiVersion: v1\nkind: Namespace\nmetadata:\n  name: profilerd\n  labels:\n    pod-security.kubernetes.io/enforce: privileged";
    Ok(format!("# Rendered from deploy/chart by `cargo xtask manifests`.\n{namespace}\n{rendered}\n"))
}
