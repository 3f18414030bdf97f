//! The generated types of the `profiler.v1` API and of pprof files.

#![allow(clippy::allow_attributes_without_reason, reason = "generated code")]

pub use profiler::v1;

/// Where the daemon listens unless it is told otherwise.
pub const DEFAULT_SOCKET: &str = "/run/profilerd/profilerd.sock";
/// The highest sampling frequency that the daemon accepts.
pub const MAX_FREQUENCY_HZ: u32 = 20_000;
/// Why the daemon ends an answer that its client has stopped reading.
pub const TOO_SLOW: &str = "the client was too slow to take the answer";
/// How far back a question about history goes unless it says.
pub const DEFAULT_SPAN_NS: i64 = 300_000_000_000;
/// The API's description, for gRPC reflection.
pub const DESCRIPTOR: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptor.bin"));

/// Call it before any use of TLS.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds with only a C compiler")]
pub fn choose_tls_provider() {
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// The token or PEM in a file, as any editor may have saved it. An error never says what it holds.
pub fn read_secret(path: &std::path::Path) -> std::io::Result<String> {
    let text = std::fs::read_to_string(path)
        .map_err(|error| std::io::Error::other(format!("cannot read {}: {error}", path.display())))?;
    Ok(text.trim_start_matches('\u{feff}').trim().into())
}

pub mod profiler {
    pub mod v1 {
        pub use profiler_model::{Function, Kind};

        tonic::include_proto!("profiler.v1");
    }
}

pub mod pprof {
    tonic::include_proto!("pprof");
}
