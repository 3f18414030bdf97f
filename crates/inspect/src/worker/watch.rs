//! Waiting for a worker, for as long as it gets on.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use profiler_model::inspection::Failure;

use super::allowance::Allowance;

/// The socket's time-outs. Time is counted in these, so a daemon that was itself paused blames no worker.
pub(super) const TICK: Duration = Duration::from_millis(500);
const LONGEST_STALL: Duration = Duration::from_secs(5);

/// A worker's socket, until the worker's next message. An error of giving up on it holds a [`Failure`].
pub(super) struct Watched<'a> {
    socket: &'a UnixStream,
    pid: u32,
    allowance: Option<&'a Allowance>,
    beat: &'a dyn Fn(),
    progress: Progress,
}

impl<'a> Watched<'a> {
    pub(super) fn new(
        socket: &'a UnixStream,
        pid: u32,
        limit: Duration,
        allowance: Option<&'a Allowance>,
        beat: &'a dyn Fn(),
    ) -> Self {
        beat();
        allowance.inspect(|allowance| allowance.renew());
        Self { socket, pid, allowance, beat, progress: Progress::new(limit, cpu_time(pid)) }
    }

    fn retry(&mut self, mut transfer: impl FnMut(&UnixStream) -> io::Result<usize>) -> io::Result<usize> {
        loop {
            match transfer(self.socket) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return result.inspect(|_| (self.beat)()),
            }
            self.allowance.inspect(|allowance| allowance.renew());
            self.progress.tick(cpu_time(self.pid), is_runnable(self.pid)).map_err(io::Error::other)?;
            if self.progress.idle.is_zero() {
                (self.beat)();
            }
        }
    }
}

impl Read for Watched<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.retry(|mut socket| socket.read(into))
    }
}

impl Write for Watched<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(|mut socket| socket.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn cpu_time(pid: u32) -> Duration {
    clock_getcpuclockid(Pid::from_raw(pid as i32))
        .and_then(|clock| clock.now())
        .map_or(Duration::ZERO, Duration::from)
}

/// Not from `stat`, whose reader waits for an exec to end. A child's exec closes files, and so can hang.
fn is_runnable(pid: u32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|status| status.contains("\nState:\tR"))
}

struct Progress {
    limit: Duration,
    waited: Duration,
    /// Since the worker last ran or was ready to.
    idle: Duration,
    first_cpu: Duration,
    last_cpu: Duration,
}

impl Progress {
    fn new(limit: Duration, cpu: Duration) -> Self {
        Self { limit, waited: Duration::ZERO, idle: Duration::ZERO, first_cpu: cpu, last_cpu: cpu }
    }

    fn tick(&mut self, cpu: Duration, is_runnable: bool) -> Result<(), Failure> {
        let has_run = std::mem::replace(&mut self.last_cpu, cpu) != cpu;
        self.idle = if has_run || is_runnable { Duration::ZERO } else { self.idle + TICK };
        self.waited += TICK;
        let (is_late, used) = (self.waited >= self.limit, cpu.saturating_sub(self.first_cpu));
        if is_late && used > self.limit / 10 {
            Err(Failure::TooSlow { seconds: self.limit.as_secs(), cpu_ns: used.as_nanos() as u64 })
        } else if is_late || self.idle >= LONGEST_STALL {
            Err(Failure::Stalled)
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After how many seconds we give up on a worker with this share of a CPU, and why.
    fn end(percent: u32, is_runnable: bool) -> (u64, String) {
        let mut progress = Progress::new(Duration::from_secs(20), Duration::from_secs(100));
        let mut tick = |tick: u32| {
            progress.tick(Duration::from_secs(100) + TICK * tick * percent / 100, is_runnable).err()
        };
        (1..).find_map(|count| Some(((TICK * count).as_secs(), format!("{:?}", tick(count)?)))).unwrap()
    }

    #[test]
    fn only_a_worker_that_computes_is_too_slow() {
        assert_eq!(end(0, false), (5, "Stalled".into()));
        assert_eq!(end(0, true), (20, "Stalled".into()));
        assert_eq!(end(1, false), (20, "Stalled".into()));
        assert_eq!(end(90, true), (20, "TooSlow { seconds: 20, cpu_ns: 18000000000 }".into()));
    }
}
