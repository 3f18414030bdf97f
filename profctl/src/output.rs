//! How a profile is shown.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};
use profiler_report::format::{folded, json, pprof, table};
use profiler_report::{DEFAULT_ROWS, FrameView, GroupBy, Profile, SortBy};

use crate::destination::{Destination, extension};

#[derive(Clone, Copy, Default, ValueEnum)]
pub(crate) enum Mode {
    /// Time on a CPU
    #[default]
    Cpu,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Format {
    Table,
    Json,
    Folded,
    Pprof,
}

#[derive(Clone, Copy, ValueEnum)]
enum Key {
    Function,
    Line,
    File,
    Module,
    Process,
    Thread,
    Comm,
}

#[derive(Clone, Copy, ValueEnum)]
enum Frames {
    /// Hide the interpreter's own native frames
    Mixed,
    /// Hide nothing
    All,
    /// Hide native and kernel frames
    Managed,
}

#[derive(Clone, Copy, ValueEnum)]
enum Sort {
    #[value(name = "self")]
    Own,
    Cumul,
    Name,
}

#[derive(Args)]
pub(crate) struct Options {
    /// What a row stands for
    #[arg(long, value_enum, value_name = "KEY", default_value_t = Key::Function, help_heading = "Output")]
    by: Key,
    /// Which frames to show; a hidden frame's time goes to its caller [default: mixed]
    #[arg(long, value_enum, help_heading = "Output")]
    frames: Option<Frames>,
    /// The order of the rows
    #[arg(long, value_enum, default_value_t = Sort::Own, help_heading = "Output")]
    sort: Sort,
    /// The most rows or stacks to show [default: 25 in a table, otherwise all]
    #[arg(long, value_name = "N", help_heading = "Output")]
    limit: Option<usize>,
    /// [default: what the file's extension names]
    #[arg(short, long, value_enum, help_heading = "Output")]
    format: Option<Format>,
    /// Write to a file
    #[arg(short, long, value_name = "FILE", help_heading = "Output")]
    output: Option<PathBuf>,
}

pub(crate) struct Output {
    pub(crate) format: Format,
    options: Options,
    destination: Destination,
}

impl Options {
    /// `file_format` is for a file whose extension names none.
    pub(crate) fn open(self, file_format: Format) -> Result<Output> {
        let format = match (self.format, extension(self.output.as_deref())) {
            (Some(format), _) => format,
            (None, None | Some("txt")) => Format::Table,
            (None, Some("json")) => Format::Json,
            (None, Some("folded")) => Format::Folded,
            (None, Some("pprof" | "pb" | "gz")) => Format::Pprof,
            (None, Some(other @ ("svg" | "csv" | "html"))) => {
                bail!("there is no {other} format: choose one with --format")
            }
            (None, Some(_)) => file_format,
        };
        let destination = Destination::open(self.output.as_deref(), format == Format::Pprof)?;
        Ok(Output { format, options: self, destination })
    }
}

impl Output {
    pub(crate) fn path(&self) -> Option<&Path> {
        self.destination.path()
    }

    pub(crate) fn write(self, profile: &Profile, default_view: FrameView) -> Result<()> {
        let profile = profile.view(match self.options.frames {
            None => default_view,
            Some(Frames::Mixed) => FrameView::Mixed,
            Some(Frames::All) => FrameView::All,
            Some(Frames::Managed) => FrameView::Managed,
        });
        self.destination.write(|out| render(out, &profile, self.format, &self.options))
    }
}

fn render(mut out: &mut dyn Write, profile: &Profile, format: Format, options: &Options) -> io::Result<()> {
    let by = match options.by {
        Key::Function => GroupBy::Function,
        Key::Line => GroupBy::Line,
        Key::File => GroupBy::File,
        Key::Module => GroupBy::Module,
        Key::Process => GroupBy::Process,
        Key::Thread => GroupBy::Thread,
        Key::Comm => GroupBy::Comm,
    };
    let sort = match options.sort {
        Sort::Own => SortBy::Self_,
        Sort::Cumul => SortBy::Cumul,
        Sort::Name => SortBy::Name,
    };
    let limit = options.limit.unwrap_or(if format == Format::Table { DEFAULT_ROWS } else { usize::MAX });
    match format {
        Format::Table => table::write(&mut out, &profiler_report::table(profile, by, sort), by, limit),
        Format::Json => json::write(&mut out, &profiler_report::table(profile, by, sort), limit),
        Format::Folded => folded::write(&mut out, profile, by == GroupBy::Line, limit),
        Format::Pprof => pprof::write(&mut out, profile),
    }
}
