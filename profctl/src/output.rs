//! How a profile is shown, and where.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use profiler_report::format::{folded, json, pprof, table};
use profiler_report::{DEFAULT_ROWS, FrameView, GroupBy, Profile, SortBy};
use tempfile::NamedTempFile;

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

enum Destination {
    Stdout,
    /// Something that cannot be replaced, such as a pipe or a device.
    Stream(File),
    /// Replaced only by a whole draft, so that a failure leaves the old one.
    File(PathBuf),
}

pub(crate) struct Output {
    pub(crate) format: Format,
    options: Options,
    destination: Destination,
}

impl Options {
    /// `file_format` is for a file whose extension names none.
    pub(crate) fn open(mut self, file_format: Format) -> Result<Output> {
        self.output.take_if(|path| path == Path::new("-"));
        let format = match (self.format, &self.output) {
            (Some(format), _) => format,
            (None, None) => Format::Table,
            (None, Some(path)) => match path.extension().and_then(|extension| extension.to_str()) {
                Some("txt") => Format::Table,
                Some("json") => Format::Json,
                Some("folded") => Format::Folded,
                Some("pprof" | "pb" | "gz") => Format::Pprof,
                Some(other @ ("svg" | "csv" | "html")) => {
                    bail!("there is no {other} format: choose one with --format")
                }
                _ => file_format,
            },
        };
        let destination = match &self.output {
            Some(path) => open(path).with_context(|| format!("cannot write {}", path.display()))?,
            None => {
                ensure!(
                    format != Format::Pprof || !io::stdout().is_terminal(),
                    "pprof is binary: name a file with -o"
                );
                Destination::Stdout
            }
        };
        Ok(Output { format, options: self, destination })
    }
}

fn open(path: &Path) -> io::Result<Destination> {
    let is_descriptor =
        ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(|name| path.starts_with(name));
    if is_descriptor || path.metadata().is_ok_and(|existing| !existing.is_file()) {
        return File::options().append(true).open(path).map(Destination::Stream);
    }
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    draft_for(&path)?;
    Ok(Destination::File(path))
}

/// An empty file beside `path`, with the owner and mode of what is there.
fn draft_for(path: &Path) -> io::Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    let draft =
        builder.permissions(PermissionsExt::from_mode(0o666)).tempfile_in(path.parent().unwrap_or(path));
    // tempfile's own error would name the draft.
    let draft = draft.map_err(|error| error.kind())?;
    if let Ok(existing) = path.metadata() {
        // Only root can give a file away.
        let _ = std::os::unix::fs::fchown(&draft, Some(existing.uid()), Some(existing.gid()));
        draft.as_file().set_permissions(existing.permissions())?;
    }
    Ok(draft)
}

impl Output {
    pub(crate) fn path(&self) -> Option<&Path> {
        self.options.output.as_deref()
    }

    pub(crate) fn write(self, profile: &Profile, default_view: FrameView) -> Result<()> {
        let profile = profile.view(match self.options.frames {
            None => default_view,
            Some(Frames::Mixed) => FrameView::Mixed,
            Some(Frames::All) => FrameView::All,
            Some(Frames::Managed) => FrameView::Managed,
        });
        let render = |out: &mut dyn Write| render(out, &profile, self.format, &self.options);
        let to_file = |file: &File| {
            let mut out = BufWriter::new(file);
            render(&mut out).and_then(|()| out.flush())
        };
        let written = match self.destination {
            Destination::Stdout => return crate::print(render),
            Destination::Stream(file) => to_file(&file),
            Destination::File(path) => draft_for(&path).and_then(|draft| {
                to_file(draft.as_file())?;
                Ok(draft.persist(path).map(drop)?)
            }),
        };
        written.with_context(|| {
            format!("cannot write {}", self.options.output.clone().unwrap_or_default().display())
        })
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
