//! The receiver, and how to reach it.

use std::path::PathBuf;

use crate::url::server_url;

#[derive(Clone, clap::Args)]
pub(crate) struct Receiver {
    /// Send history to this OTLP/gRPC receiver
    #[arg(long, env = "PROFILERD_OTLP_ENDPOINT", value_name = "URL", value_parser = server_url)]
    pub(crate) otlp_endpoint: Option<String>,
    /// Send what this file holds, such as `Bearer TOKEN`, as the authorization header
    #[arg(long, env = "PROFILERD_OTLP_AUTHORIZATION_FILE", value_name = "FILE")]
    pub(crate) otlp_authorization_file: Option<PathBuf>,
    /// Trust this authority, and not the system's
    #[arg(long, env = "PROFILERD_OTLP_CA", value_name = "FILE")]
    pub(crate) otlp_ca: Option<PathBuf>,
    /// Show this client certificate
    #[arg(long, env = "PROFILERD_OTLP_CERT", value_name = "FILE")]
    pub(crate) otlp_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, env = "PROFILERD_OTLP_KEY", value_name = "FILE")]
    pub(crate) otlp_key: Option<PathBuf>,
}
