//! `profctl`: asks `profilerd` where the time goes.

mod calls;
mod client;
mod command;
mod destination;
mod doctor;
mod hold;
mod output;
mod private;
mod probing;
mod query;
mod record;
mod signals;
mod status;
mod time;
mod trace;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use self::client::Server;

/// Asks profilerd where the time goes.
#[derive(Parser)]
#[command(name = "profctl", version)]
struct Arguments {
    /// The daemon, as unix:PATH [default: unix:/run/profilerd/profilerd.sock]
    #[arg(long, env = "PROFCTL_SERVER", global = true, value_name = "ADDRESS")]
    server: Option<Server>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Profile a command or running processes, now
    Record(record::Arguments),
    /// Show where the time went, from the daemon's history or from files
    Query(query::Arguments),
    /// Count calls exactly, in a command or a running process
    Calls(calls::Arguments),
    /// Show each call and operation as it happens
    Trace(trace::Arguments),
    #[command(name = hold::GATE, hide = true)]
    Gate { command: Vec<std::ffi::OsString> },
    /// Show what the daemon has sampled, stored and lost
    Status(status::Arguments),
    /// Check that this machine and user can profile, and say how to fix what is missing
    Doctor,
}

/// A mistake in the command line that shows only later.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(String);

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Arguments { server, command } = Arguments::parse();
    let result = match command {
        Command::Record(arguments) => record::run(server, arguments).await,
        Command::Query(arguments) => query::run(server.unwrap_or_default(), arguments).await,
        Command::Calls(arguments) => calls::run(server, arguments).await,
        Command::Trace(arguments) => trace::run(server, arguments).await,
        Command::Gate { command } => hold::gate(&command),
        Command::Status(arguments) => status::run(server.unwrap_or_default(), arguments).await,
        Command::Doctor => doctor::run(server.unwrap_or_default()).await,
    };
    result.unwrap_or_else(|error| {
        eprintln!("profctl: {}", profiler_report::text::printable(&format!("{error:#}")));
        if error.is::<Usage>() { ExitCode::from(2) } else { ExitCode::FAILURE }
    })
}

/// Writes to standard output. A reader that stops early, such as `head`, is not an error.
fn print(write: impl FnOnce(&mut dyn std::io::Write) -> std::io::Result<()>) -> anyhow::Result<()> {
    let mut out = std::io::BufWriter::new(std::io::stdout().lock());
    match write(&mut out).and_then(|()| std::io::Write::flush(&mut out)) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            anyhow::bail!("cannot write the output: {error}")
        }
        _ => Ok(()),
    }
}
