//! The tables, their version and their expiry. This is a stored format.

use anyhow::{Context, Result, anyhow, ensure};

use super::client::{Client, cluster_name};

pub(crate) const VERSION: u32 = 1;
pub(crate) const SECOND: i64 = 1_000_000_000;
pub(crate) const HOUR_S: u32 = 3600;
pub(crate) const DAY_S: u32 = 24 * HOUR_S;
/// Frames, stacks and threads are kept by the week, under its first day, so that they expire too.
pub(crate) const WEEK_DAYS: u16 = 7;
/// Samples are sorted by slot: a window's is its five minutes, and a sum's its hour, after all of those.
pub(crate) const SLOT_S: u32 = 300;
pub(crate) const FIRST_SUM_SLOT: u32 = 1 << 31;
/// Added to the slot of suspended tasks' samples. No reader that is unaware of them then takes them for threads'.
pub(crate) const AWAITING_SLOT: u32 = 1 << 30;

/// In the order in which a day is dropped. Each has the days that a partition holds, its columns and its engine.
pub(crate) const TABLES: [(&str, u16, &str, &str); 6] = [
    (
        "windows",
        1,
        "host UInt64, hour UInt32, run UInt64, id UInt32, attempt UInt64, start_s UInt32, end_s UInt32, period_ns UInt64, \
         first_summed UInt32, last_summed UInt32, stands_alone UInt8, has_waits UInt8, throttled UInt64, \
         lost_reasons Array(String), lost_counts Array(UInt64), written_s UInt32 MATERIALIZED toUInt32(now())",
        "MergeTree() PARTITION BY day ORDER BY (hour, run, id)",
    ),
    (
        "samples",
        1,
        "slot UInt32, start_s UInt32, end_s UInt32, attempt UInt64, period_ns UInt64, thread UInt64, \
         samples UInt64, incomplete UInt64, stacks Array(UInt64), counts Array(UInt32)",
        "MergeTree() PARTITION BY day ORDER BY (slot, thread, start_s) SETTINGS index_granularity = 1024",
    ),
    (
        "threads",
        WEEK_DAYS,
        "id UInt64, pid UInt32, tid UInt32, process_name String, comm String, name String, \
         label_keys Array(String), label_values Array(String)",
        "ReplacingMergeTree() PARTITION BY day ORDER BY id",
    ),
    (
        "stacks",
        WEEK_DAYS,
        "id UInt64, frames Array(UInt64)",
        "ReplacingMergeTree() PARTITION BY day ORDER BY id SETTINGS index_granularity = 1024",
    ),
    (
        "frames",
        WEEK_DAYS,
        "id UInt64, name String, module String, file String, first_line UInt32, kind UInt8, plumbing UInt8, \
         line_file String, line UInt32",
        "ReplacingMergeTree() PARTITION BY day ORDER BY id",
    ),
    (
        "retention",
        1,
        "host UInt64, days UInt16",
        "ReplacingMergeTree() PARTITION BY day ORDER BY (host, days)",
    ),
];

pub(crate) fn day(unix_s: u32) -> u16 {
    (unix_s / DAY_S) as u16
}

pub(crate) fn week(day: u16) -> u16 {
    day - day % WEEK_DAYS
}

pub(crate) fn seconds(unix_ns: i64) -> u32 {
    (unix_ns / SECOND).clamp(0, i64::from(u32::MAX - DAY_S)) as u32
}

/// What one server says of its tables.
pub(crate) struct Meta {
    /// It changes if they are dropped and made anew.
    pub(crate) identity: u64,
    /// The one that a daemon named last.
    pub(crate) cluster: Option<String>,
    /// By the server's clock, so that a host whose clock is wrong drops nothing.
    pub(crate) made_s: u32,
    pub(crate) now_s: u32,
}

impl Meta {
    /// `None` if there are no tables.
    pub(crate) fn read(client: &Client) -> Result<Option<Self>> {
        let Client { database, url, .. } = client;
        let exists =
            format!("SELECT count() FROM system.tables WHERE database = '{database}' AND name = 'meta'");
        if client.select::<u64>(&exists)? == [0] {
            return Ok(None);
        }
        let rows: Vec<(u32, u64, String, u32, u32)> = client.select(&format!(
            "SELECT version, identity, cluster, written_s, toUInt32(now()) FROM {database}.meta ORDER BY written_s, identity"
        ))?;
        let newest = rows.iter().map(|row| row.0).max().unwrap_or(0);
        ensure!(newest <= VERSION, "the tables at {url} have version {newest}, which needs a newer release");
        let cluster = rows.iter().rfind(|row| !row.2.is_empty()).map(|row| cluster_name(&row.2));
        let cluster =
            cluster.transpose().map_err(|_| anyhow!("the tables at {url} name a malformed cluster"))?;
        Ok(rows.first().map(|&(_, identity, _, made_s, now_s)| Self { identity, cluster, made_s, now_s }))
    }

    /// Makes what is missing.
    pub(crate) fn prepare(client: &Client, cluster: Option<&str>) -> Result<Self> {
        let database = &client.database;
        let meta = match Self::read(client)? {
            Some(meta) if cluster.is_none() || meta.cluster.as_deref() == cluster => return Ok(meta),
            meta => meta,
        };
        if let Some(cluster) = cluster {
            check_cluster(client, cluster)?;
            check_member(client, cluster)?;
        }
        // A user may have the right to make tables, and not databases.
        if client.select::<u64>(&format!("SELECT count() FROM system.databases WHERE name = '{database}'"))?
            == [0]
        {
            client.run(&format!("CREATE DATABASE IF NOT EXISTS {database}"))?;
        }
        for (table, _, columns, engine) in TABLES {
            client.run(&format!(
                "CREATE TABLE IF NOT EXISTS {database}.{table} (day UInt16, {columns}) ENGINE = {engine}"
            ))?;
        }
        client.run(&format!(
            "CREATE TABLE IF NOT EXISTS {database}.meta (version UInt32, identity UInt64, cluster String, \
             written_s UInt32) ENGINE = MergeTree() ORDER BY written_s"
        ))?;
        let identity = meta.map_or_else(getrandom::u64, |meta| Ok(meta.identity))?;
        client.run(&format!(
            "INSERT INTO {database}.meta SELECT toUInt32({VERSION}), toUInt64({identity}), '{}', toUInt32(now())",
            cluster.unwrap_or_default()
        ))?;
        Self::read(client)?
            .with_context(|| format!("the tables at {} vanished as they were made", client.url))
    }
}

pub(crate) fn check_cluster(client: &Client, cluster: &str) -> Result<()> {
    let replicas: Vec<u32> =
        client.select(&format!("SELECT replica_num FROM system.clusters WHERE cluster = '{cluster}'"))?;
    ensure!(!replicas.is_empty(), "ClickHouse at {} knows no cluster {cluster}", client.url);
    ensure!(
        replicas.iter().all(|replica| *replica == 1),
        "the cluster {cluster} has replicas, but the tables are not replicated: name one in which each server is a shard"
    );
    Ok(())
}

fn check_member(client: &Client, cluster: &str) -> Result<()> {
    let own = format!("SELECT count() FROM system.clusters WHERE cluster = '{cluster}' AND is_local");
    ensure!(
        client.select::<u64>(&own)? != [0],
        "ClickHouse at {} does not find itself among the shards of {cluster}, so no query would see what it is sent",
        client.url
    );
    Ok(())
}
