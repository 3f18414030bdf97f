//! Dropping the days that nobody wants kept.

use anyhow::Result;

use super::client::{Client, Rejection};
use super::schema::{Meta, TABLES, day};

/// ClickHouse's guard against mistakes, 50 GB by default. From 23.12 a statement may lift it.
const SIZE_GUARD: &str = "max_partition_size_to_drop";
const TOO_LARGE_TO_DROP: &str = "Code: 359";

/// Drops the days before the first that some daemon still wants kept.
pub(crate) fn expire(client: &Client, meta: &Meta, kept_days: u16) -> Result<()> {
    let (database, today) = (&client.database, day(meta.now_s));
    let wanted: Vec<u16> = client
        .select(&format!("SELECT DISTINCT day FROM {database}.retention WHERE day + days >= {today}"))?;
    let first = wanted.into_iter().fold(today.saturating_sub(kept_days), u16::min);
    let can_lift_guard = client
        .select::<u64>(&format!("SELECT count() FROM system.settings WHERE name = '{SIZE_GUARD}'"))?
        != [0];
    for (table, days, ..) in TABLES {
        let end = (first + 1).saturating_sub(days);
        let of_table = format!("database = '{database}' AND table = '{table}'");
        let expired = if can_lift_guard {
            format!("SELECT DISTINCT day FROM {database}.{table} WHERE day < {end}")
        } else {
            // This lists the partitions that were emptied too.
            format!(
                "SELECT DISTINCT toUInt16OrZero(partition) AS day FROM system.parts WHERE {of_table} AND active AND day < {end}"
            )
        };
        for day in client.select::<u16>(&expired)? {
            let drop = format!("ALTER TABLE {database}.{table} DROP PARTITION {day}");
            match client.run(&drop) {
                Err(error) if is_too_large(&error) && can_lift_guard => {
                    client.with(SIZE_GUARD, "0").run(&drop)?
                }
                // It is emptied now, and dropped next time. Every daemon of the shard comes here, and one is enough.
                Err(error) if is_too_large(&error) => {
                    let delete = format!("DELETE WHERE day = {day}");
                    let under_way = format!(
                        "SELECT count() FROM system.mutations WHERE {of_table} AND command = '{delete}' AND NOT is_done"
                    );
                    if client.select::<u64>(&under_way)? == [0] {
                        client.run(&format!("ALTER TABLE {database}.{table} {delete}"))?;
                    }
                }
                result => result?,
            }
        }
    }
    Ok(())
}

fn is_too_large(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Rejection>().is_some_and(|rejection| rejection.message.contains(TOO_LARGE_TO_DROP))
}
