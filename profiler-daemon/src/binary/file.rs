//! An open binary, as the workers are given it.

use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::de::DeserializeOwned;

use super::open::Origin;
use crate::worker::{Failure, Request, Worker};

pub(crate) struct BinaryFile {
    file: File,
    /// As the first process to map it saw it.
    pub(crate) path: PathBuf,
    origin: Option<Origin>,
    contents: (u64, SystemTime),
}

impl BinaryFile {
    pub(super) fn new(file: File, path: &Path, origin: Option<Origin>) -> io::Result<Self> {
        let path = path.as_os_str().as_bytes();
        let path = std::ffi::OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).into();
        Ok(Self { contents: contents(&file)?, file, path, origin })
    }

    /// A path at which the kernel finds this very file.
    pub(crate) fn descriptor_path(&self) -> String {
        format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&self.file))
    }

    pub(crate) fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub(crate) fn ask<T: DeserializeOwned>(
        &self,
        worker: &mut Worker,
        request: &Request,
    ) -> Result<T, Failure> {
        let open_companion = |path: &Path| self.origin.as_ref()?.open(&self.path.parent()?.join(path)).ok();
        let answer = worker.call(request, &self.file, open_companion);
        // `cp` writes into the same inode, and the answer would be about a program that never ran.
        if contents(&self.file).ok() != Some(self.contents) {
            return Err(Failure::Refused("it was overwritten after it had run".into()));
        }
        answer
    }
}

/// Not the change time, which deleting the file alters too.
fn contents(file: &File) -> io::Result<(u64, SystemTime)> {
    let stat = file.metadata()?;
    Ok((stat.size(), stat.modified()?))
}
