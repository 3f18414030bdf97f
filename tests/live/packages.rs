//! What users install.

use std::process::Command;

use profiler_tests::{Scratch, Table, guest, stdout, workload};

const SYSTEMD: &str = r#"
set -e
trap 'journalctl -u profilerd -o cat -n 20 >&2' ERR
dpkg -i profilerd_*.deb 2>&1 | grep -v 'files list file' >&2
systemd-analyze verify --man=no --recursive-errors=no /usr/lib/systemd/system/profilerd.service
systemd-run --quiet --wait --unit shop --uid 1 python3 /work/deep.py 20 3
profctl query --format json --frames managed --unit shop
systemctl restart profilerd
profctl query --format json --frames managed --unit shop.service
echo "== $(systemctl show profilerd -p ActiveState -p NRestarts -p Type | sort | tr '\n' ' ')"
echo "== $(stat -c '%U %G %a' /run/profilerd/profilerd.sock) $(stat -c %a /var/lib/profilerd)"
echo "== $(journalctl -u profilerd -p info -o json | grep -c '"TARGET":"profiler_daemon"')"
echo "== $(setpriv --reuid 1 --regid 1 --clear-groups profctl status 2>&1)"
echo "== $(setpriv --reuid 1 --regid 1 --groups profilerd profctl status | grep -c 'problem\|cut off')"
echo "== $(profctl query --focus '^do_syscall_64$' --limit 0 | head -1)"
systemd-run --quiet --unit served python3 /work/deep.py 2 600; sleep 3
echo "== $(profctl calls -d 1s --match '*thread_time*' --match burn --pid "$(systemctl show served -P MainPID)" 2>&1 | tr '\n' ' ')"
systemd-analyze security --no-pager profilerd | tail -1
dpkg --purge profilerd >/dev/null 2>&1
echo "== $(systemctl is-active profilerd)"
"#;

#[test]
fn the_package_installs_a_service_that_profiles_other_units() {
    let scratch = Scratch::default();
    let dist = xtask::dist::build(scratch.path("dist").as_ref()).unwrap();
    let listed = stdout(Command::new("dpkg-deb").arg("--contents").arg(&dist.deb));
    for file in ["man8/profilerd.8.gz", "man1/profctl-query.1.gz", "bash-completion/completions/profctl"] {
        assert!(listed.contains(file), "{listed}");
    }
    let printed = guest::run_on_node(
        SYSTEMD,
        &[dist.deb.display().to_string(), workload("deep.py"), workload("burning.py")],
        None,
    );
    let lines: Vec<&str> = printed.lines().map(|line| line.trim_start_matches("== ").trim()).collect();
    let [before, after, unit, modes, journal, stranger, member, kernel, calls, exposure, purged] = lines[..]
    else {
        panic!("{printed}")
    };
    println!("{calls}\n{exposure}");
    let [before, after] = [before, after].map(|json| serde_json::from_str::<Table>(json).unwrap());
    assert!(before.row("bottom").cumul > 150 && before.row("bottom").cumul == after.row("bottom").cumul);
    assert_eq!(
        [unit, modes, journal, member, purged],
        ["ActiveState=active NRestarts=0 Type=notify", "root profilerd 660 700", "2", "0", "inactive"]
    );
    assert!(stranger.contains("you may not open") && !kernel.starts_with("0 samples"), "{printed}");
}

fn assert_profiles(profctl: &str, scratch: &Scratch) {
    let mut record = Command::new(profctl);
    record.env_clear().current_dir("/").args([
        "record",
        "--",
        &scratch.compile_lives("spinner", &[]),
        "spin",
        "0.2",
    ]);
    assert!(stdout(&mut record).contains("spinner (spinner)"));
}

#[test]
fn the_tarball_works_wherever_it_is_unpacked() {
    let scratch = Scratch::default();
    let dist = xtask::dist::build(scratch.path("dist").as_ref()).unwrap();
    stdout(Command::new("tar").arg("-xf").arg(dist.tarball).args([
        "--strip-components=1",
        "-C",
        &scratch.path(""),
    ]));
    assert_profiles(&scratch.path("usr/bin/profctl"), &scratch);
}

#[test]
#[ignore = "slow"]
fn cargo_installs_working_programs_from_git() {
    let scratch = Scratch::default();
    let mut install = xtask::shell::cargo();
    install.current_dir("/").args(["install", "--locked", "--root", &scratch.path("")]);
    stdout(
        install
            .arg(format!("--git=file://{}", xtask::workspace().display()))
            .args(["profiler-daemon", "profctl"]),
    );
    assert_profiles(&scratch.path("bin/profctl"), &scratch);
}
