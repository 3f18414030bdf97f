//! Where history is to be sent.

use std::time::Duration;

use crate::clickhouse::Access;
use crate::otlp::Receiver;
use crate::url::server_url;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Exporting", mut_args = Access::with_variables("PROFILERD"))]
pub struct Destinations {
    /// How often to send what is new
    #[arg(long, env = "PROFILERD_EXPORT_INTERVAL", value_name = "DURATION", default_value = "30s", value_parser = length)]
    pub(crate) export_interval: Duration,

    /// Write history to this ClickHouse server; given each shard of a cluster, it chooses one
    #[arg(long, env = "PROFILERD_CLICKHOUSE", value_name = "URL", value_delimiter = ',', value_parser = server_url, help_heading = "ClickHouse")]
    pub(crate) clickhouse: Vec<String>,
    /// How long to keep it there, in whole days
    #[arg(long, value_name = "DURATION", default_value = "30d", value_parser = length)]
    pub(crate) clickhouse_retention: Duration,
    #[command(flatten)]
    pub(crate) access: Access,

    #[command(flatten)]
    pub(crate) otlp: Receiver,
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
