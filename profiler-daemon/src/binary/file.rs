//! An open binary, as the workers are given it.

use std::fs::File;
use std::io;
use std::mem::Discriminant;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use foldhash::HashMap;
use serde::de::DeserializeOwned;

use super::Debuginfod;
use super::open::Origin;
use crate::worker::{Companion, Failure, Request, Worker};

/// It doubles with each death, since a file that needs too much memory is dear to try.
const REST_AFTER_DEATH: Duration = Duration::from_secs(50);
const LONGEST_REST: Duration = Duration::from_secs(3600);

/// What hung or killed a worker, and for how long it is not tried again.
struct Rest {
    cause: String,
    start: Instant,
    length: Duration,
}

pub(crate) struct BinaryFile {
    file: File,
    /// As the first process to map it saw it.
    pub(crate) path: PathBuf,
    origin: Option<Origin>,
    contents: (u64, SystemTime),
    failures: Mutex<HashMap<Discriminant<Request>, Rest>>,
    debuginfod: Arc<Debuginfod>,
    downloaded: OnceLock<Option<Arc<File>>>,
}

impl BinaryFile {
    pub(super) fn new(
        file: File,
        path: &Path,
        origin: Option<Origin>,
        debuginfod: Arc<Debuginfod>,
    ) -> io::Result<Self> {
        let path = path.as_os_str().as_bytes();
        let path = std::ffi::OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).into();
        Ok(Self {
            contents: contents(&file)?,
            file,
            path,
            origin,
            failures: Mutex::default(),
            debuginfod,
            downloaded: OnceLock::new(),
        })
    }

    /// A path at which the kernel finds this very file.
    pub(crate) fn descriptor_path(&self) -> String {
        format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&self.file))
    }

    pub(super) fn is_intact(&self) -> bool {
        contents(&self.file).ok() == Some(self.contents)
    }

    pub(crate) fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub(crate) fn ask<T: DeserializeOwned>(
        &self,
        worker: &mut Worker,
        request: &Request,
    ) -> Result<T, Failure> {
        let open_companion = |companion| match companion {
            Companion::Path(path) => self.origin.as_ref()?.open(&self.path.parent()?.join(path)).ok(),
            Companion::BuildId(id) => {
                self.downloaded.get_or_init(|| self.debuginfod.fetch(&id)).as_ref()?.try_clone().ok()
            }
        };
        let (kind, failures) =
            (std::mem::discriminant(request), || self.failures.lock().expect("a panic ends the daemon"));
        if let Some(rest) = failures().get(&kind).filter(|rest| rest.start.elapsed() < rest.length) {
            return Err(Failure::Refused(rest.cause.clone()));
        }
        let answer = worker.call(request, &self.file, open_companion);
        let last_rest = failures().remove(&kind);
        if let Err(failure @ (Failure::TooSlow(_) | Failure::Broke(_))) = &answer {
            let length = match failure {
                Failure::TooSlow(limit) => 100 * *limit,
                _ => last_rest.map_or(REST_AFTER_DEATH, |rest| (2 * rest.length).min(LONGEST_REST)),
            };
            failures().insert(kind, Rest { cause: failure.to_string(), start: Instant::now(), length });
        }
        // `cp` writes into the same inode, and the answer would be about a program that never ran.
        if !self.is_intact() {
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
