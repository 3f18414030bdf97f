//! `profctl trace`

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Args;
use profiler_proto::v1::TraceEvent;
use profiler_report::text::{printable, time_of_day};

use crate::client::Server;
use crate::probing::Target;

#[derive(Args)]
pub(crate) struct Arguments {
    /// Begin each event with its time of day, pid and thread id
    #[arg(short, long)]
    timestamps: bool,
    /// Write to a file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    target: Target,
}

pub(crate) async fn run(server: Option<Server>, arguments: Arguments) -> Result<ExitCode> {
    let connected = arguments.target.connect(server).await?;
    let file = arguments
        .output
        .map(|path| File::create(&path).with_context(|| format!("cannot write {}", path.display())));
    let out: Box<dyn Write> = match file.transpose()? {
        Some(file) => Box::new(file),
        None => Box::new(io::stdout()),
    };
    let mut out = BufWriter::new(out);
    let mut session = arguments.target.start(connected, true).await?;
    let why = session.run(|trace| {
        trace.remarks.iter().for_each(|remark| eprintln!("{}.", printable(remark)));
        match trace
            .events
            .iter()
            .try_for_each(|event| writeln!(out, "[trace] {}", printable(&line(event, arguments.timestamps))))
            .and_then(|()| out.flush())
        {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
            written => written.map(|()| true).context("cannot write the trace"),
        }
    });
    eprintln!("Traced until {}.", printable(&why.await?));
    session.finish().await
}

fn line(event: &TraceEvent, has_timestamp: bool) -> String {
    let TraceEvent { module, line, function, operation, detail, gap, pid, tid, time_unix_ns } = event;
    if !gap.is_empty() {
        return format!("--- gap: {gap} ---");
    }
    let known = |text: &str| if text.is_empty() || text == "0" { "?".to_owned() } else { text.to_owned() };
    let detail = if detail.is_empty() { String::new() } else { format!("({detail})") };
    // A daemon from before there were times gives none.
    let time = || if *time_unix_ns == 0 { "?".into() } else { time_of_day(*time_unix_ns) };
    let stamp = if has_timestamp { format!("{} {pid}/{tid} ", time()) } else { String::new() };
    format!("{stamp}{}:{}:{}:{operation}{detail}", known(module), known(&line.to_string()), known(function))
}
