//! The daemon: loads the kernel programs, follows processes, and stores and serves their stacks.

mod binary;
mod bpf;
mod clock;
mod cursor;
mod engine;
mod heap;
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

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use profiler_report::label::NODE;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::net::TcpListener;
use tokio::sync::{oneshot, watch};

use self::engine::{Engine, Inbox, Message};
pub use self::export::Destinations;
use self::export::Sinks;
use self::labels::Labeller;
pub use self::labels::Pods;
pub use self::probe::keeper;
pub use self::process::Targets;
pub use self::service::RemoteAccess;
use self::service::{Listeners, Service, Socket};
use self::store::Archive;
use profiler_export as export;

/// How long history gets to be written and exported, and clients to receive their answers, once the daemon is told to stop.
const DRAIN_TIME: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Config {
    pub socket: PathBuf,
    pub socket_group: Option<String>,
    pub remote: RemoteAccess,
    pub destinations: Destinations,
    pub metrics_listen: Option<SocketAddr>,
    /// `None` for a daemon that samples only for recordings, and keeps no history.
    pub always_on: Option<Targets>,
    /// If there are any, history holds only these and what lies below them.
    pub cgroups: Vec<PathBuf>,
    pub frequency_hz: u32,
    /// History has waits too.
    pub off_cpu: bool,
    pub data_dir: PathBuf,
    pub limits: profiler_history::Limits,
    pub labels: BTreeMap<String, String>,
    pub kubernetes_node: Option<String>,
    pub debuginfod: Vec<String>,
    pub unwind_bytes: u64,
    pub allows_unsafe_kernel: bool,
}

/// Runs until `shutdown` completes, or the folder of history is gone for good. The socket appears once sampling has begun.
pub async fn run(config: Config, shutdown: impl Future<Output = ()>) -> Result<()> {
    profiler_proto::choose_tls_provider();
    let guard = config.remote.listen.map(|_| config.remote.guard()).transpose()?;
    profiler_kernel::host::require()?;
    profiler_kernel::host::give_up_sys_admin_if_unneeded()?;
    Socket::claim(&config.socket)?;
    let (remote, metrics) =
        (listen(config.remote.listen).await?.zip(guard), listen(config.metrics_listen).await?);
    // Each mapped file is held open.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;

    let labeller = labeller(&config).await?;
    let sinks = Sinks::new(&config.destinations, &labeller.fixed[NODE])?;
    let (report_gone, gone) = oneshot::channel();
    let archive = config
        .always_on
        .as_ref()
        .map(|_| Archive::open(&config, labeller.clone(), report_gone))
        .transpose()?;
    let engine = start_engine(config.clone(), archive.clone().unwrap_or_default()).await?;
    let exporting = archive.map(|archive| sinks.start(&archive, &config.data_dir));
    let (exports, exporters) = exporting.transpose()?.unwrap_or_default();
    let (_socket, listener) = Socket::bind(&config.socket, config.socket_group.as_deref())?;
    tracing::info!("listening on {}", config.socket.display());
    let _ = sd_notify::notify(&[NotifyState::Ready]);

    let (stop, stopped) = watch::channel(());
    let service = Service::new(engine.clone(), labeller, exports, config.remote.allow_remote_probes);
    let listeners = Listeners { socket: listener.try_into()?, remote, metrics };
    let mut server = std::pin::pin!(service::serve(listeners, service, stopped));
    let failure = tokio::select! {
        result = &mut server => return result,
        () = shutdown => None,
        // Only a supervisor can give it a new mount.
        Ok(error) = gone => Some(error),
    };
    drop(stop);
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    let (writing, written) = oneshot::channel();
    engine.send(Message::Stop(writing));
    let exported = async {
        let _ = written.await;
        if failure.is_none() {
            exporters.drain().await;
        }
    };
    let served = tokio::time::timeout(DRAIN_TIME, async { tokio::join!(server, exported).0 }).await;
    failure.map_or(served.unwrap_or(Ok(())), |error| Err(error.into()))
}

async fn listen(address: Option<SocketAddr>) -> Result<Option<TcpListener>> {
    let Some(address) = address else { return Ok(None) };
    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    tracing::info!("listening on {}", listener.local_addr()?);
    Ok(Some(listener))
}

async fn labeller(config: &Config) -> Result<Labeller> {
    let host = || rustix::system::uname().nodename().to_string_lossy().into_owned();
    let mut fixed = config.labels.clone();
    fixed.entry(NODE.into()).or_insert_with(|| config.kubernetes_node.clone().unwrap_or_else(host));
    let pods = match &config.kubernetes_node {
        Some(node) => Some(Pods::watch(node).await?),
        None => None,
    };
    Ok(Labeller { fixed, pods })
}

async fn start_engine(config: Config, archive: Archive) -> Result<Inbox> {
    let (inbox, messages) = Inbox::new()?;
    let (report, started) = oneshot::channel();
    std::thread::Builder::new().name("engine".into()).spawn(move || {
        match Engine::start(&config, archive, inbox.clone(), messages) {
            Ok(engine) => {
                let _ = report.send(Ok(inbox));
                engine.run()
            }
            Err(error) => drop(report.send(Err(error))),
        }
    })?;
    started.await.context("the engine did not start")?
}
