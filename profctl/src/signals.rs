//! Ctrl-C and SIGTERM: they end a measurement, or are passed on to its command.

use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Child;
use tokio::signal::unix::{self, SignalKind};

pub(crate) struct Signals {
    interrupt: unix::Signal,
    terminate: unix::Signal,
}

impl Signals {
    pub(crate) fn new() -> std::io::Result<Self> {
        Ok(Self {
            interrupt: unix::signal(SignalKind::interrupt())?,
            terminate: unix::signal(SignalKind::terminate())?,
        })
    }

    pub(crate) async fn next(&mut self) -> Signal {
        tokio::select! {
            _ = self.interrupt.recv() => Signal::INT,
            _ = self.terminate.recv() => Signal::TERM,
        }
    }

    /// Waits until the command exits, or without one, for a signal.
    pub(crate) async fn until_exit(&mut self, child: Option<&mut Child>) {
        let Some(child) = child else {
            self.next().await;
            return;
        };
        loop {
            tokio::select! {
                _ = child.wait() => return,
                signal = self.next() => child.id().into_iter().for_each(|pid| forward(signal, pid)),
            }
        }
    }
}

/// A terminal sends Ctrl-C to the command as well, and a second one could cut its clean-up short.
pub(crate) fn forward(signal: Signal, pid: u32) {
    if let Some(pid) = Pid::from_raw(pid as i32).filter(|_| signal != Signal::INT || !is_in_foreground()) {
        let _ = kill_process(pid, signal);
    }
}

fn is_in_foreground() -> bool {
    let terminal = std::fs::File::open("/dev/tty");
    terminal.is_ok_and(|terminal| rustix::termios::tcgetpgrp(terminal) == Ok(rustix::process::getpgrp()))
}
