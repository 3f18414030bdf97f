//! `profctl query`

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use profiler_proto::v1::{Filter, GetProfileRequest, GetStatusRequest, GetTableRequest};
use profiler_report::chunks::Joiner;
use profiler_report::format::pprof;
use profiler_report::text::{local_time, printable};
use profiler_report::{FrameView, GroupBy, Profile, Selector, SortBy, Table, label};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::client::{Client, Server, explain};
use crate::output::{Format, Mode, Options, Output};
use crate::time::unix_ns;

/// How many processes the note on an empty result names.
const PROCESSES_NAMED: usize = 8;
const SLOWEST_DAEMON: std::time::Duration = std::time::Duration::from_secs(120);
const DAEMONS_AT_ONCE: usize = 32;

#[derive(Args)]
pub(crate) struct Arguments {
    /// Read a saved profile instead of asking the daemon; several are added up
    #[arg(short, long = "input", value_name = "FILE", conflicts_with_all = ["since", "until"])]
    inputs: Vec<PathBuf>,
    /// From this long ago (90s, 2h) or this date and time [default: 5 minutes before the end]
    #[arg(long, value_name = "T", value_parser = unix_ns)]
    since: Option<i64>,
    /// Up to this long ago or this date and time [default: now]
    #[arg(long, value_name = "T", value_parser = unix_ns)]
    until: Option<i64>,
    /// What time to show
    #[arg(long, value_enum, default_value_t)]
    mode: Mode,
    #[command(flatten)]
    output: Options,
    /// Only this process; may be repeated
    #[arg(short, long = "pid", value_name = "PID", help_heading = "Filters")]
    pids: Vec<u32>,
    /// Only processes of this name; may be repeated
    #[arg(long = "comm", value_name = "NAME", help_heading = "Filters")]
    comms: Vec<String>,
    /// Only threads of this name or id; may be repeated
    #[arg(long = "thread", value_name = "NAME", help_heading = "Filters")]
    threads: Vec<String>,
    /// Only this systemd unit; may be repeated
    #[arg(long = "unit", value_name = "NAME", help_heading = "Filters")]
    units: Vec<String>,

    /// Only this container, by its id or its name in its pod; may be repeated
    #[arg(long = "container", value_name = "NAME", help_heading = "Filters")]
    containers: Vec<String>,

    /// Only this Kubernetes pod; may be repeated
    #[arg(long = "pod", value_name = "NAME", help_heading = "Filters")]
    pods: Vec<String>,

    /// Only the pods of this namespace; may be repeated
    #[arg(long = "namespace", value_name = "NAME", help_heading = "Filters")]
    namespaces: Vec<String>,

    /// Only samples with this label, such as cgroup=/system.slice; may be repeated
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = key_and_value, help_heading = "Filters")]
    labels: Vec<String>,

    /// Only stacks with a function whose name matches
    #[arg(long, value_name = "REGEX", value_parser = pattern, help_heading = "Filters")]
    focus: Option<String>,
    /// No stacks with a function whose name matches
    #[arg(long, value_name = "REGEX", value_parser = pattern, help_heading = "Filters")]
    ignore: Option<String>,
}

fn pattern(text: &str) -> Result<String, String> {
    Selector::new(Filter { focus: text.into(), ..Filter::default() })
        .map(|_| text.into())
        .map_err(|error| error.cause)
}

fn key_and_value(text: &str) -> Result<String, String> {
    Selector::new(Filter { labels: vec![text.into()], ..Filter::default() })
        .map(|_| text.into())
        .map_err(|error| error.cause)
}

pub(crate) async fn run(mut servers: Vec<Server>, arguments: Arguments) -> Result<ExitCode> {
    let named = [
        (label::UNIT, arguments.units),
        (label::CONTAINER, arguments.containers),
        (label::POD, arguments.pods),
        (label::NAMESPACE, arguments.namespaces),
    ];
    let named = named
        .into_iter()
        .flat_map(|(key, values)| values.into_iter().map(move |value| format!("{key}={value}")));
    let filter = Filter {
        labels: named.chain(arguments.labels).collect(),
        pids: arguments.pids,
        comms: arguments.comms,
        threads: arguments.threads,
        focus: arguments.focus.unwrap_or_default(),
        ignore: arguments.ignore.unwrap_or_default(),
    };
    let output = arguments.output.open(Format::Table)?;
    if !arguments.inputs.is_empty() {
        return output
            .write(&from_files(&arguments.inputs, filter)?, FrameView::Mixed)
            .map(|()| ExitCode::SUCCESS);
    }
    let (since_unix_ns, until_unix_ns) = (arguments.since.unwrap_or(0), arguments.until.unwrap_or(0));
    let request = GetProfileRequest { since_unix_ns, until_unix_ns, filter: Some(filter) };
    if servers.len() > 1 {
        return from_daemons(servers, request, output).await;
    }
    let mut client = servers.pop().unwrap_or_default().connect().await?;
    let samples;
    if let Some(table) = output.table_request() {
        let table = GetTableRequest { profile: Some(request.clone()), ..table };
        let table = client.get_table(table).await.map_err(explain)?.into_inner();
        samples = table.samples;
        output.write_table(&table)?;
    } else {
        let profile = from_daemon(&mut client, request.clone()).await?;
        samples = profile.total().samples;
        note_missing(&profile);
        output.write(&profile, FrameView::Mixed)?;
    }
    if samples == 0 {
        explain_empty_history(&mut client, request).await?;
    }
    Ok(ExitCode::SUCCESS)
}

fn note_missing(profile: &Profile) {
    profile.coverage.missing.iter().for_each(|missing| eprintln!("Missing: {}.", printable(missing)));
}

/// Fails only if none answers. The answer names those that did not.
async fn from_daemons(servers: Vec<Server>, request: GetProfileRequest, output: Output) -> Result<ExitCode> {
    let (mut asking, turns) = (JoinSet::new(), Arc::new(Semaphore::new(DAEMONS_AT_ONCE)));
    for server in servers {
        let (request, turns) = (request.clone(), turns.clone());
        asking.spawn(async move {
            let _turn = turns.acquire().await;
            let profile = async { from_daemon(&mut server.connect().await?, request).await };
            let profile = tokio::time::timeout(SLOWEST_DAEMON, profile).await;
            profile
                .unwrap_or_else(|_| Err(anyhow!("it took over {} s", SLOWEST_DAEMON.as_secs())))
                .map_err(|error| format!("{server} did not answer: {error:#}"))
        });
    }
    let (mut all, mut has_answer) = (Profile::default(), false);
    while let Some(answer) = asking.join_next().await {
        has_answer |= answer?
            .map(|profile| all.merge(&profile))
            .map_err(|missing| all.coverage.missing.push(missing))
            .is_ok();
    }
    all.coverage.missing.sort();
    ensure!(has_answer, "{}", all.coverage.missing.join("; "));
    note_missing(&all);
    if all.total().samples == 0 {
        eprintln!("No daemon has samples that match. Ask one alone to see what it has.");
    }
    output.write(&all, FrameView::Mixed).map(|()| ExitCode::SUCCESS)
}

fn from_files(paths: &[PathBuf], filter: Filter) -> Result<Profile> {
    let mut all = Profile::default();
    for path in paths {
        all.merge(&read(path)?);
    }
    let selected = Selector::new(filter.clone())?.select(&all);
    if selected.total().samples == 0 {
        explain_empty(&filter, "The input", &profiler_report::table(&all, GroupBy::Process, SortBy::Self_));
    }
    Ok(selected)
}

fn read(path: &Path) -> Result<Profile> {
    let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    ensure!(!file.metadata()?.is_dir(), "{} is a folder, not a profile", path.display());
    pprof::read(file).with_context(|| format!("cannot read the profile {}", path.display()))
}

async fn from_daemon(client: &mut Client, request: GetProfileRequest) -> Result<Profile> {
    let mut chunks = client.get_profile(request).await.map_err(explain)?.into_inner();
    let mut joiner = Joiner::default();
    while let Some(chunk) = chunks.message().await.map_err(explain)? {
        joiner.add(chunk).context("the daemon sent a corrupt profile")?;
    }
    Ok(joiner.finish())
}

async fn explain_empty_history(client: &mut Client, request: GetProfileRequest) -> Result<()> {
    let unfiltered = Some(GetProfileRequest { filter: None, ..request });
    let processes =
        GetTableRequest { profile: unfiltered, by: GroupBy::Process.into(), ..GetTableRequest::default() };
    // All that there is may be too much to ask for.
    if let Ok(processes) = client.get_table(processes).await {
        explain_empty(&request.filter.unwrap_or_default(), "That span of time", processes.get_ref());
    }
    let status = client.get_status(GetStatusRequest {}).await.map_err(explain)?.into_inner();
    eprintln!("The daemon's history begins at {}.", local_time(status.history_start_unix_ns));
    Ok(())
}

fn explain_empty(filter: &Filter, source: &str, processes: &Table) {
    if processes.samples == 0 {
        return eprintln!("{source} has no samples.");
    }
    let mut asked = BTreeSet::new();
    asked.extend(filter.pids.iter().map(|pid| format!("--pid {pid}")));
    asked.extend(filter.comms.iter().map(|name| format!("--comm {name}")));
    asked.extend(filter.threads.iter().map(|name| format!("--thread {name}")));
    asked.extend(filter.labels.iter().map(|label| format!("--label {label}")));
    let patterns = [("--focus", &filter.focus), ("--ignore", &filter.ignore)];
    asked.extend(
        patterns
            .iter()
            .filter(|(_, pattern)| !pattern.is_empty())
            .map(|(flag, pattern)| format!("{flag} {pattern}")),
    );
    let busiest: Vec<String> = processes
        .rows
        .iter()
        .take(PROCESSES_NAMED)
        .map(|row| format!("{} (pid {})", printable(&row.name), row.pid))
        .collect();
    let asked = Vec::from_iter(asked).join(" ");
    eprintln!(
        "No samples match {asked}. {source} has {}, mostly of {}.",
        processes.samples,
        busiest.join(", ")
    );
}
