//! `profctl calls`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Args;
use profiler_proto::v1::{CallsSummary, ReadCallsRequest};
use profiler_report::chunks::Joiner;
use profiler_report::flame::Flame;
use profiler_report::format::causes::Causes;
use profiler_report::format::{calls, flamegraph, folded, pstats, statprof};
use profiler_report::text::printable;
use profiler_report::{GroupBy, Unit};

use crate::client::{Server, explain};
use crate::destination::Destination;
use crate::output::Format;
use crate::probing::Target;

#[derive(Args)]
pub(crate) struct Arguments {
    /// Count by whole stack, as folded text or a flame graph
    #[arg(long)]
    stacks: bool,
    /// [default: what the file's extension names]
    #[arg(short, long, value_parser = Format::among(&FORMATS))]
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

const FORMATS: [Format; 6] =
    [Format::Table, Format::Json, Format::Pstats, Format::Statprof, Format::Folded, Format::Flamegraph];
const OF_STACKS: [Format; 2] = [Format::Folded, Format::Flamegraph];

pub(crate) async fn run(server: Option<Server>, arguments: Arguments) -> Result<ExitCode> {
    let path = arguments.output.as_deref();
    let format = match Format::choose(arguments.format, path, Format::Pstats, &FORMATS) {
        Ok(Format::Table | Format::Pstats) if arguments.stacks && arguments.format.is_none() => {
            Format::Folded
        }
        chosen => Format::choose(
            Some(chosen?),
            path,
            Format::Pstats,
            if arguments.stacks { &OF_STACKS } else { &FORMATS },
        )?,
    };
    let connected = arguments.target.connect(server).await?;
    let destination = Destination::open(arguments.output.as_deref(), format.is_binary())?;
    let mut session = arguments.target.start(connected, false).await?;
    session.run(|_| Ok(true)).await?;

    let request = ReadCallsRequest { id: session.id, stacks: OF_STACKS.contains(&format) };
    let mut chunks = session.client.read_calls(request).await.map_err(explain)?.into_inner();
    let (mut summary, mut rows, mut stacks) = (CallsSummary::default(), Vec::new(), Joiner::default());
    while let Some(chunk) = chunks.message().await.map_err(explain)? {
        summary = chunk.summary.unwrap_or(summary);
        rows.extend(chunk.rows);
        stacks.add(chunk.stacks.unwrap_or_default()).context("the daemon sent corrupt stacks")?;
    }
    if let Some(doubt) = session.doubt(summary.end_unix_ns) {
        summary.notes.push(doubt.into());
        rows.iter_mut().for_each(|row| row.inexact.push(doubt.into()));
    }

    if rows.is_empty() {
        eprintln!(
            "No counted function was called. Native functions are counted only when --match names them."
        );
    }
    // These formats have no room for doubts.
    if !matches!(format, Format::Table | Format::Json) {
        eprintln!("Counted until {}.", printable(&summary.ended));
        let causes = Causes::of_notes(&summary).with_rows(&rows);
        causes.sentences().for_each(|cause| eprintln!("Inexact: {}.", printable(&cause)));
        summary.remarks.iter().for_each(|remark| eprintln!("{}.", printable(remark)));
    }
    let limit = arguments.limit.unwrap_or(format.default_limit());
    destination.write(|mut out| match format {
        Format::Json => calls::write_json(&mut out, &summary, &rows, limit),
        Format::Pstats => pstats::write(&mut out, &rows),
        Format::Folded => folded::write(&mut out, &stacks.finish(), false, limit),
        Format::Statprof => statprof::write_calls(&mut out, &summary, &rows, limit),
        Format::Flamegraph => {
            let mut stacks = stacks.finish();
            (stacks.coverage.measure, stacks.coverage.unit) = ("calls".into(), Unit::Count.into());
            let about = if rows.iter().all(|row| row.inexact.is_empty()) { "" } else { "About " };
            let title = format!(
                "{about}{} calls. A box is as wide as the calls of it and below it.",
                stacks.total().samples
            );
            flamegraph::write(&mut out, &Flame::of(&stacks, GroupBy::Function), &title)
        }
        _ => calls::write_table(&mut out, &summary, &rows, limit),
    })?;
    session.finish().await
}
