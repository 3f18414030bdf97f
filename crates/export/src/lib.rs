//! Sending history to ClickHouse and to OTLP receivers, and asking ClickHouse about a fleet.

mod clickhouse;
mod digest;
mod exporter;
mod options;
mod otlp;
mod sink;
mod sinks;
mod url;

pub use self::clickhouse::{Access, Detail, Encoded, Fleet, Writer};
pub use self::exporter::Source;
pub use self::options::Destinations;
pub use self::sinks::{Reports, Running, Sinks};
pub use self::url::server_url;
