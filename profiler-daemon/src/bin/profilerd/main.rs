//! `profilerd`

mod arguments;
mod config_file;
mod logging;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches};
use profiler_daemon::keepers;
use profiler_inspect::worker;
use tokio::signal::unix::{SignalKind, signal};

use self::arguments::Arguments;

fn main() -> ExitCode {
    let result = match std::env::args_os().nth(1).as_ref().and_then(|argument| argument.to_str()) {
        Some(worker::ARGUMENT) => worker::serve().map_err(Into::into),
        Some(keepers::ARGUMENT) => keepers::serve(),
        _ => run(),
    };
    result.map_or_else(
        |error| {
            eprintln!("profilerd: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run() -> Result<()> {
    let arguments = Arguments::from_arg_matches(&config_file::apply(Arguments::command())?.get_matches())?;
    if arguments.manual {
        return Ok(clap_mangen::Man::new(Arguments::command()).section("8").render(&mut std::io::stdout())?);
    }
    if let Some(shell) = arguments.completions {
        clap_complete::generate(shell, &mut Arguments::command(), "profilerd", &mut std::io::stdout());
        return Ok(());
    }
    logging::start(&arguments.log, arguments.log_format)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(serve(arguments));
    // A query that is still being built must not keep us past the time that a stop may take.
    runtime.shutdown_background();
    served
}

async fn serve(arguments: Arguments) -> Result<()> {
    // A daemon without one of its threads would go on answering with stale numbers.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::exit(70);
    }));

    let (input_open, input_closed) = tokio::sync::oneshot::channel::<()>();
    let is_private = arguments.private;
    if is_private {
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
            _ = input_closed, if is_private => {}
        }
    };

    profiler_daemon::run(arguments.into(), shutdown).await
}
