//! The settings with which a user's profile could silently change an answer or lose an insert.

use anyhow::{Result, bail};

use super::client::Client;
use super::sql::list;

/// Each with the value that we need. An administrator's limits stay, but fail a query rather than cut it short.
const NEEDED: [(&str, &str); 25] = [
    // Every shard must answer, from its own tables, and the answers must be added up.
    ("skip_unavailable_shards", "0"),
    ("prefer_global_in_and_join", "0"),
    ("distributed_group_by_no_merge", "0"),
    ("parallel_replicas_count", "0"),
    ("allow_experimental_parallel_reading_from_replicas", "0"),
    // No row may be left out, or be stale.
    ("limit", "0"),
    ("offset", "0"),
    (QUERY_CACHE, "0"),
    ("distinct_overflow_mode", "throw"),
    ("group_by_overflow_mode", "throw"),
    ("join_overflow_mode", "throw"),
    ("read_overflow_mode", "throw"),
    ("read_overflow_mode_leaf", "throw"),
    ("result_overflow_mode", "throw"),
    ("set_overflow_mode", "throw"),
    ("sort_overflow_mode", "throw"),
    ("timeout_overflow_mode", "throw"),
    ("timeout_overflow_mode_leaf", "throw"),
    ("transfer_overflow_mode", "throw"),
    // RowBinary does not say its types, so rows must have the shape that we expect.
    ("aggregate_functions_null_for_empty", "0"),
    ("data_type_default_nullable", "0"),
    ("empty_result_for_aggregation_by_empty_set", "0"),
    ("join_use_nulls", "0"),
    ("prefer_column_name_to_alias", "0"),
    // A window's samples must be stored before it is.
    ("wait_for_async_insert", "1"),
];
const QUERY_CACHE: &str = "use_query_cache";

/// As an array of SQL.
fn names() -> String {
    format!("[{}]", list(NEEDED.map(|(name, _)| format!("'{name}'"))))
}

/// Sets those that the server has, since it refuses any other.
pub(crate) fn pin(client: Client) -> Result<Client> {
    // In one row, which no limit cuts short.
    let question = format!("SELECT groupArray(name) FROM system.settings WHERE has({}, name)", names());
    let known = match client.select::<Vec<String>>(&question) {
        // With that cache on, a query of a system table fails.
        Err(error) if error.to_string().contains("QUERY_CACHE") => {
            client.with(QUERY_CACHE, "0").select(&question)
        }
        known => known,
    };
    let Some(known) = known?.pop().filter(|known| !known.is_empty()) else {
        bail!(
            "ClickHouse at {} leaves rows out of its answers: check the user's settings profile",
            client.url
        )
    };
    let needed = NEEDED.iter().filter(|(name, _)| known.iter().any(|each| each == name));
    Ok(needed.fold(client, |client, (name, value)| client.with(name, value)))
}

/// A server passes on only the settings that it sees as changed, and a shard's own profile gives the rest.
pub(crate) fn check_shards(client: &Client, cluster: &str) -> Result<()> {
    let is_wrong = NEEDED.map(|(name, value)| format!("(name = '{name}' AND value != '{value}')"));
    // By way of a table of ours, since `cluster` would need a grant on the system's.
    let wrong: Vec<(String, String)> = client.select(&format!(
        "SELECT materialize(hostName()), setting FROM cluster('{cluster}', '{}', 'meta') AS m ARRAY JOIN {} AS setting \
         WHERE setting IN (SELECT name FROM system.settings WHERE {})",
        client.database,
        names(),
        is_wrong.join(" OR ")
    ))?;
    match wrong.first() {
        Some((host, name)) => bail!(
            "the shard on {host} has the setting {name}, which could give wrong numbers: \
             remove it from the profile of the user with which {cluster} connects"
        ),
        None => Ok(()),
    }
}
