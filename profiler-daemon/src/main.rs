//! `profilerd`'s command line.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;

use bytesize::ByteSize;
use clap::Parser;
use profiler_daemon::{Config, Targets, worker};
use profiler_proto::{DEFAULT_SOCKET, MAX_FREQUENCY_HZ};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

/// An always-on profiler for every process in its PID namespace. Ask it with `profctl query`.
#[derive(Parser)]
#[command(name = "profilerd", version)]
struct Arguments {
    /// Where to listen
    #[arg(long, env = "PROFILERD_SOCKET", value_name = "PATH", default_value = DEFAULT_SOCKET)]
    socket: PathBuf,
    /// The group that may open the socket [default: profilerd, if it exists]
    #[arg(long, env = "PROFILERD_SOCKET_GROUP", value_name = "GROUP")]
    socket_group: Option<String>,
    /// Samples a second on each CPU
    #[arg(long, env = "PROFILERD_FREQUENCY", value_name = "HZ", default_value_t = 97,
          value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_FREQUENCY_HZ)))]
    frequency: u32,
    /// Sample only this process and its descendants; may be repeated
    #[arg(long = "pid", env = "PROFILERD_PID", value_name = "PID", value_delimiter = ',')]
    pids: Vec<u32>,
    /// Keep history only of this cgroup and those below it; may be repeated
    #[arg(long = "cgroup", env = "PROFILERD_CGROUP", value_name = "PATH", value_delimiter = ',')]
    cgroups: Vec<PathBuf>,

    /// Fetch missing debug files from this server; may be repeated
    #[arg(long, env = "PROFILERD_DEBUGINFOD", value_name = "URL", value_delimiter = ',')]
    debuginfod: Vec<String>,

    /// Memory for history; past it the oldest samples go
    #[arg(long, env = "PROFILERD_HISTORY_MEMORY", value_name = "SIZE", default_value = "128MiB", value_parser = memory_size)]
    history_memory: u64,
    /// Kernel memory for unwind tables; past it the least used go
    #[arg(long, env = "PROFILERD_UNWIND_MEMORY", value_name = "SIZE", default_value = "48MiB", value_parser = memory_size)]
    unwind_memory: u64,
    /// What to log: error, warn, info, debug, or a tracing filter
    #[arg(long, env = "PROFILERD_LOG", value_name = "FILTER", default_value = "info", value_parser = log_filter)]
    log: String,
    /// Serve one profctl: sample only for its recordings, and exit when standard input closes
    #[arg(long, hide = true)]
    private: bool,
}

fn memory_size(text: &str) -> Result<u64, String> {
    let bytes = text.parse::<ByteSize>().map_err(|_| "it is not a size such as 64MiB")?.as_u64();
    (1 << 20..=2 << 30)
        .contains(&bytes)
        .then_some(bytes)
        .ok_or_else(|| "it is not between 1MiB and 2GiB".into())
}

fn log_filter(text: &str) -> Result<String, String> {
    EnvFilter::try_new(text).map(|_| text.into()).map_err(|error| error.to_string())
}

fn main() -> ExitCode {
    let result = if std::env::args_os().nth(1).is_some_and(|argument| argument == worker::ARGUMENT) {
        worker::serve().map_err(Into::into)
    } else {
        serve(Arguments::parse())
    };
    result.map_or_else(
        |error| {
            eprintln!("profilerd: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

#[tokio::main(flavor = "current_thread")]
async fn serve(arguments: Arguments) -> anyhow::Result<()> {
    let filter = EnvFilter::new(format!("h2=info,tonic=info,{}", arguments.log));
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    log.with_ansi(std::io::stderr().is_terminal()).init();
    // A daemon without one of its threads would go on answering with stale numbers.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::exit(70);
    }));

    let (input_open, input_closed) = tokio::sync::oneshot::channel::<()>();
    if arguments.private {
        std::thread::spawn(move || {
            let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
            drop(input_open);
        });
    }
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let shutdown = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            _ = input_closed, if arguments.private => {}
        }
    };

    let targets =
        if arguments.pids.is_empty() { Targets::Everything } else { Targets::Trees(arguments.pids) };
    let config = Config {
        socket: arguments.socket,
        socket_group: arguments.socket_group,
        always_on: (!arguments.private).then_some(targets),
        cgroups: arguments.cgroups,
        debuginfod: arguments.debuginfod,
        frequency_hz: arguments.frequency,
        history_bytes: arguments.history_memory,
        unwind_bytes: arguments.unwind_memory,
    };
    profiler_daemon::run(config, shutdown).await
}
