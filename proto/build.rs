use std::path::PathBuf;

use prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    const API: &str = "profiler/v1/profiler.proto";
    const PPROF: &str = "pprof.proto";
    println!("cargo:rerun-if-changed={API}");
    println!("cargo:rerun-if-changed={PPROF}");
    let out = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("descriptor.bin"), protox::compile([API], ["."])?.encode_to_vec())?;
    tonic_prost_build::configure()
        .btree_map(".")
        .boxed(".profiler.v1.RecordEvent.event.chunk")
        .extern_path(".profiler.v1.Function", "::profiler_model::Function")
        .extern_path(".profiler.v1.Kind", "::profiler_model::Kind")
        .type_attribute(".profiler.v1.Thread", "#[derive(Eq, Hash)]")
        .type_attribute(".profiler.v1.Row", "#[derive(Eq, Hash)]")
        .type_attribute(".profiler.v1.IncompleteProcess", "#[derive(serde::Serialize)]")
        .type_attribute(".profiler.v1.ExporterStatus", "#[derive(serde::Serialize)]")
        .type_attribute(".profiler.v1.SessionStatus", "#[derive(serde::Serialize)]")
        .type_attribute(".profiler.v1.Status", "#[derive(serde::Serialize)]")
        .compile_fds(protox::compile([API, PPROF], ["."])?)?;
    Ok(())
}
