//! Debian's kernel under QEMU, in software emulation and without a network.

use std::process::Command;

use xtask::tools::{guest_root, qemu_root};

use crate::{Scratch, program, stdout};

/// Runs a shell script as root in `/work`, beside our programs and `files`. Returns what it printed.
pub fn run(cpus: u32, script: &str, files: &[String]) -> String {
    let scratch = Scratch::default();
    let (root, disk, console, printed) =
        (scratch.path("root"), scratch.path("disk"), scratch.path("console"), scratch.path("out"));
    stdout(Command::new("cp").arg("-a").arg(guest_root()).arg(&root));
    std::fs::remove_dir_all(format!("{root}/lib/modules")).unwrap();
    for folder in ["work", "dev"] {
        std::fs::create_dir(format!("{root}/{folder}")).unwrap();
    }
    std::fs::write(format!("{root}/work/script"), script).unwrap();
    let ours = [program("profilerd"), program("profctl"), xtask::workspace().join("tests/guest/init")];
    stdout(Command::new("cp").args(ours).args(files).arg(format!("{root}/work")));
    stdout(Command::new("mkfs.ext4").args(["-q", "-d", &root, &disk, "1G"]));

    let mut boot = std::fs::read_dir(guest_root().join("boot")).unwrap().map(|entry| entry.unwrap().path());
    let kernel = boot.find(|path| path.to_string_lossy().contains("/vmlinuz-")).unwrap();
    let qemu = qemu_root().join("usr");
    let mut command = Command::new("timeout");
    command.arg("900").arg(qemu.join("bin/qemu-system-x86_64"));
    let libraries = [qemu.clone(), qemu_root()].map(|prefix| prefix.join("lib/x86_64-linux-gnu"));
    command.env("LD_LIBRARY_PATH", std::env::join_paths(libraries).unwrap());
    command.env("QEMU_MODULE_DIR", qemu.join("lib/x86_64-linux-gnu/qemu"));
    for firmware in ["share/qemu", "share/seabios"] {
        command.arg("-L").arg(qemu.join(firmware));
    }
    command.args([
        "-accel",
        "tcg",
        "-smp",
        &cpus.to_string(),
        "-m",
        "1G",
        "-nodefaults",
        "-display",
        "none",
        "-no-reboot",
    ]);
    command.args(["-serial", &format!("file:{console}"), "-serial", &format!("file:{printed}")]);
    command.args([
        "-drive",
        &format!("file={disk},format=raw,if=none,id=d"),
        "-device",
        "nvme,drive=d,serial=1",
    ]);
    let options = "root=/dev/nvme0n1 rw rootwait console=ttyS0 quiet panic=-1 mitigations=off preempt=full init=/work/init";
    stdout(command.arg("-kernel").arg(kernel).args(["-append", options]));
    println!("{}", String::from_utf8_lossy(&std::fs::read(console).unwrap()));
    std::fs::read_to_string(printed).unwrap().replace('\r', "")
}
