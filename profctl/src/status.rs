//! `profctl status`

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, ValueEnum};
use profiler_proto::v1::{ExporterStatus, GetStatusRequest, SessionStatus, Status};
use profiler_report::text::{duration, local_time, printable, total_with_reasons};

use crate::client::{Server, explain};

#[derive(Args)]
pub(crate) struct Arguments {
    #[arg(short, long, value_enum, default_value_t = Format::Table)]
    format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Table,
    Json,
}

pub(crate) async fn run(server: Server, arguments: Arguments) -> Result<ExitCode> {
    let status = server.connect().await?.get_status(GetStatusRequest {}).await.map_err(explain)?.into_inner();
    crate::stdout::print(|out| match arguments.format {
        Format::Table => write_table(out, &status),
        Format::Json => writeln!(out, "{}", serde_json::to_string(&status)?),
    })?;
    Ok(ExitCode::SUCCESS)
}

fn describe(ExporterStatus { name, sent, refused, backlog_ns, failures, .. }: &ExporterStatus) -> String {
    let (name, backlog) = (printable(name), duration(*backlog_ns));
    format!(
        "{name}: {sent} samples sent, {refused} refused, {backlog} of history waiting, {failures} failed tries"
    )
}

fn describe_session(session: &SessionStatus) -> String {
    let SessionStatus { id, kind, owner, pid, frequency_hz, started_unix_ns, ended } = session;
    let target = if *pid == 0 { "every process".into() } else { format!("pid {pid}") };
    let since = local_time(*started_unix_ns);
    let until = if ended.is_empty() { String::new() } else { format!(", until {ended}") };
    printable(&format!("{id}: {kind} of {target} at {frequency_hz} Hz, for {owner}, from {since}{until}"))
        .into()
}

fn write_table(out: &mut dyn Write, status: &Status) -> io::Result<()> {
    let mebibytes = |bytes: u64| format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20));
    let rows = [
        ("version", printable(&status.version).into()),
        ("started", local_time(status.started_unix_ns)),
        ("sampling", format!("{} Hz on {} CPUs", status.frequency_hz, status.cpus)),
        ("processes", status.processes.to_string()),
        ("recordings", status.recordings.to_string()),
        ("taken", status.taken.to_string()),
        ("stored", status.stored.to_string()),
        ("in flight", status.in_flight.to_string()),
        ("lost", total_with_reasons(&status.lost)),
        ("incomplete", total_with_reasons(&status.incomplete)),
        ("throttled", format!("{} times", status.throttled)),
        (
            "history",
            format!("{} since {}", mebibytes(status.history_bytes), local_time(status.history_start_unix_ns)),
        ),
        ("unwind tables", mebibytes(status.unwind_table_bytes)),
    ];
    let problems = status.problems.iter().map(|problem| ("problem", printable(problem).into()));
    let processes = status.incomplete_processes.iter().map(|process| {
        let (name, reasons) = (printable(&process.name), total_with_reasons(&process.incomplete));
        ("incomplete in", format!("{name} (pid {}): {reasons}", process.pid))
    });
    rows.into_iter()
        .chain(status.sessions.iter().map(|session| ("session", describe_session(session))))
        .chain(processes)
        .chain(
            (!status.label_faults.is_empty())
                .then(|| ("label faults", total_with_reasons(&status.label_faults))),
        )
        .chain((status.pods > 0).then(|| ("pods", status.pods.to_string())))
        .chain(status.exporters.iter().map(|exporter| ("exporting", describe(exporter))))
        .chain(status.events.iter().map(|event| ("event", printable(event).into())))
        .chain(problems)
        .try_for_each(|(name, value): (_, String)| writeln!(out, "{name:<14} {value}"))
}
