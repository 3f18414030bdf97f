//! Where history is to be sent.

use std::path::PathBuf;
use std::time::Duration;

use profiler_export::{Access, server_url};

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Exporting", mut_args = Access::with_variables("PROFILERD"))]
pub struct Destinations {
    /// How often to send what is new
    #[arg(long, env = "PROFILERD_EXPORT_INTERVAL", value_name = "DURATION", default_value = "30s", value_parser = length)]
    pub(super) export_interval: Duration,

    /// Write history to this ClickHouse server; given each shard of a cluster, it chooses one
    #[arg(long, env = "PROFILERD_CLICKHOUSE", value_name = "URL", value_delimiter = ',', value_parser = server_url, help_heading = "ClickHouse")]
    pub(super) clickhouse: Vec<String>,
    /// How long to keep it there, in whole days
    #[arg(long, value_name = "DURATION", default_value = "30d", value_parser = length)]
    pub(super) clickhouse_retention: Duration,
    #[command(flatten)]
    pub(super) access: Access,

    #[command(flatten)]
    pub(super) otlp: Receiver,
}

#[derive(Clone, clap::Args)]
pub(super) struct Receiver {
    /// Send history to this OTLP/gRPC receiver
    #[arg(long, env = "PROFILERD_OTLP_ENDPOINT", value_name = "URL", value_parser = server_url)]
    pub(super) otlp_endpoint: Option<String>,
    /// Send what this file holds, such as `Bearer TOKEN`, as the authorization header
    #[arg(long, env = "PROFILERD_OTLP_AUTHORIZATION_FILE", value_name = "FILE")]
    pub(super) otlp_authorization_file: Option<PathBuf>,
    /// Trust this authority, and not the system's
    #[arg(long, env = "PROFILERD_OTLP_CA", value_name = "FILE")]
    pub(super) otlp_ca: Option<PathBuf>,
    /// Show this client certificate
    #[arg(long, env = "PROFILERD_OTLP_CERT", value_name = "FILE")]
    pub(super) otlp_cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, env = "PROFILERD_OTLP_KEY", value_name = "FILE")]
    pub(super) otlp_key: Option<PathBuf>,
}

fn length(text: &str) -> Result<Duration, &'static str> {
    let length = humantime::parse_duration(text).ok();
    length
        .filter(|length| (1..1 << 32).contains(&length.as_secs()))
        .ok_or("it is not a length of time such as 30s or 7d")
}

impl Destinations {
    pub fn turn_off(&mut self) {
        self.clickhouse.clear();
        self.otlp.otlp_endpoint = None;
    }
}
