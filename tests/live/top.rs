//! `profctl top`, in a real terminal.

use std::process::Command;

use profiler_tests::{Background, Daemon, Interpreter, Scratch, program, stdout, wait_until};

struct Terminal(Scratch);

impl Terminal {
    fn run(arguments: &str) -> Self {
        let terminal = Self(Scratch::default());
        let script = format!("{} {arguments}; echo exited $?; sleep 600", program("profctl").display());
        terminal.tmux(&["new-session", "-d", "-x", "110", "-y", "30", &script]);
        terminal
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        let mut tmux = Command::new("tmux");
        tmux.args(["-u", "-f/dev/null", "-S", &self.0.path("socket")])
            .env("SHELL", "/bin/sh")
            .env_remove("PROFCTL_SERVER");
        stdout(tmux.args(arguments))
    }

    #[track_caller]
    fn press_and_see(&self, keys: &[&str], words: &[&str]) {
        self.tmux(&[&["send-keys"], keys].concat());
        wait_until(&format!("the screen has {words:?}"), || {
            let screen = self.tmux(&["capture-pane", "-p"]);
            assert!(words[0].starts_with("exited") || !screen.contains("exited"), "{screen}");
            words.iter().all(|words| screen.contains(words))
        });
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = Command::new("tmux").args(["-S", &self.0.path("socket"), "kill-server"]).status();
    }
}

#[test]
fn it_goes_from_processes_to_lines_with_or_without_a_daemon() {
    let command = Interpreter::debian().run("deep.py", &["40", "600"]);
    let target = Background::spawn(Command::new(&command[0]).args(&command[1..]));
    let daemon = Daemon::on(&target.pid(), &[]);
    let terminal = Terminal::run(&format!("--server unix:{} top", daemon.socket));
    terminal.press_and_see(&[], &["hottest function", &format!("{} python3 ", target.pid()), " bottom"]);
    terminal.press_and_see(&["Down", "Enter"], &["descend  workloads/deep.py:14  ↻ depth 40.0, max 40"]);
    terminal.press_and_see(&["Enter"], &["› bottom", "deep.py:10  for i in range(10_000):"]);
    terminal.press_and_see(&["Tab"], &["called from", "descend"]);
    terminal.press_and_see(&["q"], &["exited 0"]);
    drop(daemon);

    let private = Terminal::run(&format!("top --pid {}", target.pid()));
    private.press_and_see(&[], &["bottom  workloads/deep.py:7"]);
    private.press_and_see(&["C-c"], &["exited 0"]);
    let recording = Terminal::run(&format!("record -d 2s --pid {}", target.pid()));
    recording.press_and_see(&[], &[" s of 2 s"]);
    recording.press_and_see(&[], &["exited 0", "bottom (workloads/deep.py:7)"]);
}
