//! Messages between the daemon and its children: a length, then postcard.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_MESSAGE_BYTES: u64 = 256 << 20;

pub fn send(mut socket: impl Write, message: &impl Serialize) -> io::Result<()> {
    // In one write, since each wakes the reader.
    let mut bytes = postcard::to_extend(message, vec![0; size_of::<u64>()]).map_err(io::Error::other)?;
    let (len, rest) = bytes.split_at_mut(size_of::<u64>());
    len.copy_from_slice(&(rest.len() as u64).to_ne_bytes());
    socket.write_all(&bytes)
}

pub fn receive<T: DeserializeOwned>(mut socket: impl Read) -> io::Result<T> {
    let mut len = [0; 8];
    socket.read_exact(&mut len)?;
    let len = u64::from_ne_bytes(len);
    if len > MAX_MESSAGE_BYTES {
        return Err(io::Error::other("its answer is too large"));
    }
    let mut bytes = vec![0; len as usize];
    socket.read_exact(&mut bytes)?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}

pub fn send_file(socket: &UnixStream, file: Option<&File>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let files = Vec::from_iter(file.map(AsFd::as_fd));
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    rustix::net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// `None` if the daemon sent none, or has gone.
pub fn receive_file(socket: &UnixStream) -> io::Result<Option<File>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    Ok(control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next().map(File::from),
        _ => None,
    }))
}
