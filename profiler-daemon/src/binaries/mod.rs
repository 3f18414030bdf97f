//! The files that processes run: one record for each, shared by all who map it.

mod debuginfod;
mod file;

use std::fs::Metadata;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use foldhash::HashMap;
use profiler_common::maps::MAX_TABLES;
use profiler_kernel::files::{self, Origin, PathHandle};
use profiler_model::inspection::Failure;
use profiler_model::process::{Mapped, OpenedFile, VDSO};
use profiler_model::{BinaryId, Tid};

pub(crate) use self::debuginfod::Debuginfod;
pub(crate) use self::file::BinaryFile;
use self::file::FileKey;

/// Closed files are forgotten whenever so many more have been opened.
const SWEEP_EVERY_FILES: u64 = 128;

pub(crate) fn unavailable(error: io::Error) -> Failure {
    Failure::Unavailable(format!("opening it failed: {error}"))
}

#[derive(PartialEq, Eq, Hash)]
struct MappingKey {
    device: u64,
    inode: u64,
    path: Arc<Path>,
}

#[derive(Default)]
struct Registry {
    by_file: HashMap<FileKey, Weak<BinaryFile>>,
    /// What a mapping last led to.
    by_mapping: HashMap<MappingKey, Weak<BinaryFile>>,
}

/// Gives one [`BinaryId`] for one file, for as long as it is held. Its lock is never held across I/O.
pub(crate) struct Opener {
    registry: Mutex<Registry>,
    last_id: AtomicU64,
    vdso: Option<Arc<BinaryFile>>,
    debuginfod: Arc<Debuginfod>,
}

impl Opener {
    pub(crate) fn new(debuginfod: Debuginfod) -> Self {
        let mut opener =
            Self { registry: Mutex::default(), last_id: 0.into(), vdso: None, debuginfod: debuginfod.into() };
        let vdso = files::vdso().and_then(|handle| handle.metadata().map(|stat| (handle, stat)));
        opener.vdso = vdso.ok().map(|found| opener.register(found, Path::new(VDSO), || None));
        opener
    }

    fn registry(&self) -> MutexGuard<'_, Registry> {
        self.registry.lock().expect("nothing panics with the lock")
    }

    /// The file behind a mapping of thread `tid`'s process, which had it mapped at `mapped_unix_ns`.
    pub(crate) fn open(&self, tid: Tid, mapped: &Mapped, mapped_unix_ns: i64) -> io::Result<OpenedFile> {
        if mapped.is_vdso() {
            return Ok(self.vdso.clone().ok_or(io::ErrorKind::NotFound)?.opened_for(mapped));
        }
        let mapping = MappingKey { device: mapped.device, inode: mapped.inode, path: mapped.path.clone() };
        let last = self.registry().by_mapping.get(&mapping).and_then(Weak::upgrade);
        // At the start, each process is asked about the same few files.
        if let Some(last) = last.as_ref().filter(|last| last.is_behind(mapped, mapped_unix_ns)) {
            return Ok(last.clone().opened_for(mapped));
        }
        let binary = match files::mapped_file(tid, mapped, mapped_unix_ns) {
            Ok(found) => self.register(found, &mapped.path, || Origin::of_binary(tid).ok()),
            // Its process and its mount may have gone. We hold that file, so no other can have taken its inode.
            Err(error) => last.filter(|last| last.require_intact().is_ok()).ok_or(error)?,
        };
        let by_mapping = &mut self.registry().by_mapping;
        if by_mapping.len() < MAX_TABLES as usize || by_mapping.contains_key(&mapping) {
            by_mapping.insert(mapping, Arc::downgrade(&binary));
        }
        Ok(binary.opened_for(mapped))
    }

    fn register(
        &self,
        found: (PathHandle, Metadata),
        path: &Path,
        origin: impl FnOnce() -> Option<Origin>,
    ) -> Arc<BinaryFile> {
        let key = FileKey::of(&found.1);
        let held = |registry: &Registry| registry.by_file.get(&key).and_then(Weak::upgrade);
        let known = held(&self.registry());
        known.unwrap_or_else(|| {
            let id = BinaryId(self.last_id.fetch_add(1, Ordering::Relaxed) + 1);
            let new = Arc::new(BinaryFile::new(id, found, path, origin(), self.debuginfod.clone()));
            let mut registry = self.registry();
            if id.0.is_multiple_of(SWEEP_EVERY_FILES) {
                registry.by_file.retain(|_, file| file.strong_count() > 0);
                registry.by_mapping.retain(|_, file| file.strong_count() > 0);
            }
            // Another thread may have opened it meanwhile.
            let binary = held(&registry).unwrap_or(new);
            registry.by_file.insert(key, Arc::downgrade(&binary));
            binary
        })
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    /// A file that a process which has gone had mapped.
    struct Scene {
        opener: Opener,
        mapped: Mapped,
        _folder: tempfile::TempDir,
    }

    impl Scene {
        fn new() -> Self {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().canonicalize().unwrap().join("program");
            std::fs::write(&path, "first").unwrap();
            let stat = path.metadata().unwrap();
            let device =
                u64::from(rustix::fs::major(stat.dev())) | u64::from(rustix::fs::minor(stat.dev())) << 32;
            let mapped = Mapped { range: 0..1, file_offset: 0, device, inode: stat.ino(), path: path.into() };
            Self { opener: Opener::new(Debuginfod::new(&[], Default::default())), mapped, _folder: folder }
        }

        fn open(&self) -> io::Result<OpenedFile> {
            self.opener.open(Tid(u32::MAX), &self.mapped, i64::MAX)
        }
    }

    #[test]
    fn a_file_keeps_its_id_for_as_long_as_it_is_held() {
        let scene = Scene::new();
        let first = scene.open().unwrap();
        let id = first.id;
        assert_eq!(scene.open().unwrap().id, id);
        drop(first);
        assert_ne!(scene.open().unwrap().id, id);
    }

    #[test]
    fn a_deleted_file_is_found_and_read_only_while_it_is_held() {
        let scene = Scene::new();
        let first = scene.open().unwrap();
        std::fs::remove_file(&scene.mapped.path).unwrap();
        assert_eq!(scene.open().unwrap().id, first.id);
        let file = BinaryFile::of(&first.handle).handle().reopen().unwrap();
        assert_eq!(io::read_to_string(file).unwrap(), "first");
        drop(first);
        assert_eq!(scene.open().unwrap_err().kind(), io::ErrorKind::NotFound);
    }

    #[test]
    fn an_overwritten_file_is_another_binary_and_the_first_is_malformed() {
        let scene = Scene::new();
        let first = scene.open().unwrap();
        std::fs::write(&scene.mapped.path, "the second").unwrap();
        assert_ne!(scene.open().unwrap().id, first.id);
        assert!(matches!(BinaryFile::of(&first.handle).require_intact(), Err(Failure::Malformed(_))));
    }
}
