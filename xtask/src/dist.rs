//! The packages: for Debian, for RPM and for pip, a tarball, and an image.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{cargo, output, prepend_path, run};
use crate::{ebpf, image, target_dir, tools, workspace};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
const PROGRAMS: [&str; 2] = ["profilerd", "profctl"];
const TARGET: &str = "x86_64-unknown-linux-gnu";
/// That of RHEL 8 and Debian 10.
pub const OLDEST_GLIBC: &str = "2.28";
const CERTIFICATES: &str = "/etc/ssl/certs/ca-certificates.crt";

pub struct Dist {
    pub deb: PathBuf,
    pub rpm: PathBuf,
    pub wheel: PathBuf,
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

/// Zig's linker has every old glibc's symbols. Gives the folder of the programs.
pub fn compile() -> Result<PathBuf> {
    ebpf::install()?;
    let mut build = cargo();
    prepend_path(&mut build, &tools::install_packagers()?)?;
    build.args(["zigbuild", "--release", "--locked", "--package=profiler-daemon", "--package=profctl"]);
    run(build.arg(format!("--target={TARGET}.{OLDEST_GLIBC}")))?;
    Ok(target_dir().join(TARGET).join("release"))
}

pub fn build(folder: &Path) -> Result<Dist> {
    let programs = compile()?;
    if folder.exists() {
        std::fs::remove_dir_all(folder)?;
    }
    let name = format!("profilerd-{VERSION}");
    let (tree, root) = (folder.join(&name), folder.join("image"));
    let (tarball, image) =
        (folder.join(format!("{name}-x86_64.tar.gz")), folder.join(format!("{name}-image.tar")));
    fill_tree(&tree, &programs)?;
    fill_image(&root, &tree)?;
    run(Command::new("chmod").args(["-R", "go=rX"]).args([&tree, &root]))?;
    image::tar(&tarball, folder, &[&name])?;
    image::write(&image, &root, &format!("localhost/profilerd:{VERSION}"), "/usr/bin/profilerd")?;
    let (rpm, wheel) = (rpm(&tree, folder)?, wheel(&tree, folder)?);
    let deb = deb(&tree, folder)?;
    [tree, root].iter().try_for_each(std::fs::remove_dir_all)?;
    Ok(Dist { deb, rpm, wheel, tarball, image })
}

fn rpm(tree: &Path, folder: &Path) -> Result<PathBuf> {
    let (work, mut rpmbuild) = (folder.join("rpmbuild"), Command::new("rpmbuild"));
    rpmbuild.arg(format!("--define=version {VERSION}"));
    for (name, path) in [("tree", tree), ("_topdir", &work), ("_dbpath", &work), ("_rpmdir", folder)] {
        rpmbuild.arg(format!("--define={name} {}", path.display()));
    }
    output(rpmbuild.args(["--quiet", "-bb"]).arg(workspace().join("deploy/profilerd.spec")))?;
    std::fs::remove_dir_all(work)?;
    Ok(folder.join(format!("profilerd-{VERSION}-1.x86_64.rpm")))
}

/// Only the two programs, which pip puts beside its own.
fn wheel(tree: &Path, folder: &Path) -> Result<PathBuf> {
    let (work, name) = (folder.join("wheel"), format!("profilerd-{VERSION}"));
    let tag = format!("py3-none-manylinux_{}_x86_64", OLDEST_GLIBC.replace('.', "_"));
    for program in PROGRAMS {
        install(
            tree.join("usr/bin").join(program),
            &work.join(format!("{name}.data/scripts/{program}")),
            "755",
        )?;
    }
    let info = work.join(format!("{name}.dist-info"));
    let (license, readme) =
        (env!("CARGO_PKG_LICENSE"), std::fs::read_to_string(workspace().join("README.md"))?);
    let metadata = format!(
        "Metadata-Version: 2.4\nName: profilerd\nVersion: {VERSION}\nSummary: An always-on, system-wide eBPF profiler\n\
         License-Expression: {license}\nLicense-File: LICENSE-MIT\nDescription-Content-Type: text/markdown\n\n{readme}"
    );
    write(&info.join("METADATA"), &metadata)?;
    write(
        &info.join("WHEEL"),
        &format!("Wheel-Version: 1.0\nGenerator: xtask\nRoot-Is-Purelib: false\nTag: {tag}"),
    )?;
    install("LICENSE-MIT", &info.join("licenses/LICENSE-MIT"), "644")?;
    output(
        Command::new(tools::install_packagers()?.join("wheel")).arg("pack").arg(&work).arg("-d").arg(folder),
    )?;
    std::fs::remove_dir_all(work)?;
    Ok(folder.join(format!("{name}-{tag}.whl")))
}

/// It adds its own files to the tree.
fn deb(tree: &Path, folder: &Path) -> Result<PathBuf> {
    let deb = folder.join(format!("profilerd_{VERSION}_amd64.deb"));
    run(Command::new("cp").arg("-r").arg(workspace().join("deploy/debian")).arg(tree.join("DEBIAN")))?;
    let control = std::fs::read_to_string(tree.join("DEBIAN/control"))?;
    write(
        &tree.join("DEBIAN/control"),
        control.replace("@VERSION@", VERSION).replace("@GLIBC@", OLDEST_GLIBC).trim_end(),
    )?;
    run(Command::new("chmod").args(["-R", "go=rX"]).arg(tree.join("DEBIAN")))?;
    output(Command::new("dpkg-deb").args(["--root-owner-group", "-Zgzip", "--build"]).args([tree, &deb]))?;
    Ok(deb)
}

/// The files as they lie on a host.
fn fill_tree(tree: &Path, programs: &Path) -> Result<()> {
    let (bin, share) = (tree.join("usr/bin"), tree.join("usr/share"));
    for program in PROGRAMS {
        install(programs.join(program), &bin.join(program), "755")?;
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
