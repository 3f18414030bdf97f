//! The child processes that parse ELF and DWARF.
//!
//! Any user can run a file that crashes or hangs a parser, so the privileged daemon parses none.
//! It passes a descriptor to a child without privileges, and replaces the child if that dies.

mod allocator;
mod allowance;
mod cgroup;
mod child;
mod lane;
pub(crate) mod wire;

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use self::allowance::{Allowance, Share, Usage};
pub use self::child::serve;
pub(crate) use self::child::{Companions, set_aside};
pub(crate) use self::lane::{Lane, SPARES};

/// The argument that makes `profilerd` run as a worker.
pub const ARGUMENT: &str = "--parse-worker";
pub(crate) const NOBODY: u32 = 65534;
const MAX_COMPANIONS: usize = 1024;
/// A child that has grown past this over several files is replaced.
const KEPT_BYTES: u64 = 96 << 20;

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
    /// Gives the same, for a perf map.
    NameGenerated { map: (u64, u64), addresses: Vec<u64> },
    /// Gives the same, for a process's memory.
    NameInMachine { process: u64, instance: crate::runtime::machine::Instance, frames: Vec<[u64; 2]> },
}

impl Request {
    fn time_limit(&self) -> Duration {
        Duration::from_secs(match self {
            Self::Inspect | Self::NameGenerated { .. } | Self::NameInMachine { .. } => 10,
            Self::CompileTable => 20,
            Self::PlanProbes { .. } | Self::Symbolize { .. } => 60,
        })
    }
}

/// Another file that a worker needs.
#[derive(Serialize, Deserialize)]
pub(crate) enum Companion {
    /// It may be relative to the binary's folder.
    Path(OsString),
    /// The debug file with this build id, from a server.
    BuildId(Vec<u8>),
}

#[derive(Serialize, Deserialize)]
enum Reply<T> {
    Open(Companion),
    Answer(Result<T, String>),
}

/// Each completes a sentence about the file.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("{0}")]
    Refused(String),
    #[error("parsing it took more than {} s", .0.as_secs())]
    TooSlow(Duration),
    #[error("its parser died ({0})")]
    Broke(io::Error),
}

#[derive(Default)]
pub(crate) struct Worker(Option<Running>);

struct Running {
    child: Child,
    socket: Arc<UnixStream>,
    last_inode: u64,
}

impl Running {
    fn converse<T: DeserializeOwned>(
        &self,
        request: &Request,
        ceiling_bytes: Option<u64>,
        file: &File,
        open: &impl Fn(Companion) -> Option<File>,
    ) -> io::Result<Result<T, Failure>> {
        self.socket.set_read_timeout(Some(request.time_limit()))?;
        self.socket.set_write_timeout(Some(request.time_limit()))?;
        wire::send_file(&self.socket, Some(file))?;
        wire::send(&self.socket, &(ceiling_bytes, request))?;
        for _ in 0..=MAX_COMPANIONS {
            match wire::receive(&self.socket)? {
                Reply::Open(companion) => wire::send_file(&self.socket, open(companion).as_ref())?,
                Reply::Answer(answer) => return Ok(answer.map_err(Failure::Refused)),
            }
        }
        Err(io::Error::other("it asked for too many files"))
    }

    /// Ends it, and gives a better cause than a closed socket if it had died by itself.
    fn explain(&mut self, error: io::Error, ceiling_bytes: Option<u64>) -> io::Error {
        let _ = self.child.kill();
        let Ok(status) = self.child.wait() else { return error };
        match (status.signal(), ceiling_bytes) {
            (Some(libc::SIGKILL), _) => error,
            // As it does when an allocation fails.
            (Some(libc::SIGABRT), Some(bytes)) => io::Error::other(format!(
                "it may need more than the {} MiB that the limit on the daemon's memory leaves it",
                bytes >> 20
            )),
            _ => io::Error::other(status.to_string()),
        }
    }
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
        open: impl Fn(Companion) -> Option<File>,
    ) -> Result<T, Failure> {
        let mut attempt = |share| {
            self.exchange(request, share, file, &open).unwrap_or_else(|error| {
                self.0 = None;
                Err(if error.kind() == io::ErrorKind::WouldBlock {
                    Failure::TooSlow(request.time_limit())
                } else {
                    Failure::Broke(error)
                })
            })
        };
        // The child may have died of something else, or have needed more memory.
        match attempt(Share::Usual) {
            Err(Failure::Broke(_)) => attempt(Share::Large),
            answer => answer,
        }
    }

    fn exchange<T: DeserializeOwned>(
        &mut self,
        request: &Request,
        share: Share,
        file: &File,
        open: &impl Fn(Companion) -> Option<File>,
    ) -> io::Result<Result<T, Failure>> {
        let inode = file.metadata()?.ino();
        // It may have made way for another worker.
        self.0.take_if(|running| running.child.try_wait().is_ok_and(|status| status.is_some()));
        self.0.take_if(|running| {
            running.last_inode != inode && Usage::of(running.child.id()).resident_bytes > KEPT_BYTES
        });
        let running = match &mut self.0 {
            Some(running) => running,
            empty => empty.insert(spawn()?),
        };
        running.last_inode = inode;
        let allowance = Allowance::grant(running.child.id(), &running.socket, share);
        let ceiling_bytes = allowance.as_ref().map(|allowance| allowance.ceiling_bytes);
        running
            .converse(request, ceiling_bytes, file, open)
            .map_err(|error| running.explain(error, ceiling_bytes))
    }
}

fn spawn() -> io::Result<Running> {
    let (socket, childs) = UnixStream::pair()?;
    let mut command = Command::new("/proc/self/exe");
    command.arg0("profilerd").arg(ARGUMENT).env_clear().current_dir("/");
    let child = command.stdin(OwnedFd::from(childs)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    Ok(Running { child, socket: socket.into(), last_inode: 0 })
}
