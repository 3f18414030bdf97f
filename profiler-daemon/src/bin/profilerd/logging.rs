//! Where the log goes.

use std::io::{IsTerminal, stderr};

use anyhow::{Context, Result};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer, fmt};

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub(crate) enum Format {
    /// Lines, to stderr
    #[default]
    Text,
    /// An object a line, to stderr
    Json,
    /// To systemd's journal, with priorities and fields
    Journal,
}

pub(crate) fn filter(text: &str) -> Result<String, String> {
    EnvFilter::try_new(text).map(|_| text.into()).map_err(|error| error.to_string())
}

pub(crate) fn start(filter: &str, format: Format) -> Result<()> {
    let output = match format {
        Format::Text => fmt::layer().with_writer(stderr).with_ansi(stderr().is_terminal()).boxed(),
        Format::Json => fmt::layer().json().with_writer(stderr).boxed(),
        Format::Journal => tracing_journald::layer().context("cannot reach the journal")?.boxed(),
    };
    // Below `info` the libraries log requests, with their credentials.
    let is_safe = tracing_subscriber::filter::filter_fn(|event| {
        event.target().starts_with("profiler") || *event.level() <= tracing::Level::INFO
    });
    let output = output.with_filter(is_safe).with_filter(EnvFilter::new(filter));
    Ok(tracing_subscriber::registry().with(output).try_init()?)
}
