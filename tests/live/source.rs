//! Which text `--source` shows, when a target can give its code any path.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::process::{ChildStdout, Command, Stdio};

use profiler_tests::{Background, Daemon, Saved, Scratch, Source, stdout, workload};

use crate::sessions::{NOBODY, as_user};

const TO_NOBODY: &str = "os.setgroups([4242]); os.setgid(65534); os.setuid(65534)";

struct Borrower(Background, BufReader<ChildStdout>);

impl Borrower {
    /// `prefix` is a command that runs the rest of its arguments.
    fn start(prefix: &[&str], setup: &str, claims: &[(&str, String)]) -> Self {
        let mut command = Command::new("env");
        command.args(prefix).args(["/usr/bin/python3", &workload("borrowing.py"), setup]);
        command.args(claims.iter().map(|(name, path)| format!("{name}={path}")));
        let mut process = Background::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let mut lines = BufReader::new(process.0.stdout.take().unwrap());
        lines.read_line(&mut String::new()).unwrap();
        Self(process, lines)
    }

    fn run(&mut self) {
        writeln!(self.0.0.stdin.as_mut().unwrap()).unwrap();
        assert_eq!(self.1.read_line(&mut String::new()).unwrap(), "done\n".len());
    }
}

/// Each of its lines is `TEXT of` its name.
fn write(scratch: &Scratch, name: &str, mode: u32) -> String {
    let path = scratch.path(name);
    std::fs::write(&path, format!("TEXT of {name}\n").repeat(3)).unwrap();
    std::fs::set_permissions(&path, PermissionsExt::from_mode(mode)).unwrap();
    path
}

fn folder(scratch: &Scratch, name: &str, mode: u32) -> String {
    std::fs::create_dir(scratch.path(name)).unwrap();
    std::fs::set_permissions(scratch.path(name), PermissionsExt::from_mode(mode)).unwrap();
    scratch.path(name)
}

#[track_caller]
fn assert_shows(query: &mut Command, function: &str, file: &str) {
    let shown = stdout(query.args(["--source", function]));
    assert!(shown.contains(&format!("3  TEXT of {file}\n")), "{shown}");
}

#[track_caller]
fn assert_withholds(query: &mut Command, function: &str, reason: &str) {
    let shown = stdout(query.args(["--source", function]));
    assert!(shown.contains(reason) && shown.contains("      3\n") && !shown.contains("TEXT"), "{shown}");
}

#[test]
fn only_what_the_targets_user_could_read_is_shown() {
    let scratch = Scratch::default();
    let secret = write(&scratch, "secret", 0o600);
    folder(&scratch, "closed", 0o700);
    symlink(&secret, scratch.path("link")).unwrap();
    symlink("closed/../public", scratch.path("detour")).unwrap();
    symlink("./public", scratch.path("alias")).unwrap();
    let claims = [
        ("public", write(&scratch, "public", 0o644)),
        ("alias", scratch.path("alias")),
        ("of_group", write(&scratch, "of_group", 0o640)),
        ("secret", secret.clone()),
        ("link", scratch.path("link")),
        ("inside", write(&scratch, "closed/inside", 0o644)),
        ("detour", scratch.path("detour")),
        ("magic", format!("/proc/self/root{secret}")),
    ];
    chown(scratch.path("of_group"), None, Some(4242)).unwrap();
    // It is still root when the daemon meets it.
    let mut nobodys = Borrower::start(&[], TO_NOBODY, &claims);
    let mut roots = Borrower::start(&[], "", &[("roots", secret.clone()), ("secret", secret)]);
    let options = ["--pid", &roots.0.pid(), "--frequency=997", "--socket-group=nogroup"];
    let daemon = Daemon::on(&nobodys.0.pid(), &options);
    nobodys.run();
    let mut as_other = as_user(&scratch, 1, "profctl");
    as_other.args([&format!("--server=unix:{}", daemon.socket), "query"]);
    assert_shows(&mut as_other, "public", "public");
    assert_shows(&mut daemon.query(), "of_group", "of_group");
    drop(nobodys);

    let saved = Saved(scratch.path("saved.pb.gz"));
    stdout(daemon.query().args(["-o", &saved.0]));
    for source in [&daemon as &dyn Source, &saved] {
        assert_shows(&mut source.query(), "public", "public");
        assert_shows(&mut source.query(), "alias", "public");
        for function in ["secret", "link", "inside", "detour", "magic"] {
            assert_withholds(&mut source.query(), function, "user 65534, who ran it, may not read it");
        }
    }

    // Another user's samples would choose which lines of root's file are shown.
    roots.run();
    let only_roots = format!("--pid={}", roots.0.pid());
    assert_withholds(&mut daemon.query(), "secret", "choose one with --pid");
    assert_shows(daemon.query().arg(&only_roots), "secret", "secret");

    // Whoever owns a saved profile can write into it that root ran anything.
    stdout(daemon.query().args([&only_roots, "-o", &saved.0]));
    assert_shows(&mut saved.query(), "roots", "secret");
    for (owner, mode) in [(NOBODY, 0o644), (0, 0o666)] {
        chown(&saved.0, Some(owner), None).unwrap();
        std::fs::set_permissions(&saved.0, PermissionsExt::from_mode(mode)).unwrap();
        let reason = "user 65534, who could have written the profile, may not read it";
        assert_withholds(&mut saved.query(), "roots", reason);
    }
}

#[test]
fn a_thread_that_was_already_waiting_has_its_text() {
    let target = crate::dump::deadlocked(&profiler_tests::Interpreter::debian());
    let record = ["record", "--mode=wall", "-d0.1s", "--source=left", "--pid", &target.pid()];
    let shown = stdout(profiler_tests::profctl().args(record));
    assert!(shown.contains("second.acquire()"), "{shown}");
}

#[test]
fn a_containers_own_file_is_shown_and_never_the_hosts() {
    let scratch = Scratch::default();
    let (hosts, mounted, jail) =
        (write(&scratch, "app", 0o644), write(&scratch, "mounted", 0o644), folder(&scratch, "jail", 0o755));
    std::fs::create_dir_all(format!("{jail}{}", scratch.path(""))).unwrap();
    std::fs::rename(write(&scratch, "jailed", 0o644), format!("{jail}{hosts}")).unwrap();
    symlink(&hosts, format!("{jail}/link")).unwrap();
    let mount = format!("mount --bind {mounted} {hosts} && exec \"$@\"");
    let mut contained = Borrower::start(
        &["unshare", "--mount", "sh", "-c", &mount, "sh"],
        "",
        &[("contained", hosts.clone())],
    );
    let mut jailed = Borrower::start(&[], &format!("os.chroot('{jail}')"), &[("jailed", "/../link".into())]);
    let daemon = Daemon::on(&contained.0.pid(), &["--pid", &jailed.0.pid(), "--frequency=997"]);
    contained.run();
    jailed.run();
    assert_shows(&mut daemon.query(), "contained", "mounted");
    assert_shows(&mut daemon.query(), "jailed", "jailed");
    drop((contained, jailed));
    for function in ["contained", "jailed"] {
        assert_withholds(&mut daemon.query(), function, "a container or sandbox that has gone");
    }
    assert_shows(daemon.query().args(["--source-root", &jail]), "contained", "jailed");
}

#[test]
fn a_profile_from_elsewhere_shows_text_only_from_a_folder_that_is_named() {
    let scratch = Scratch::default();
    let (path, saved) = (write(&scratch, "app.py", 0o644), Saved(scratch.path("theirs.folded")));
    std::fs::write(&saved.0, format!("f ({path}:3) 5\n")).unwrap();
    assert_withholds(&mut saved.query(), "f", "the profile does not say who ran it");
    assert_shows(saved.query().arg("--source-root=/"), "f", "app.py");

    let mut target = Borrower::start(&[], "", &[("f", path)]);
    // To this daemon the machine has another boot id, as any other machine has.
    let mount = format!("mount --bind {} /proc/sys/kernel/random/boot_id && exec \"$@\"", scratch.path("id"));
    std::fs::write(scratch.path("id"), "01234567-89ab-cdef-0123-456789abcdef\n").unwrap();
    let mut elsewhere = Command::new("unshare");
    elsewhere.args(["--mount", "sh", "-c", &mount, "sh"]).arg(profiler_tests::program("profilerd"));
    let daemon = Daemon::start(elsewhere.args(["--frequency=997", "--pid", &target.0.pid()]));
    target.run();
    assert_withholds(&mut daemon.query(), "f", "it ran on another machine");
}
