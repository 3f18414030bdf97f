//! The Unix socket. Whoever can open it sees every process's stacks.

use std::io::ErrorKind;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use nix::unistd::Group;
use rustix::fs::Mode;
use rustix::process::umask;

const DEFAULT_GROUP: &str = "profilerd";

/// Removes the socket when it is dropped.
pub(crate) struct Socket(PathBuf);

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

impl Socket {
    /// Fails early if `path` cannot become our socket, and clears away one that a killed daemon left.
    pub(crate) fn claim(path: &Path) -> Result<()> {
        if let Some(folder) = path.parent() {
            std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        }
        let Ok(existing) = path.symlink_metadata() else { return Ok(()) };
        match UnixStream::connect(path) {
            _ if !existing.file_type().is_socket() => bail!("{} exists and is not a socket", path.display()),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(std::fs::remove_file(path)?),
            _ => bail!(
                "another daemon is listening on {}: stop it, or choose another --socket",
                path.display()
            ),
        }
    }

    /// The socket goes to `group`, or else to the group `profilerd` if there is one.
    pub(crate) fn bind(path: &Path, group: Option<&str>) -> Result<(Self, UnixListener)> {
        // A bare container has no group database at all.
        let found = Group::from_name(group.unwrap_or(DEFAULT_GROUP)).ok().flatten();
        if let (Some(name), None) = (group, &found) {
            bail!("there is no group {name}");
        }
        // The mode is set at creation, so that nobody else can connect even for a moment.
        let previous = umask(Mode::from_raw_mode(0o117));
        let listener = UnixListener::bind(path);
        umask(previous);
        let listener = listener.with_context(|| format!("cannot listen on {}", path.display()))?;
        let socket = Self(path.into());
        if let Some(group) = found {
            std::os::unix::fs::lchown(path, None, Some(group.gid.as_raw()))
                .with_context(|| format!("cannot give the socket to the group {}: without CAP_CHOWN the daemon must be in it, as by SupplementaryGroups= in its unit", group.name))?;
        }
        listener.set_nonblocking(true)?;
        Ok((socket, listener))
    }
}
