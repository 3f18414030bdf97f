//! The child processes that parse ELF and DWARF.
//!
//! Any user can run a file that crashes or hangs a parser, so the privileged daemon parses none.
//! It passes a descriptor to a child without privileges, and replaces the child if that dies.

mod child;
mod wire;

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(crate) use self::child::Companions;
pub use self::child::serve;

/// The argument that makes `profilerd` run as a worker.
pub const ARGUMENT: &str = "--parse-worker";
const MAX_COMPANIONS: usize = 1024;
const TIME_LIMIT: Duration = Duration::from_secs(60);
/// After this long without work a lane gives back its child and its caches.
const IDLE_LIMIT: Duration = Duration::from_secs(120);

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Gives [`crate::binary::Facts`].
    Inspect,
    /// Gives the words of [`profiler_common::native::Row`]s.
    CompileTable,
    /// Gives a [`crate::probe::Plan`].
    PlanProbes { module: String, wish: crate::probe::Wish },
    /// Gives [`crate::symbolize::Names`]. `binary` lets the child keep the file's index.
    Symbolize { binary: u64, module: String, file_offsets: Vec<u64> },
}

#[derive(Serialize, Deserialize)]
enum Reply<T> {
    /// Asks for a file, by a path that may be relative to the binary's folder.
    Open(OsString),
    Answer(Result<T, String>),
}

/// Each completes a sentence about the file.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("{0}")]
    Refused(String),
    #[error("parsing it took more than {} s", TIME_LIMIT.as_secs())]
    TooSlow,
    #[error("its parser died ({0})")]
    Broke(io::Error),
}

#[derive(Default)]
pub(crate) struct Worker(Option<Running>);

struct Running {
    child: Child,
    socket: UnixStream,
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Worker {
    /// `open` supplies the other files that the worker asks for.
    pub(crate) fn call<T: DeserializeOwned>(
        &mut self,
        request: &Request,
        file: &File,
        open: impl Fn(&Path) -> Option<File>,
    ) -> Result<T, Failure> {
        let mut attempt = || {
            self.exchange(request, file, &open).unwrap_or_else(|error| {
                self.0 = None;
                Err(if error.kind() == io::ErrorKind::WouldBlock {
                    Failure::TooSlow
                } else {
                    Failure::Broke(error)
                })
            })
        };
        // The child may have died of something else, such as a shortage of memory.
        match attempt() {
            Err(Failure::Broke(_)) => attempt(),
            answer => answer,
        }
    }

    fn exchange<T: DeserializeOwned>(
        &mut self,
        request: &Request,
        file: &File,
        open: &impl Fn(&Path) -> Option<File>,
    ) -> io::Result<Result<T, Failure>> {
        let running = match &mut self.0 {
            Some(running) => running,
            empty => empty.insert(spawn()?),
        };
        wire::send_file(&running.socket, Some(file))?;
        wire::send(&running.socket, request)?;
        for _ in 0..=MAX_COMPANIONS {
            match wire::receive(&running.socket)? {
                Reply::Open(path) => wire::send_file(&running.socket, open(Path::new(&path)).as_ref())?,
                Reply::Answer(answer) => return Ok(answer.map_err(Failure::Refused)),
            }
        }
        Err(io::Error::other("it asked for too many files"))
    }
}

fn spawn() -> io::Result<Running> {
    let (socket, childs) = UnixStream::pair()?;
    socket.set_read_timeout(Some(TIME_LIMIT))?;
    socket.set_write_timeout(Some(TIME_LIMIT))?;
    let mut command = Command::new("/proc/self/exe");
    command.arg0("profilerd").arg(ARGUMENT).env_clear().current_dir("/");
    let child = command.stdin(OwnedFd::from(childs)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    Ok(Running { child, socket })
}

type Job<Tools> = Box<dyn FnOnce(&mut Tools) + Send>;

/// A thread that runs jobs in order, so that slow work of one kind does not hold up another kind.
pub(crate) struct Lane<Tools>(mpsc::Sender<Job<Tools>>);

impl<Tools: Default + 'static> Lane<Tools> {
    pub(crate) fn spawn(name: &str) -> io::Result<Self> {
        let (sender, jobs) = mpsc::channel::<Job<Tools>>();
        std::thread::Builder::new().name(name.into()).spawn(move || {
            let mut tools = Tools::default();
            loop {
                match jobs.recv_timeout(IDLE_LIMIT) {
                    Ok(job) => job(&mut tools),
                    Err(RecvTimeoutError::Timeout) => tools = Tools::default(),
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        })?;
        Ok(Self(sender))
    }

    pub(crate) fn run(&self, job: impl FnOnce(&mut Tools) + Send + 'static) {
        self.0.send(Box::new(job)).expect("a lane runs until it is dropped");
    }
}
