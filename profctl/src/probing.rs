//! What `calls` and `trace` share: a probing session on a pid or a command.

use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, bail};
use clap::{ArgGroup, Args};
use profiler_proto::v1::probe_event::Event;
use profiler_proto::v1::{ProbeEvent, ProbeId, ProbeRequest, Trace};
use tonic::Streaming;

use crate::client::{Client, Health, Server, explain};
use crate::command::Caller;
use crate::hold::{Held, Running};
use crate::private::{PrivateDaemon, connect_or_start_with_health};
use crate::signals::{Signals, forward};

const DEFAULT_BUDGET: Duration = Duration::from_secs(1);

#[derive(Args)]
#[command(group = ArgGroup::new("target").required(true))]
pub(crate) struct Target {
    /// Only functions whose name or module.name matches, native ones included; may be repeated
    #[arg(short, long = "match", value_name = "GLOB")]
    matches: Vec<String>,
    /// Use uprobes, which slow every Python call, even if hardware watchpoints would do for the functions that match
    #[arg(long)]
    uprobes: bool,
    /// Count none of Python's builtins, which are often most of a program's calls. Their time is then their callers'
    #[arg(long)]
    no_builtins: bool,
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
    health: Health,
    caller: Option<Caller>,
    _private: Option<PrivateDaemon>,
}

pub(crate) struct Session {
    pub(crate) client: Client,
    pub(crate) id: u32,
    health: Health,
    events: Streaming<ProbeEvent>,
    signals: Signals,
    /// `None` once it has exited.
    command: Option<Running>,
    let_go_unix_ns: Arc<OnceLock<i64>>,
    exit: ExitCode,
    _private: Option<PrivateDaemon>,
}

impl Target {
    pub(crate) async fn connect(&self, server: Option<Server>) -> Result<Connected> {
        let (_private, (client, health)) = connect_or_start_with_health(server, self.pid.is_none()).await?;
        Ok(Connected {
            client,
            health,
            caller: self.pid.is_none().then(Caller::assume).transpose()?,
            _private,
        })
    }

    pub(crate) async fn start(
        self,
        Connected { mut client, health, caller, _private }: Connected,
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
            uprobes_only: self.uprobes,
            skip_builtins: self.no_builtins,
            held: held.is_some(),
            duration_ns: ns(self.duration),
            budget_ns: ns(self.budget.or(self.pid.map(|_| DEFAULT_BUDGET))),
        };
        let begin = async {
            let mut events = client.probe(request).await.map_err(explain)?.into_inner();
            match next(&mut events).await? {
                Some(Event::Started(ProbeId { id })) => Ok((id, events)),
                _ => bail!("the daemon attached no probes"),
            }
        };
        let (id, events) = tokio::select! {
            begun = begin => begun?,
            // A command waits meanwhile.
            () = health.clone().until_silent(), if held.is_some() => bail!("the daemon does not answer"),
        };
        let signals = Signals::new()?;
        if held.is_none() {
            eprintln!("Probing. Ctrl-C stops.");
        }
        let command = held.map(|held| held.release(client.clone(), health.clone(), id));
        let let_go_unix_ns =
            command.as_ref().map(|command| command.let_go_unix_ns.clone()).unwrap_or_default();
        Ok(Session {
            client,
            id,
            health,
            events,
            signals,
            command,
            let_go_unix_ns,
            exit: ExitCode::SUCCESS,
            _private,
        })
    }
}

async fn next(events: &mut Streaming<ProbeEvent>) -> Result<Option<Event>> {
    Ok(events.message().await.map_err(explain)?.and_then(|message| message.event))
}

async fn exit_of(command: &mut Option<Running>) -> Result<ExitCode> {
    let Some(running) = command else { return std::future::pending().await };
    let exit = (&mut running.exit).await;
    *command = None;
    exit?
}

impl Session {
    /// Runs until the probes are off, and returns why. `show` may end it by returning false.
    pub(crate) async fn run(&mut self, mut show: impl FnMut(Trace) -> Result<bool>) -> Result<String> {
        let mut silence = std::pin::pin!(self.health.clone().until_silent());
        let (mut is_stopping, mut is_silent) = (false, false);
        loop {
            let goes_on = tokio::select! {
                event = next(&mut self.events) => match event? {
                    Some(Event::Trace(trace)) => show(trace)?,
                    Some(Event::Ended(why)) => return Ok(why),
                    _ => bail!("the daemon went away"),
                },
                exit = exit_of(&mut self.command) => {
                    self.exit = exit?;
                    false
                }
                signal = self.signals.next() => match &self.command {
                    Some(command) => {
                        forward(signal, command.pid);
                        true
                    }
                    None if is_silent => bail!("interrupted before the daemon had answered"),
                    None => false,
                },
                () = &mut silence, if !is_silent => {
                    eprintln!("The daemon does not answer. Its results will come if it resumes; Ctrl-C gives up.");
                    is_silent = true;
                    true
                }
            };
            if !goes_on && !std::mem::replace(&mut is_stopping, true) {
                let (mut client, id) = (self.client.clone(), self.id);
                // If it fails, so does the stream.
                tokio::spawn(async move { client.stop_probes(ProbeId { id }).await });
            }
        }
    }

    /// Why the counts of a session that ended then may be too low, if the daemon cannot know it.
    pub(crate) fn doubt(&self, end_unix_ns: i64) -> Option<&'static str> {
        let was_let_go = self.let_go_unix_ns.get().is_some_and(|unix_ns| *unix_ns < end_unix_ns);
        was_let_go.then_some(
            "the daemon did not answer, so new processes and libraries ran before they were probed",
        )
    }

    /// Waits for a command that has outlived the probes.
    pub(crate) async fn finish(mut self) -> Result<ExitCode> {
        while let Some(pid) = self.command.as_ref().map(|command| command.pid) {
            tokio::select! {
                exit = exit_of(&mut self.command) => self.exit = exit?,
                signal = self.signals.next() => forward(signal, pid),
            }
        }
        Ok(self.exit)
    }
}
