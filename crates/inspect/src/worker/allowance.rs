//! Sharing the cgroup's free memory among the workers.
//!
//! At its limit the kernel may kill every process of a container. So each request is promised a part of
//! what is free and not yet promised, and the worker's allocations fail beyond that.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use super::cgroup;
use crate::heap::Usage;

/// Enough for a small file, and granted even in a cgroup that is nearly full.
const LEAST_BYTES: u64 = 8 << 20;
/// An idle worker that holds more makes way for a large share.
const IDLE_BYTES: u64 = 2 * LEAST_BYTES;
/// How long a large share waits for other workers to finish or to exit.
const PATIENCE: Duration = Duration::from_secs(2);
/// A promise that is not renewed for so long lapses: its thread in the daemon waits for a file system or a server.
const PROMISE_TIME: Duration = Duration::from_secs(5);
const LOOK_EVERY: Duration = Duration::from_millis(100);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

static FOLDERS: LazyLock<Vec<PathBuf>> = LazyLock::new(cgroup::memory_folders);
/// The worker that has the large share, and until when. It is a lease and no lock, so that one whose thread in the
/// daemon hangs in a file system holds up no other.
static LARGE_SHARE: Mutex<Option<(u32, Instant)>> = Mutex::new(None);
static ACCOUNTS: Mutex<Vec<Account>> = Mutex::new(Vec::new());

struct Account {
    pid: u32,
    /// A worker exits when this is shut.
    socket: Weak<UnixStream>,
    /// `None` while it is idle.
    ceiling_bytes: Option<u64>,
    renewed: Instant,
}

impl Account {
    fn promise(&self) -> Option<u64> {
        self.ceiling_bytes.filter(|_| self.renewed.elapsed() < PROMISE_TIME)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Share {
    /// A quarter, so that others can work beside it.
    Usual,
    /// Three quarters, for one worker at a time.
    Large,
}

/// The promise to one worker, for one request.
pub(super) struct Allowance {
    pid: u32,
    /// For the worker's `RLIMIT_DATA`.
    pub(super) ceiling_bytes: u64,
}

fn accounts() -> MutexGuard<'static, Vec<Account>> {
    let mut accounts = ACCOUNTS.lock().expect("a panic ends the daemon");
    accounts.retain(|account| account.socket.strong_count() > 0);
    accounts
}

fn large_share() -> MutexGuard<'static, Option<(u32, Instant)>> {
    LARGE_SHARE.lock().expect("a panic ends the daemon")
}

/// Takes or renews the lease, unless another worker has it.
fn take_large_share(pid: u32) -> bool {
    let (mut lease, now) = (large_share(), Instant::now());
    let is_free = lease.is_none_or(|(holder, until)| holder == pid || until < now);
    if is_free {
        *lease = Some((pid, now + PATIENCE));
    }
    is_free
}

/// The tightest limit on the memory of this process's cgroup and of those above it.
pub fn memory_limit_bytes() -> Option<u64> {
    cgroup::limit_bytes(&FOLDERS)
}

/// Requests come in bursts, and looking costs more than a small one does.
fn has_limit() -> bool {
    static LAST_LOOK: Mutex<Option<(Instant, bool)>> = Mutex::new(None);
    let mut last = LAST_LOOK.lock().expect("a panic ends the daemon");
    last.take_if(|(looked, _)| looked.elapsed() > LOOK_EVERY);
    last.get_or_insert_with(|| (Instant::now(), memory_limit_bytes().is_some())).1
}

/// Dismisses the idle workers that hold much. True once they have gone and no other is busy.
fn make_room() -> bool {
    let mut has_room = true;
    for account in accounts().iter() {
        let is_busy = account.promise().is_some();
        let is_in_the_way = !is_busy && Usage::of(account.pid).resident_bytes > IDLE_BYTES;
        if let Some(socket) = account.socket.upgrade().filter(|_| is_in_the_way) {
            let _ = socket.shutdown(Shutdown::Both);
        }
        has_room &= !is_busy && !is_in_the_way;
    }
    has_room
}

impl Allowance {
    /// `None` if no cgroup limits the daemon's memory.
    pub(super) fn grant(pid: u32, socket: &Arc<UnixStream>, share: Share, beat: &dyn Fn()) -> Option<Self> {
        if !has_limit() {
            return None;
        }
        if share == Share::Large {
            cgroup::free_bytes(&FOLDERS)?;
            while !take_large_share(pid) {
                std::thread::sleep(POLL_INTERVAL);
                beat();
            }
            let deadline = Instant::now() + PATIENCE;
            while !make_room() && Instant::now() < deadline {
                std::thread::sleep(POLL_INTERVAL);
                beat();
                take_large_share(pid);
            }
        }
        let mut accounts = accounts();
        // A worker that is just starting may still show the daemon's memory as its own.
        let is_new = accounts.extract_if(.., |account| account.pid == pid).count() == 0;
        let allocated_bytes = if is_new { 0 } else { Usage::of(pid).allocated_bytes };
        // Before the cgroup is read, so that what a worker takes meanwhile counts twice rather than not at all.
        let unused =
            |each: &Account| Some(each.promise()?.saturating_sub(Usage::of(each.pid).resident_bytes));
        let promised: u64 = accounts.iter().filter_map(unused).sum();
        let quarter = cgroup::free_bytes(&FOLDERS)?.saturating_sub(promised) / 4;
        let more = if share == Share::Large { 3 * quarter } else { quarter };
        let ceiling_bytes = allocated_bytes + more.max(LEAST_BYTES);
        accounts.push(Account {
            pid,
            socket: Arc::downgrade(socket),
            ceiling_bytes: Some(ceiling_bytes),
            renewed: Instant::now(),
        });
        Some(Self { pid, ceiling_bytes })
    }

    /// If so, its memory may have been promised to others.
    pub(super) fn has_lapsed(&self) -> bool {
        accounts().iter().any(|account| account.pid == self.pid && account.promise().is_none())
    }

    /// Keeps the promise a while longer, and the large share if this has it.
    pub(super) fn renew(&self) {
        accounts()
            .iter_mut()
            .filter(|account| account.pid == self.pid)
            .for_each(|own| own.renewed = Instant::now());
        if let Some((_, until)) = large_share().as_mut().filter(|(holder, _)| *holder == self.pid) {
            *until = Instant::now() + PATIENCE;
        }
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        large_share().take_if(|(holder, _)| *holder == self.pid);
        accounts()
            .iter_mut()
            .filter(|account| account.pid == self.pid)
            .for_each(|own| own.ceiling_bytes = None);
    }
}
