//! `cargo xtask`: set-up, build, test and demo.

mod demo;
mod lint;

use std::process::ExitCode;

use anyhow::Result;
use xtask::shell::{as_root, cargo, is_root, run};
use xtask::{dist, ebpf, target_dir, tools, workspace};

const USAGE: &str = "\
usage: cargo xtask TASK

  setup          install the eBPF toolchain
  build          build profilerd and profctl in target/release
  demo           build, start the daemon, and profile a recursive Python program
  dist           build a Debian package, a tarball and an OCI image in target/dist
  manifests      render deploy/kubernetes.yaml from the Helm chart
  bench [PART]   measure what profiling costs, beside other profilers
  bench history  measure the store on a simulated busy host
  bench fleet    measure ClickHouse with an hour of 1,000 simulated hosts
  lint           check the format of all code, and lint it
  test [FILTER]  lint and run every test, or only run those whose names contain FILTER
  test --slow    run the tests that take minutes each";

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let result = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["setup"] => ebpf::install(),
        ["build"] => build(),
        ["demo"] => build().and_then(|()| demo::run()),
        ["dist"] => build().and_then(|()| dist::build(&target_dir().join("dist"))).map(|dist| {
            [dist.deb, dist.tarball, dist.image].iter().for_each(|path| println!("{}", path.display()));
        }),
        ["manifests"] => tools::install().and_then(|()| {
            Ok(std::fs::write(workspace().join("deploy/kubernetes.yaml"), dist::manifests()?)?)
        }),
        ["bench", store @ ("history" | "fleet"), ref options @ ..] => {
            install_all().and_then(|()| build()).and_then(|()| {
                run(as_root(target_dir().join(format!("release/bench-{store}")), "record programs")
                    .args(options))
            })
        }
        ["bench", ref parts @ ..] => install_all().and_then(|()| build()).and_then(|()| {
            // sudo would reset both.
            let kept =
                [("PATH", std::env::var("PATH")?), ("PROFILERD_TOOLS", xtask::cache().display().to_string())];
            let mut bench = as_root("env", "load BPF programs");
            run(bench
                .args(kept.map(|(name, value)| format!("{name}={value}")))
                .arg(target_dir().join("release/bench"))
                .args(parts))
        }),
        ["lint"] => install_all().and_then(|()| lint::all()),
        ["test"] => install_all().and_then(|()| lint::all()).and_then(|()| test(&[])),
        ["test", "--slow", ref filters @ ..] => {
            install_all().and_then(|()| test(&[&["--ignored", "--nocapture"], filters].concat()))
        }
        ["test", ref filters @ ..] => install_all().and_then(|()| test(filters)),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    result.map_or_else(
        |error| {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn install_all() -> Result<()> {
    ebpf::install()?;
    tools::install()
}

fn build() -> Result<()> {
    ebpf::install()?;
    run(cargo().args(["build", "--release", "--locked", "--bins"]))
}

/// For our own crates alone, so that dependencies and build scripts are not built again.
const OVERFLOW_CHECKS: [&str; 3] =
    ["overflow-checks=true", r#"package."*".overflow-checks=false"#, "build-override.overflow-checks=false"];

/// The live tests try what users run. The others have a build of their own, which panics at an overflow.
fn test(filters: &[&str]) -> Result<()> {
    let test = |targets: &[&str]| {
        let mut test = cargo();
        test.args(["test", "--release", "--locked"]).args(targets).arg("--").args(filters);
        test
    };
    let checked = OVERFLOW_CHECKS.map(|setting| format!("--config=profile.release.{setting}"));
    run(&mut test(&[&checked.each_ref().map(String::as_str)[..], &["--lib", "--bins"]].concat()))?;
    build()?;

    // One at a time: they measure CPU time, and the guest needs both of two cores.
    let mut live = test(&["--test", "live"]);
    live.arg("--test-threads=1").env("PROFILERD_TOOLS", xtask::cache());
    if !is_root() {
        eprintln!("Using sudo to run the live tests, which load BPF programs.");
        let keep = "PROFILERD_TOOLS,CARGO,CARGO_HOME,CARGO_TARGET_DIR,RUSTUP_HOME,RUSTUP_TOOLCHAIN";
        live.env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER", format!("sudo --preserve-env={keep}"));
    }
    run(&mut live)
}
