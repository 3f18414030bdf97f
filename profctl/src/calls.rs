//! `profctl calls`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use profiler_proto::v1::{CallsSummary, ReadCallsRequest};
use profiler_report::DEFAULT_ROWS;
use profiler_report::chunks::Joiner;
use profiler_report::format::{calls, folded, pstats};
use profiler_report::text::printable;

use crate::client::{Server, explain};
use crate::destination::{Destination, extension};
use crate::probing::Target;

#[derive(Args)]
pub(crate) struct Arguments {
    /// Count by whole stack, as folded text
    #[arg(long)]
    stacks: bool,
    /// [default: what the file's extension names]
    #[arg(short, long, value_enum)]
    format: Option<Format>,
    /// The most rows or stacks to show [default: 25 in a table, otherwise all]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Write to a file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    target: Target,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Table,
    Json,
    Pstats,
    Folded,
}

pub(crate) async fn run(server: Option<Server>, arguments: Arguments) -> Result<ExitCode> {
    let format = arguments.format.unwrap_or(match extension(arguments.output.as_deref()) {
        _ if arguments.stacks => Format::Folded,
        Some("json") => Format::Json,
        Some("folded") => Format::Folded,
        None | Some("txt") => Format::Table,
        Some(_) => Format::Pstats,
    });
    ensure!(!arguments.stacks || format == Format::Folded, "--stacks is written only as --format folded");
    let connected = arguments.target.connect(server).await?;
    let destination = Destination::open(arguments.output.as_deref(), format == Format::Pstats)?;
    let mut session = arguments.target.start(connected, false).await?;
    session.run(|_| Ok(true)).await?;

    let request = ReadCallsRequest { id: session.id, stacks: format == Format::Folded };
    let mut chunks = session.client.read_calls(request).await.map_err(explain)?.into_inner();
    let (mut summary, mut rows, mut stacks) = (CallsSummary::default(), Vec::new(), Joiner::default());
    while let Some(chunk) = chunks.message().await.map_err(explain)? {
        summary = chunk.summary.unwrap_or(summary);
        rows.extend(chunk.rows);
        stacks.add(chunk.stacks.unwrap_or_default()).context("the daemon sent corrupt stacks")?;
    }

    if rows.is_empty() {
        eprintln!(
            "No counted function was called. Native functions are counted only when --match names them."
        );
    }
    // These formats have no room for doubts.
    if matches!(format, Format::Pstats | Format::Folded) {
        eprintln!("Counted until {}.", printable(&summary.ended));
        for row in &rows {
            let name = row.function.as_ref().map_or("", |function| &function.name);
            let particular =
                row.inexact.iter().filter(|reason| !summary.notes.iter().any(|note| note.ends_with(*reason)));
            particular.for_each(|reason| eprintln!("Inexact: {}: {}.", printable(name), printable(reason)));
        }
        summary.notes.iter().for_each(|note| eprintln!("Inexact: {}.", printable(note)));
    }
    let limit = arguments.limit.unwrap_or(if format == Format::Table { DEFAULT_ROWS } else { usize::MAX });
    destination.write(|mut out| match format {
        Format::Table => calls::write_table(&mut out, &summary, &rows, limit),
        Format::Json => calls::write_json(&mut out, &summary, &rows, limit),
        Format::Pstats => pstats::write(&mut out, &rows),
        Format::Folded => folded::write(&mut out, &stacks.finish(), false, limit),
    })?;
    session.finish().await
}
