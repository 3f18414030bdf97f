//! The worker's side: give up every privilege, then answer requests until the daemon goes.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use profiler_model::inspection::{Failure, Reply};
use rustix::process::{getppid, getpriority_process, setpriority_process};
use serde::{Deserialize, Serialize};

use super::{sandbox, wire};
use crate::answer::{Caches, answer};
use crate::files::Companion;
use crate::heap;

/// What a worker sends. All but the first end a request.
#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    Open(Companion),
    Reply(Reply),
    Malformed(String),
    Unavailable(String),
}

/// The `main` of a worker, whose standard input is its socket.
pub fn serve() -> io::Result<()> {
    // The thread that started it may be more urgent than the daemon as a whole.
    let _ = getpriority_process(getppid()).and_then(|usual| setpriority_process(None, usual));
    sandbox::confine()?;
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let open = |companion| {
        wire::send(&socket, &Message::Open(companion)).ok()?;
        wire::receive_file(&socket).ok()?
    };
    let mut caches = Caches::default();
    loop {
        let file = wire::receive_file(&socket)?;
        let (ceiling_bytes, request) = match wire::receive(&socket) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
            received => received?,
        };
        heap::limit(ceiling_bytes)?;
        let message = match answer(request, file, &open, &mut caches) {
            Ok(reply) => Message::Reply(reply),
            Err(Failure::Malformed(cause)) => Message::Malformed(cause),
            Err(failure) => Message::Unavailable(failure.to_string()),
        };
        wire::send(&socket, &message)?;
        drop(message);
        heap::give_back_heap();
    }
}
