//! Running the command that is being profiled.

use std::ffi::{CString, OsStr, OsString};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, ExitStatus};

use anyhow::{Context, Result};
use nix::unistd::{Gid, Uid, User, initgroups, setgid, setuid};
use tokio::process::Child;

/// The user who called sudo, in whose name the command runs and files are written.
pub(crate) struct Caller(Option<User>);

impl Caller {
    /// Gives up root for good if it came from sudo. What needs root must be running already.
    pub(crate) fn assume() -> Result<Self> {
        let id = |name| std::env::var(name).ok()?.parse::<u32>().ok();
        let (Some(uid), Some(gid), true) = (id("SUDO_UID"), id("SUDO_GID"), Uid::effective().is_root())
        else {
            return Ok(Self(None));
        };
        let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
        let user = User::from_uid(uid).ok().flatten();
        let name = CString::new(user.as_ref().map_or("", |user| &user.name))?;
        (initgroups(&name, gid).and_then(|()| setgid(gid)).and_then(|()| setuid(uid)))
            .context("cannot become the user who called sudo")?;
        Ok(Self(user))
    }

    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        if let Some(user) = &self.0 {
            command.env("HOME", &user.dir).env("USER", &user.name).env("LOGNAME", &user.name);
        }
        command
    }

    pub(crate) fn spawn(&self, program: &OsString, arguments: &[OsString]) -> Result<Child> {
        let mut command = tokio::process::Command::from(self.command(program));
        command.args(arguments).spawn().with_context(|| format!("cannot run {}", program.display()))
    }
}

/// As a shell reports it.
pub(crate) fn exit_code(status: ExitStatus) -> ExitCode {
    ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}
