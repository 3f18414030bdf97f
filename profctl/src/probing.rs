//! What `calls` and `trace` share: a probing session on a pid or a command.

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::{ArgGroup, Args};
use profiler_proto::v1::probe_event::Event;
use profiler_proto::v1::{AwaitProbesRequest, ProbeEvent, ProbeId, ProbeRequest, Trace};
use tokio::sync::mpsc::UnboundedReceiver;
use tonic::Streaming;

use crate::client::{Client, Server, explain};
use crate::command::Caller;
use crate::hold::{Held, Stop};
use crate::private::{PrivateDaemon, connect_or_start};
use crate::signals::{Signals, forward};

const DEFAULT_BUDGET: Duration = Duration::from_secs(1);

#[derive(Args)]
#[command(group = ArgGroup::new("target").required(true))]
pub(crate) struct Target {
    /// Only functions whose name or module.name matches, native ones included; may be repeated
    #[arg(short, long = "match", value_name = "GLOB")]
    matches: Vec<String>,
    /// Probe this process, with its threads and descendants
    #[arg(short, long, group = "target")]
    pid: Option<u32>,
    /// Stop after this long [default: at Ctrl-C, or when the target exits]
    #[arg(short, long, value_parser = crate::time::duration)]
    duration: Option<Duration>,
    /// Stop once the probes have cost the target this much CPU time [default: 1s with --pid, else no limit]
    #[arg(long, value_name = "DURATION", value_parser = crate::time::duration)]
    budget: Option<Duration>,
    /// Run this command and probe it from its first call, with its threads and descendants
    #[arg(group = "target", trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// A connection to a daemon, made while we still have the privileges to start one.
pub(crate) struct Connected {
    client: Client,
    caller: Option<Caller>,
    _private: Option<PrivateDaemon>,
}

pub(crate) struct Session {
    pub(crate) client: Client,
    pub(crate) id: u32,
    events: Streaming<ProbeEvent>,
    signals: Signals,
    command: Option<(u32, UnboundedReceiver<Stop>)>,
    exit: ExitCode,
    _private: Option<PrivateDaemon>,
}

impl Target {
    pub(crate) async fn connect(&self, server: Option<Server>) -> Result<Connected> {
        let (_private, client) = connect_or_start(server, self.pid.is_none()).await?;
        Ok(Connected { client, caller: self.pid.is_none().then(Caller::assume).transpose()?, _private })
    }

    pub(crate) async fn start(
        self,
        Connected { mut client, caller, _private }: Connected,
        trace: bool,
    ) -> Result<Session> {
        let held = caller.map(|caller| Held::spawn(&caller, &self.command)).transpose()?;
        let ns = |duration: Option<Duration>| {
            duration.map_or(0, |duration| duration.as_nanos().try_into().unwrap_or(u64::MAX))
        };
        let request = ProbeRequest {
            pid: self.pid.or(held.as_ref().map(|held| held.pid)).unwrap_or_default(),
            matches: self.matches,
            trace,
            held: held.is_some(),
            duration_ns: ns(self.duration),
            budget_ns: ns(self.budget.or(self.pid.map(|_| DEFAULT_BUDGET))),
        };
        let mut events = client.probe(request).await.map_err(explain)?.into_inner();
        let Some(Event::Started(ProbeId { id })) = next(&mut events).await? else {
            bail!("the daemon attached no probes")
        };
        let signals = Signals::new()?;
        if held.is_none() {
            eprintln!("Probing. Ctrl-C stops.");
        }
        let command = held.map(|held| (held.pid, held.release()));
        Ok(Session { client, id, events, signals, command, exit: ExitCode::SUCCESS, _private })
    }
}

async fn next(events: &mut Streaming<ProbeEvent>) -> Result<Option<Event>> {
    Ok(events.message().await.map_err(explain)?.and_then(|message| message.event))
}

impl Session {
    /// Runs until the probes are off, and returns why. `show` may end it by returning false.
    pub(crate) async fn run(&mut self, mut show: impl FnMut(Trace) -> Result<bool>) -> Result<String> {
        loop {
            let stop = async {
                match &mut self.command {
                    Some((_, stops)) => stops.recv().await,
                    None => std::future::pending().await,
                }
            };
            let goes_on = tokio::select! {
                event = next(&mut self.events) => match event? {
                    Some(Event::Trace(trace)) => show(trace)?,
                    Some(Event::Ended(why)) => return Ok(why),
                    _ => bail!("the daemon went away"),
                },
                stop = stop => self.obey(stop).await?,
                signal = self.signals.next() => self.command.as_ref().map(|(pid, _)| forward(signal, *pid)).is_some(),
            };
            if !goes_on {
                self.client.stop_probes(ProbeId { id: self.id }).await.map_err(explain)?;
            }
        }
    }

    /// False once the command has exited.
    async fn obey(&mut self, stop: Option<Stop>) -> Result<bool> {
        match stop {
            Some(Stop::NeedsProbes(pid, _release)) => {
                self.client.await_probes(AwaitProbesRequest { id: self.id, pid }).await.map_err(explain)?;
                return Ok(true);
            }
            Some(Stop::Exited(code)) => self.exit = code,
            Some(Stop::Failed(error)) => return Err(error),
            None => {}
        }
        self.command = None;
        Ok(false)
    }

    /// Waits for a command that has outlived the probes.
    pub(crate) async fn finish(mut self) -> Result<ExitCode> {
        while let Some((pid, stops)) = &mut self.command {
            tokio::select! {
                stop = stops.recv() => drop(self.obey(stop).await?),
                signal = self.signals.next() => forward(signal, *pid),
            }
        }
        Ok(self.exit)
    }
}
