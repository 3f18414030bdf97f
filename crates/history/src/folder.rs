//! The folder of history: whose it is, and which files it holds.

use std::fs::{DirBuilder, File, TryLockError};
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::cursor::{self, Cursor};
use crate::{Error, FORMAT_VERSION, Result};

const SET_ASIDE: &str = "damaged";
const UNWRITTEN: &str = "unwritten_";

/// A span that could not be written, and how many samples it had.
pub type Note = (Range<i64>, u64);

/// Locked for as long as this lives.
pub(crate) struct Folder {
    path: PathBuf,
    handle: File,
}

impl Folder {
    /// Changes nothing in a folder that it refuses.
    pub(crate) fn claim(path: &Path) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        let folder = Self { path: path.into(), handle: File::open(path)? };
        folder.handle.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Error::InUse(path.into()),
            TryLockError::Error(error) => error.into(),
        })?;
        for path in folder.numbers()?.into_iter().map(|number| folder.file(number)) {
            if let Some(newer) = crate::file::version(&path).filter(|version| *version > FORMAT_VERSION) {
                return Err(Error::Newer(path, newer));
            }
        }
        Ok(folder)
    }

    /// False once it has been removed or renamed: the lock is on the folder, and not on its path.
    pub(crate) fn is_in_place(&self) -> bool {
        let identity = |metadata: std::fs::Metadata| (metadata.dev(), metadata.ino());
        self.path.metadata().map(identity).ok() == self.handle.metadata().map(identity).ok()
            && !self.is_dead_mount()
    }

    /// A bind mount goes on leading to a folder that was removed, in which nothing can be made.
    fn is_dead_mount(&self) -> bool {
        self.path.metadata().is_ok_and(|metadata| metadata.nlink() == 0)
    }

    /// Any error but [`Error::Gone`] may pass.
    pub(crate) fn claim_again(&self) -> Result<Self> {
        let gone = |cause: String| Error::Gone(self.path.clone(), cause);
        if self.is_dead_mount() {
            return Err(gone("it is still mounted there".into()));
        }
        Self::claim(&self.path).map_err(|error| match &error {
            Error::InUse(_) => error,
            Error::Io(cause) if matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
                error
            }
            _ => gone(error.to_string()),
        })
    }

    /// It is all in the name of an empty file, for which even a full disk mostly has room.
    fn note_path(&self, (span, samples): &Note) -> PathBuf {
        self.path.join(format!("{UNWRITTEN}{}_{}_{samples}", span.start, span.end))
    }

    pub(crate) fn add_note(&self, note: &Note) -> Result<()> {
        File::create(self.note_path(note))?;
        Ok(())
    }

    pub(crate) fn remove_note(&self, note: &Note) {
        // One that stays is known for stored when history is next opened.
        let _ = std::fs::remove_file(self.note_path(note));
    }

    /// Oldest first.
    pub(crate) fn notes(&self) -> Vec<Note> {
        let parse = |name: String| {
            let (start, rest) = name.strip_prefix(UNWRITTEN)?.split_once('_')?;
            let (end, samples) = rest.split_once('_')?;
            let (span, samples): Note = (start.parse().ok()?..end.parse().ok()?, samples.parse().ok()?);
            (span.start >= 0 && !span.is_empty()).then_some((span, samples))
        };
        let mut notes: Vec<_> = self.names().unwrap_or_default().into_iter().filter_map(parse).collect();
        notes.sort_by_key(|(span, _)| span.start);
        notes
    }

    pub(crate) fn file(&self, number: u64) -> PathBuf {
        self.path.join(format!("history-{number:08}.sqlite"))
    }

    fn names(&self) -> Result<Vec<String>> {
        let entries =
            std::fs::read_dir(&self.path)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
        entries.collect()
    }

    /// Of its files, oldest first.
    pub(crate) fn numbers(&self) -> Result<Vec<u64>> {
        let number = |name: &String| name.strip_prefix("history-")?.strip_suffix(".sqlite")?.parse().ok();
        let mut numbers: Vec<u64> = self.names()?.iter().filter_map(number).collect();
        numbers.sort_unstable();
        Ok(numbers)
    }

    /// Renames a file, never over another, and puts `replacement` in its place.
    pub(crate) fn set_aside(&self, number: u64, replacement: Option<&Path>) -> Result<()> {
        let path = self.file(number);
        let mut names = (1..).map(|attempt| path.with_extension(format!("{attempt}.{SET_ASIDE}")));
        std::fs::hard_link(&path, names.find(|name| !name.exists()).unwrap_or_default())?;
        // At no moment is there neither.
        replacement
            .map_or_else(|| std::fs::remove_file(&path), |replacement| std::fs::rename(replacement, &path))?;
        Ok(self.handle.sync_all()?)
    }

    pub(crate) fn cursors(&self) -> Vec<Cursor> {
        let names = self.names().unwrap_or_default();
        let exporters = names.iter().filter_map(|name| name.strip_suffix(cursor::SUFFIX));
        exporters.filter_map(|exporter| Cursor::load(&self.path, exporter).ok()).collect()
    }

    pub(crate) fn files_set_aside(&self) -> Vec<PathBuf> {
        let names = self.names().unwrap_or_default().into_iter().filter(|name| name.ends_with(SET_ASIDE));
        names.map(|name| self.path.join(name)).collect()
    }
}
