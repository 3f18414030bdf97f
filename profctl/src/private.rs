//! A daemon of our own, for when none is running.

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::client::{Client, Health, Server};

/// It exits when its standard input closes, so it cannot outlive us however we end.
pub(crate) struct PrivateDaemon(Child);

/// The `profilerd` beside this program, or else the one on the PATH.
pub(crate) fn program() -> Option<PathBuf> {
    let beside = std::env::current_exe().ok().and_then(|path| Some(path.parent()?.to_owned()));
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders =
        beside.into_iter().chain(std::env::split_paths(&path).filter(|folder| folder.is_absolute()));
    folders.map(|folder| folder.join("profilerd")).find(|program| program.is_file())
}

pub(crate) const NO_PROGRAM: &str =
    "profilerd is neither beside profctl nor on the PATH: install it in either place";

pub(crate) fn running(named: Option<Server>) -> Option<Server> {
    named.or_else(|| Some(Server::default()).filter(Server::is_listening))
}

/// The running daemon if there is one, and otherwise a private one. A command always gets its own.
pub(crate) async fn connect_or_start(
    server: Option<Server>,
    for_command: bool,
) -> Result<(Option<PrivateDaemon>, Client)> {
    connect_or_start_with_health(server, for_command).await.map(|(daemon, (client, _))| (daemon, client))
}

pub(crate) async fn connect_or_start_with_health(
    server: Option<Server>,
    for_command: bool,
) -> Result<(Option<PrivateDaemon>, (Client, Health))> {
    match running(server).filter(|_| !for_command) {
        Some(server) => Ok((None, server.connect_with_health().await?)),
        None => PrivateDaemon::launch(&[]).await.map(|(daemon, connection)| (Some(daemon), connection)),
    }
}

impl PrivateDaemon {
    pub(crate) fn stop(mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }

    pub(crate) async fn start(options: &[String]) -> Result<(Self, Client)> {
        Self::launch(options).await.map(|(daemon, (client, _))| (daemon, client))
    }

    async fn launch(options: &[String]) -> Result<(Self, (Client, Health))> {
        profiler_kernel::host::require()?;
        // Removed as soon as we are connected, so that nothing is left behind and nobody else connects.
        let mut folder = tempfile::Builder::new();
        let folder =
            folder.prefix("profctl-").permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        let folder = folder.tempdir().context("cannot create a temporary folder")?;
        let socket = folder.path().join("socket");
        let server = Server::at(socket.clone());

        let mut command = Command::new(program().context(NO_PROGRAM)?);
        command
            .args(["--private", "--socket"])
            .arg(socket)
            .args(options)
            .stdin(Stdio::piped())
            .stdout(Stdio::null());
        // In a group of its own, Ctrl-C leaves it running until it has handed over the profile.
        command.args(["--log=off", "--log-format=text"]).stderr(Stdio::piped()).process_group(0);
        let mut daemon = Self(command.spawn().context("cannot start profilerd")?);
        while !server.is_listening() {
            if daemon.0.try_wait()?.is_some() {
                let mut complaint = String::new();
                daemon.0.stderr.take().context("profilerd exited")?.read_to_string(&mut complaint)?;
                bail!("{}", complaint.trim());
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        Ok((daemon, server.connect_with_health().await?))
    }
}
