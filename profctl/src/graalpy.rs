//! Recording with GraalPy's own sampler, which can name the functions that it interprets.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use profiler_report::Profile;

use crate::command::{Caller, exit_code};
use crate::signals::Signals;

const OPTIONS: &str = "GRAAL_PYTHON_ARGS";

pub(crate) async fn record(
    caller: &Caller,
    command: &[OsString],
    frequency_hz: u32,
) -> Result<(Profile, ExitCode)> {
    let (program, arguments) = command.split_first().context("there is no command")?;
    // Its options are split at spaces, which the user's own temporary folder may have.
    let folder = tempfile::Builder::new()
        .prefix("profctl-")
        .tempdir_in("/tmp")
        .context("cannot create a temporary folder")?;
    // GraalPy fills that in, so each process of the command has a file.
    let (file, period_ms) = (folder.path().join("$UUID$.json"), (1000 / frequency_hz).max(1));
    let mut options = std::env::var_os(OPTIONS).unwrap_or_default();
    options.push(format!(
        " --cpusampler --cpusampler.Output=json --cpusampler.Period={period_ms} --cpusampler.OutputFile={}",
        file.display()
    ));
    let mut signals = Signals::new()?;
    let mut command = tokio::process::Command::from(caller.command(program));
    let child = command.args(arguments).env(OPTIONS, options).spawn();
    let mut child = child.with_context(|| format!("cannot run {}", program.display()))?;
    signals.until_exit(Some(&mut child)).await;
    let status = child.wait().await?;
    let mut files: Vec<PathBuf> =
        folder.path().read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
    let processes = files.len();
    files.retain(|file| file.metadata().is_ok_and(|file| file.len() > 0));
    ensure!(
        !files.is_empty(),
        "GraalPy's sampler wrote nothing ({status}): the command must run GraalPy, and that must exit in good order"
    );
    let mut profile = Profile::default();
    for file in &files {
        let written =
            std::fs::File::open(file).map_err(Into::into).and_then(|file| crate::files::read(file, None));
        profile.merge(&written.context("cannot read what GraalPy's sampler wrote")?);
    }
    profile.coverage.missing.dedup();
    profile
        .coverage
        .missing
        .extend((files.len() < processes).then(|| "a process that did not exit in good order".into()));
    Ok((profile, exit_code(status)))
}
