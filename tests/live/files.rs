//! Where names come from.

use std::process::Command;

use profiler_tests::{Background, Scratch, Source, Table, assert_in, profctl, record, stdout, workload};

fn shell(scratch: &Scratch, script: &str) {
    stdout(Command::new("sh").args(["-ec", script]).current_dir(scratch.path("")));
}

fn json(record: &mut Command) -> Table {
    serde_json::from_str(&stdout(record)).unwrap()
}

#[test]
fn a_replaced_program_keeps_its_own_names() {
    let scratch = Scratch::default();
    let [old, new] = ["old", "new"].map(|name| scratch.compile_lives(name, &[]));
    let running = Background::spawn(Command::new(&old).args(["spin", "600"]));
    std::fs::rename(new, &old).unwrap();
    let table = json(profctl().args(["record", "-fjson", "-d0.3s", "--pid", &running.pid()]));
    assert_in("its share", table.percent(table.row("old").cumul), 99.0..);
}

#[test]
fn one_path_in_two_mount_namespaces_is_two_programs() {
    let scratch = Scratch::default();
    for name in ["plain", "layered"] {
        scratch.compile_lives(name, &[]);
    }
    let script = format!(
        "cd {}; mkdir app layers
        unshare --mount sh -ec 'mount -t tmpfs tmpfs app; cp plain app/run; app/run spin 0.3' &
        unshare --mount sh -ec 'mount -t tmpfs tmpfs layers; mkdir layers/upper layers/work; mkdir lower; cp layered lower/run
            mount -t overlay overlay -o lowerdir=lower,upperdir=layers/upper,workdir=layers/work app; app/run spin 0.6'
        wait",
        scratch.path("")
    );
    let recorded = record(&["sh", "-ec", &script]);
    let table = recorded.table(&["--comm=run"]);
    for (name, seconds) in [("plain", 0.3), ("layered", 0.6)] {
        recorded.steal.assert_seconds(name, table.seconds(table.row(name).cumul), seconds, 0.9..1.1);
    }
}

#[test]
fn a_program_in_a_memfd_is_named() {
    let scratch = Scratch::default();
    let [loader, loaded] = ["loader", "loaded"].map(|name| scratch.compile_lives(name, &[]));
    let stacks = record(&[&loader, "memfd", &loaded, "spin", "0.3"]).folded(&[]);
    stacks.assert_nearly_all("loaded", 250, |stack| stack[0] == "_start");
}

#[test]
fn names_come_from_gnu_debugdata() {
    let scratch = Scratch::default();
    let program = scratch.compile_lives("packed", &[]);
    shell(
        &scratch,
        "objcopy --only-keep-debug packed mini; xz mini; strip packed; objcopy --add-section .gnu_debugdata=mini.xz packed",
    );
    assert!(record(&[&program, "spin", "0.2"]).table(&[]).row("packed").cumul > 150);
}

#[test]
fn a_debug_file_is_found_by_build_id_in_the_processs_own_root() {
    let scratch = Scratch::default();
    let program = scratch.compile_lives("split", &["-g", "-Wl,--build-id=0xabcdef12"]);
    shell(
        &scratch,
        "mkdir -p debug/.build-id/ab; objcopy --only-keep-debug split debug/.build-id/ab/cdef12.debug; strip split",
    );
    let script = format!("mount --bind {} /usr/lib/debug; {program} spin 0.2", scratch.path("debug"));
    let table = record(&["unshare", "--mount", "sh", "-ec", &script]).table(&[]);
    assert_eq!(table.row("split").file, Some(workload("lives.c")));
}

#[test]
fn debuginfod_is_asked_only_when_it_is_configured() {
    let scratch = Scratch::default();
    let program = scratch.compile_lives("served", &["-g", "-Wl,--build-id"]);
    shell(&scratch, "mkdir files; objcopy --only-keep-debug served files/served.debug; strip served");
    // elfutils' server listens on every address, so it gets a network of its own.
    let script = format!(
        "ip link set lo up; DEBUGINFOD_URLS= debuginfod -F -d :memory: -p 8002 {} 2>/dev/null &
        until debuginfod-find debuginfo {program} >/dev/null 2>&1; do kill -0 $!; rm -rf $DEBUGINFOD_CACHE_PATH; sleep 0.1; done
        \"$0\" record -fjson {program} spin 0.2
        PROFILERD_DEBUGINFOD=$DEBUGINFOD_URLS \"$0\" record -fjson {program} spin 0.2
        kill $!",
        scratch.path("files")
    );
    let mut command = Command::new("unshare");
    command.args(["--net", "timeout", "30", "sh", "-ec", &script]).arg(profiler_tests::program("profctl"));
    command
        .env("DEBUGINFOD_URLS", "http://127.0.0.1:8002")
        .env("DEBUGINFOD_CACHE_PATH", scratch.path("cache"));
    let printed = stdout(command.env_remove("SUDO_UID").env("NO_PROXY", "*").env("no_proxy", "*"));
    let tables: Vec<Table> = printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(tables[0].rows[0].name.starts_with("served+0x"));
    assert_eq!(tables[1].row("served").file, Some(workload("lives.c")));
}
