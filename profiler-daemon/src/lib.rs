//! The daemon: loads the kernel programs, follows processes, and stores and serves their stacks.

mod binary;
mod bpf;
mod clock;
mod cursor;
mod engine;
mod labels;
mod probe;
mod process;
mod runtime;
mod service;
mod stack;
mod store;
mod symbolize;
#[cfg(test)]
mod testing;
pub mod worker;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::oneshot;

use self::engine::{Engine, Inbox, Message};
pub use self::process::Targets;
use self::service::Socket;

/// How long clients get to receive their answers once the daemon is told to stop.
const DRAIN_TIME: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Config {
    pub socket: PathBuf,
    pub socket_group: Option<String>,
    /// `None` for a daemon that samples only for recordings.
    pub always_on: Option<Targets>,
    /// If there are any, history holds only these and what lies below them.
    pub cgroups: Vec<PathBuf>,
    pub debuginfod: Vec<String>,
    pub frequency_hz: u32,
    pub history_bytes: u64,
    pub unwind_bytes: u64,
}

/// Runs until `shutdown` completes. The socket appears once sampling has begun.
pub async fn run(config: Config, shutdown: impl Future<Output = ()>) -> Result<()> {
    profiler_host::require()?;
    Socket::claim(&config.socket)?;
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds without CMake")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    // Each mapped file is held open.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;

    let engine = start_engine(config.clone()).await?;
    let (_socket, listener) = Socket::bind(&config.socket, config.socket_group.as_deref())?;
    tracing::info!("listening on {}", config.socket.display());

    let (stop, stopped) = oneshot::channel::<()>();
    let server = service::serve(listener.try_into()?, engine.clone(), async { drop(stopped.await) });
    tokio::select! {
        result = server => result,
        () = async {
            shutdown.await;
            engine.send(Message::StopSessions);
            drop(stop);
            tokio::time::sleep(DRAIN_TIME).await;
        } => Ok(()),
    }
}

async fn start_engine(config: Config) -> Result<Inbox> {
    let (inbox, messages) = Inbox::new()?;
    let (report, started) = oneshot::channel();
    std::thread::Builder::new().name("engine".into()).spawn(move || {
        match Engine::start(&config, inbox.clone(), messages) {
            Ok(engine) => {
                let _ = report.send(Ok(inbox));
                engine.run()
            }
            Err(error) => drop(report.send(Err(error))),
        }
    })?;
    started.await.context("the engine did not start")?
}
