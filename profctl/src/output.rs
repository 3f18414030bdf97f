//! How a profile is shown.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};
use profiler_proto::v1::GetTableRequest;
use profiler_report::format::{folded, json, pprof, table};
use profiler_report::{DEFAULT_ROWS, FrameView, GroupBy, Key, Profile, SortBy, Table, label};

use crate::Usage;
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

fn key(name: &str) -> Result<Key, &'static str> {
    match GroupBy::from_str_name(&format!("GROUP_BY_{}", name.to_uppercase())) {
        Some(GroupBy::Label) => Err("give the label's own name, such as unit"),
        Some(by) => Ok(by.into()),
        None => Ok(Key { by: GroupBy::Label, label: name.into() }),
    }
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
    /// What a row stands for: function, line, file, module, process, thread, comm, or a label such as unit
    #[arg(long, value_name = "KEY", default_value = "function", value_parser = key, help_heading = "Output")]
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

    /// Fails if it is to group by a label that is not one of the daemon's own.
    pub(crate) fn refuse_unknown_labels(&self) -> Result<()> {
        let Key { by, label } = &self.options.by;
        if *by == GroupBy::Label && !label::BUILT_IN.contains(&&**label) {
            return Err(Usage(format!(
                "--by {label} is neither a key, such as function or line, nor a label of these samples"
            ))
            .into());
        }
        Ok(())
    }

    fn view(&self, default: FrameView) -> FrameView {
        match self.options.frames {
            None => default,
            Some(Frames::Mixed) => FrameView::Mixed,
            Some(Frames::All) => FrameView::All,
            Some(Frames::Managed) => FrameView::Managed,
        }
    }

    fn sort(&self) -> SortBy {
        match self.options.sort {
            Sort::Own => SortBy::Self_,
            Sort::Cumul => SortBy::Cumul,
            Sort::Name => SortBy::Name,
        }
    }

    fn limit(&self) -> usize {
        self.options.limit.unwrap_or(if self.format == Format::Table { DEFAULT_ROWS } else { usize::MAX })
    }

    /// If a table is all that it needs: one that a daemon can make, which saves sending the stacks.
    pub(crate) fn table_request(&self) -> Option<GetTableRequest> {
        matches!(self.format, Format::Table | Format::Json).then(|| GetTableRequest {
            profile: None,
            by: self.options.by.by.into(),
            label: self.options.by.label.clone(),
            frames: self.view(FrameView::Mixed).into(),
            sort: self.sort().into(),
            limit: self.limit().clamp(1, u32::MAX as usize) as u32,
        })
    }

    pub(crate) fn write_table(self, table: &Table) -> Result<()> {
        let by = &self.options.by;
        if table.rows_left_out == 0 && matches!(&table.rows[..], [row] if row.name == label::NONE) {
            self.refuse_unknown_labels()?;
        }
        self.destination.write(|mut out| match self.format {
            Format::Json => json::write(&mut out, table, self.limit()),
            _ => table::write(&mut out, table, by, self.limit()),
        })
    }

    pub(crate) fn write(self, profile: &Profile, default_view: FrameView) -> Result<()> {
        let profile = profile.view(self.view(default_view));
        match self.format {
            Format::Table | Format::Json => {
                let table = profiler_report::table(&profile, self.options.by.clone(), self.sort());
                self.write_table(&table)
            }
            Format::Folded => {
                let with_lines = self.options.by.by == GroupBy::Line;
                self.destination.write(|mut out| folded::write(&mut out, &profile, with_lines, self.limit()))
            }
            Format::Pprof => self.destination.write(|mut out| pprof::write(&mut out, &profile)),
        }
    }
}
