//! Where a result goes.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use crate::stdout::{Buffered, buffered, print_buffered};

pub(crate) enum Destination {
    Stdout,
    /// Something that cannot be replaced, such as a pipe or a device.
    Stream(File, PathBuf),
    /// Replaced only by a whole draft, so that a failure leaves the old one.
    File(PathBuf),
}

fn cannot_write(path: &Path) -> impl Fn() -> String {
    move || format!("cannot write {}", path.display())
}

impl Destination {
    /// Fails now if writing would, so that a bad path does not cost a finished measurement.
    pub(crate) fn open(path: Option<&Path>, is_binary: bool) -> Result<Self> {
        match path.filter(|path| *path != Path::new("-")) {
            Some(path) => open(path).with_context(cannot_write(path)),
            None => {
                ensure!(
                    !is_binary || !io::stdout().is_terminal(),
                    "that format is binary: name a file with -o"
                );
                Ok(Self::Stdout)
            }
        }
    }

    pub(crate) fn path(&self) -> Option<&Path> {
        match self {
            Self::Stdout => None,
            Self::Stream(_, path) | Self::File(path) => Some(path),
        }
    }

    /// How wide a line may be.
    pub(crate) fn columns(&self) -> usize {
        let size = rustix::termios::tcgetwinsize(io::stdout()).ok().filter(|_| matches!(self, Self::Stdout));
        size.map(|size| usize::from(size.ws_col)).filter(|columns| *columns > 0).unwrap_or(usize::MAX)
    }

    pub(crate) fn write(&self, render: impl FnOnce(&mut Buffered) -> io::Result<()>) -> Result<()> {
        match self {
            Self::Stdout => print_buffered(render),
            Self::Stream(file, path) => buffered(&mut &*file, render).with_context(cannot_write(path)),
            Self::File(path) => {
                let written = draft_for(path).and_then(|draft| {
                    buffered(&mut draft.as_file(), render)?;
                    Ok(draft.persist(path).map(drop)?)
                });
                written.with_context(cannot_write(path))
            }
        }
    }
}

fn open(path: &Path) -> io::Result<Destination> {
    let is_descriptor =
        ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(|name| path.starts_with(name));
    if is_descriptor || path.metadata().is_ok_and(|existing| !existing.is_file()) {
        return File::options().append(true).open(path).map(|file| Destination::Stream(file, path.into()));
    }
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    draft_for(&path)?;
    Ok(Destination::File(path))
}

/// An empty file beside `path`, with the owner and mode of what is there.
fn draft_for(path: &Path) -> io::Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    let draft =
        builder.permissions(PermissionsExt::from_mode(0o666)).tempfile_in(path.parent().unwrap_or(path));
    // tempfile's own error would name the draft.
    let draft = draft.map_err(|error| error.kind())?;
    if let Ok(existing) = path.metadata() {
        // Only root can give a file away.
        let _ = std::os::unix::fs::fchown(&draft, Some(existing.uid()), Some(existing.gid()));
        draft.as_file().set_permissions(existing.permissions())?;
    }
    Ok(draft)
}
