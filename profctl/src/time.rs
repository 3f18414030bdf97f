//! Times and durations on the command line.

use std::time::Duration;

use jiff::fmt::temporal::Pieces;
use jiff::{Timestamp, ZonedDateTime, civil};
use profiler_report::text::local_time;

use crate::usage::Usage;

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

const OUT_OF_RANGE: &str = "it is not between 1970 and 2262";
const MALFORMED: &str = "it is neither a time ago (90s, 2h) nor a date and time (2026-03-01 14:30)";

pub(crate) fn duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = || Duration::try_from_secs_f64(text.parse().ok()?).ok();
    match humantime::parse_duration(text).ok().or_else(seconds).filter(|duration| !duration.is_zero()) {
        None => Err("it is not a length of time such as 30s or 2m"),
        Some(duration) if duration.as_nanos() > i64::MAX as u128 => Err("it is longer than 292 years"),
        Some(duration) => Ok(duration),
    }
}

pub(crate) fn unix_ns(text: &str) -> Result<i64, &'static str> {
    in_range(moment(text, &ZonedDateTime::now())?.as_nanosecond())
}

/// It is never zero, which the API takes for its default.
pub(crate) fn in_range(unix_ns: i128) -> Result<i64, &'static str> {
    i64::try_from(unix_ns).ok().filter(|ns| *ns >= 0).map(|ns| ns.max(1)).ok_or(OUT_OF_RANGE)
}

/// A time without a zone is local, and a time of day alone is the last one that has passed.
///
/// Each of jiff's parsers passes over the parts that its type lacks, such as a date or a zone. So the
/// text's shape chooses one, and no other is tried when that fails.
fn moment(text: &str, now: &ZonedDateTime) -> Result<Timestamp, &'static str> {
    let local = |time: civil::DateTime| now.time_zone().to_timestamp(time).map_err(|_| OUT_OF_RANGE);
    if let Ok(ago) = humantime::parse_duration(text) {
        return now.timestamp().checked_sub(ago).map_err(|_| OUT_OF_RANGE);
    }
    if text.contains(':') && text.chars().all(|c| c.is_ascii_digit() || ":.".contains(c)) {
        let time: civil::Time = text.parse().map_err(|_| MALFORMED)?;
        let date = if time <= now.time() { Ok(now.date()) } else { now.date().yesterday() };
        return local(date.map_err(|_| OUT_OF_RANGE)?.to_datetime(time));
    }
    let pieces = Pieces::parse(text).map_err(|_| MALFORMED)?;
    let time = pieces.date().to_datetime(pieces.time().unwrap_or_default());
    match (pieces.to_numeric_offset(), pieces.to_time_zone().map_err(|_| "its time zone is unknown")?) {
        (Some(offset), _) => offset.to_timestamp(time).map_err(|_| OUT_OF_RANGE),
        (None, Some(zone)) => zone.to_timestamp(time).map_err(|_| OUT_OF_RANGE),
        (None, None) => local(time),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn at(text: &str) -> Option<String> {
        moment(text, &"2026-03-01T12:00+02:00[+02:00]".parse().unwrap()).ok().map(|time| time.to_string())
    }

    #[test]
    fn reads_what_people_type() {
        for (text, utc) in [
            ("90s", "2026-03-01T09:58:30Z"),
            ("1h 30m", "2026-03-01T08:30:00Z"),
            ("2026-02-27 03:12", "2026-02-27T01:12:00Z"),
            ("2026-02-27T03:12:00Z", "2026-02-27T03:12:00Z"),
            ("2026-02-27", "2026-02-26T22:00:00Z"),
            ("2026-02-27 03:12-05:00", "2026-02-27T08:12:00Z"),
            ("2026-02-27 03:12[UTC]", "2026-02-27T03:12:00Z"),
            ("03:12", "2026-03-01T01:12:00Z"),
            ("23:00", "2026-02-28T21:00:00Z"),
        ] {
            assert_eq!(at(text).as_deref(), Some(utc), "{text}");
        }
        assert_eq!([at("10"), at("01/02/2026"), at(""), at("03:12+05:00")], [None, None, None, None]);
    }

    #[test]
    fn a_time_out_of_range_is_refused() {
        for text in [
            "9999-12-31 08:00",
            "9999-12-31T23:59Z",
            "2263-01-01",
            "1969-12-30 08:00",
            "0000-01-01 08:00",
            "100y",
            "99999y",
        ] {
            assert_eq!(unix_ns(text), Err(OUT_OF_RANGE), "{text}");
        }
        assert_eq!(unix_ns("1970-01-01T00:00Z"), Ok(1));
        assert!(["585y", "1e18"].iter().all(|text| duration(text) == Err("it is longer than 292 years")));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(97), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_date_keeps_its_year_or_is_refused(year in prop_oneof![0..=9999i16, Just(9999)], rest in "-(01-02|12-31)( 08:00| 23:59:59|T08:00Z)?") {
            match unix_ns(&format!("{year:04}{rest}")) {
                Ok(ns) => prop_assert!((1970.0 + ns as f64 / 31_556_952e9 - f64::from(year) - 0.5).abs() < 0.52),
                Err(cause) => prop_assert!(cause == OUT_OF_RANGE && !(1970..2262).contains(&year)),
            }
        }

        #[test]
        fn any_text_is_refused_or_in_range(text in "[0-9]{0,22}[-:. TZsmhdy0-9]{0,12}") {
            prop_assert!(unix_ns(&text).is_err() || unix_ns(&text).is_ok_and(|ns| ns > 0));
            prop_assert!(duration(&text) != Ok(Duration::ZERO));
        }
    }
}
