//! `profctl doctor`

use std::process::ExitCode;

use anyhow::{Context, Result};
use profiler_kernel::host::{ALLOW_UNSAFE_KERNEL, Check, Kernel, Problem};
use profiler_proto::v1::GetStatusRequest;

use crate::client::{Server, explain};
use crate::private::{NO_PROGRAM, PrivateDaemon, program};

const MAY_LOCK_UP: &str = "sampling can lock up a kernel of this version, unless it has been patched";

pub(crate) async fn run(server: Server) -> Result<ExitCode> {
    let mut checks = profiler_kernel::host::checks();
    let is_fatal = |check: &Check| check.outcome.as_ref().is_err_and(|problem| problem.fatal);
    let program = program().map(|path| path.display().to_string()).ok_or_else(|| anyhow::anyhow!(NO_PROGRAM));
    checks.push(from_result("profilerd", program, true));
    // Seccomp filters, security modules and the verifier show themselves only to a real attempt.
    if !checks.iter().any(is_fatal) {
        checks.push(from_result(
            "BPF programs",
            PrivateDaemon::start(&[]).await.map(|_| "load".into()),
            true,
        ));
    }
    if Kernel::running().version.may_lock_up() {
        let is_allowed = std::env::var_os(ALLOW_UNSAFE_KERNEL).is_some_and(|value| value == "true");
        let has_patch = !is_allowed && !checks.iter().any(is_fatal);
        let patch = has_patch.then(|| "this kernel has the patch against it".into());
        checks.push(from_result("lock-up", patch.context(MAY_LOCK_UP), false));
    }
    checks.push(from_result("daemon", describe_daemon(&server).await, false));

    let can_record = !checks.iter().any(is_fatal);
    crate::stdout::print(|out| {
        for Check { name, outcome } in &checks {
            match outcome {
                Ok(found) => writeln!(out, "ok    {name:<15} {found}"),
                Err(problem) => {
                    writeln!(out, "{:<5} {name:<15} {problem}", if problem.fatal { "FAIL" } else { "note" })
                }
            }?;
        }
        writeln!(out, "\nThis user {} start a profiler here.", if can_record { "can" } else { "cannot" })
    })?;
    Ok(if can_record { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn from_result(name: &'static str, result: Result<String>, fatal: bool) -> Check {
    Check { name, outcome: result.map_err(|error| Problem { advice: format!("{error:#}"), fatal }) }
}

async fn describe_daemon(server: &Server) -> Result<String> {
    let status = server.connect().await?.get_status(GetStatusRequest {}).await.map_err(explain)?.into_inner();
    Ok(format!("answers on {server}, sampling at {} Hz", status.frequency_hz))
}
