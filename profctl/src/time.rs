//! Times and durations on the command line.

use std::time::Duration;

use jiff::{Timestamp, ZonedDateTime, civil};
use profiler_report::text::local_time;

use crate::Usage;

/// Unix times. A daemon's default is the 5 minutes up to now, and a file's is all of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::Args)]
pub(crate) struct Span {
    /// From this long ago (90s, 2h) or this date and time [default: 5 minutes before the end; all of a file]
    #[arg(long, value_name = "T", value_parser = unix_ns)]
    pub(crate) since: Option<i64>,
    /// Up to this long ago or this date and time [default: now]
    #[arg(long, value_name = "T", value_parser = unix_ns)]
    pub(crate) until: Option<i64>,
}

impl Span {
    /// With a daemon's defaults.
    pub(crate) fn or_lately(self) -> std::ops::Range<i64> {
        let until = self.until.unwrap_or_else(now_unix_ns);
        self.since.unwrap_or(until.saturating_sub(profiler_proto::DEFAULT_SPAN_NS))..until
    }

    pub(crate) fn check(self) -> Result<(), Usage> {
        match (self.since, self.until.unwrap_or_else(now_unix_ns)) {
            (Some(since), until) if since >= until => Err(Usage(format!(
                "the span of time ends before it begins: it runs from {} to {}",
                local_time(since),
                local_time(until)
            ))),
            _ => Ok(()),
        }
    }
}

pub(crate) fn now_unix_ns() -> i64 {
    Timestamp::now().as_nanosecond() as i64
}

pub(crate) fn duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = || Duration::try_from_secs_f64(text.parse().ok()?).ok();
    let duration = humantime::parse_duration(text).ok().or_else(seconds);
    duration.filter(|duration| !duration.is_zero()).ok_or("it is not a length of time such as 30s or 2m")
}

pub(crate) fn unix_ns(text: &str) -> Result<i64, &'static str> {
    let time = moment(text, &ZonedDateTime::now())
        .ok_or("it is neither a time ago (90s, 2h) nor a date and time (2026-03-01 14:30)")?;
    i64::try_from(time.as_nanosecond()).ok().filter(|ns| *ns > 0).ok_or("it is not between 1970 and 2262")
}

/// A time without a zone is local, and a time of day alone is the last one that has passed.
fn moment(text: &str, now: &ZonedDateTime) -> Option<Timestamp> {
    let local = |time: civil::DateTime| now.time_zone().to_timestamp(time).ok();
    let time_of_day = || {
        let time: civil::Time = text.parse().ok().filter(|_| text.contains(':'))?;
        let date = if time <= now.time() { now.date() } else { now.date().yesterday().ok()? };
        local(date.to_datetime(time))
    };
    match humantime::parse_duration(text) {
        Ok(ago) => now.timestamp().checked_sub(ago).ok(),
        Err(_) => text.parse().ok().or_else(|| local(text.parse().ok()?)).or_else(time_of_day),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn at(text: &str) -> Option<String> {
        moment(text, &"2026-03-01T12:00+02:00[+02:00]".parse().unwrap()).map(|time| time.to_string())
    }

    #[test]
    fn reads_what_people_type() {
        for (text, utc) in [
            ("90s", "2026-03-01T09:58:30Z"),
            ("1h 30m", "2026-03-01T08:30:00Z"),
            ("2026-02-27 03:12", "2026-02-27T01:12:00Z"),
            ("2026-02-27T03:12:00Z", "2026-02-27T03:12:00Z"),
            ("2026-02-27", "2026-02-26T22:00:00Z"),
            ("03:12", "2026-03-01T01:12:00Z"),
            ("23:00", "2026-02-28T21:00:00Z"),
        ] {
            assert_eq!(at(text).as_deref(), Some(utc), "{text}");
        }
        assert_eq!([at("10"), at("01/02/2026"), at("")], [None, None, None]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(97), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_text_is_refused_or_in_range(text in "[0-9]{0,22}[-:. TZsmhdy0-9]{0,12}") {
            prop_assert!(unix_ns(&text).is_err() || unix_ns(&text).is_ok_and(|ns| ns > 0));
            prop_assert!(duration(&text) != Ok(Duration::ZERO));
        }
    }
}
