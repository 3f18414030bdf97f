//! Kernels with known faults, or with a misleading version. The running one is made to look like them, in a mount namespace of the test's own.

use std::process::Command;

use profiler_tests::{Daemon, Scratch, field, program, stdout};

/// Runs the rest of the command with files of `/proc` replaced.
fn disguised(scratch: &Scratch, files: &[(&str, &str)]) -> Command {
    let mounts = files.iter().map(|(name, text)| {
        let stand_in = scratch.path(&name.replace('/', "-"));
        std::fs::write(&stand_in, text).unwrap();
        format!("mount --bind {stand_in} /proc/{name} && ")
    });
    let mut unshare = Command::new("unshare");
    unshare.args(["--mount", "sh", "-c", &(mounts.collect::<String>() + r#"exec "$@""#), "sh"]);
    unshare
}

fn start(mut command: Command, options: &[&str]) -> Result<Daemon, String> {
    Daemon::try_start(
        command.arg(program("profilerd")).args(["--pid", &std::process::id().to_string()]).args(options),
    )
}

#[test]
fn a_kernel_that_may_lock_up_needs_its_patch_or_the_operators_word() {
    let (scratch, symbols) = (Scratch::default(), std::fs::read_to_string("/proc/kallsyms").unwrap());
    let release = ("sys/kernel/osrelease", "6.1.0-9-amd64");
    let [old, fixed] =
        ["#1 SMP Debian 6.1.27-1", "#1 SMP Debian 6.1.37-1"].map(|text| ("sys/kernel/version", text));
    // The function that the patch calls, somewhere else: so nothing calls it.
    let moved = format!("ffffffff80000000 T nmi_uaccess_okay\n{symbols}");
    let hidden = "0000000000000000 T nmi_uaccess_okay\n0000000000000000 T copy_from_user_nofault\n";
    let doctor = |files: &[(&str, &str)]| {
        let output = disguised(&scratch, files).arg(program("profctl")).arg("doctor").output().unwrap();
        (output.status.success(), String::from_utf8(output.stdout).unwrap())
    };

    let (approves, said) = doctor(&[release, old]);
    assert!(approves && said.contains("6.1.0-9-amd64 (6.1.27)") && said.contains("has the patch"), "{said}");
    for (symbols, words) in [(&*moved, "it lacks the patch"), (hidden, "its addresses are hidden")] {
        let files = [release, old, ("kallsyms", symbols)];
        let refusal = start(disguised(&scratch, &files), &[]).err().unwrap();
        assert!(refusal.contains(words) && refusal.contains("ALLOW_UNSAFE_KERNEL"), "{refusal}");
        let (approves, said) = doctor(&files);
        assert!(!approves && said.contains(words), "{said}");
    }
    start(disguised(&scratch, &[release, old, ("kallsyms", &moved)]), &["--allow-unsafe-kernel"]).unwrap();
    start(disguised(&scratch, &[release, fixed, ("kallsyms", hidden)]), &[]).unwrap();
}

#[test]
fn a_kernel_that_calls_itself_5_14_is_judged_by_its_features() {
    const NO_PREALLOCATION: &str = "map_flags:\t0x1\n";
    const BTF: &str = "/sys/kernel/btf/vmlinux";
    let scratch = Scratch::default();
    let (mut types, without_allocator) = (std::fs::read(BTF).unwrap(), scratch.path("btf"));
    let name = b"\0bpf_mem_alloc\0";
    let place = types.windows(name.len()).position(|bytes| bytes == name).unwrap();
    types[place + 1] = b'x';
    std::fs::write(&without_allocator, types).unwrap();
    for (btf, expected) in [(&*without_allocator, false), (BTF, true)] {
        let mut command = disguised(&scratch, &[("sys/kernel/osrelease", "5.14.0-570.12.1.el9_6.x86_64")]);
        command.args(["sh", "-c", &format!(r#"mount --bind {btf} {BTF} && exec "$@""#), "sh"]);
        let daemon = start(command, &["--off-cpu"]).unwrap();
        let files = std::fs::read_dir(format!("/proc/{}/fdinfo", daemon.process.pid())).unwrap();
        let mut infos = files.filter_map(|file| std::fs::read_to_string(file.ok()?.path()).ok());
        let allocates =
            infos.any(|info| field(&info, "map_type:") == Some(1.0) && info.contains(NO_PREALLOCATION));
        assert_eq!(allocates, expected, "{btf}");
        assert!(
            stdout(daemon.profctl().args(["dump", "--pid", &std::process::id().to_string()]))
                .contains("Thread")
        );
    }
}
