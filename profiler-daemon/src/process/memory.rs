//! Reading what lies in a target's memory. That faults its pages in, and a page on a network or FUSE
//! file system may never arrive, so another thread does it and the engine waits only so long.

use std::sync::{LazyLock, Mutex, mpsc};
use std::time::Duration;

use crate::worker::{Lane, SPARES};

const PATIENCE: Duration = Duration::from_secs(1);

static READERS: LazyLock<Option<Lane<()>>> = LazyLock::new(|| Lane::spawn("read-memory", SPARES).ok());
/// The processes that a read is waiting on.
static BUSY: Mutex<Vec<u32>> = Mutex::new(Vec::new());

/// `None` if it takes too long, or if an earlier read of that process still hangs.
pub(crate) fn read_with_patience<T: Send + 'static>(
    pid: u32,
    read: impl FnOnce() -> Option<T> + Send + 'static,
) -> Option<T> {
    BUSY.lock().ok().filter(|busy| !busy.contains(&pid) && busy.len() <= SPARES as usize)?.push(pid);
    let (done, result) = mpsc::channel();
    READERS.as_ref()?.run(move |()| {
        let read = read();
        BUSY.lock().map(|mut busy| busy.retain(|other| *other != pid)).ok();
        let _ = done.send(read);
    });
    result.recv_timeout(PATIENCE).ok()?
}
