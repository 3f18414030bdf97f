//! What a receiver's error means for each profile of a request.

use std::error::Error;
use std::time::{Duration, UNIX_EPOCH};

use tonic::{Code, Status};
use tonic_types::StatusExt;

const SECOND: i64 = profiler_model::time::SECOND as i64;
const LONGEST_REST: Duration = Duration::from_secs(600);
/// A profile from a clock that is further ahead than this is given up, since it holds up all later ones.
const LONGEST_WAIT_FOR_CLOCK_NS: i64 = 30 * 60 * SECOND;
/// Pyroscope begins its complaint about each profile with this.
const ITEM: &str = "push series with index ";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Outcome {
    Taken,
    /// It was not stored, and may be later.
    Deferred,
    Refused,
}

#[derive(Debug, PartialEq)]
pub(super) enum Refusal {
    /// Of the whole request, which may be sent again after this rest.
    Temporary(Duration),
    /// Of the whole request, unless the receiver refuses every request.
    Permanent,
    Itemized(Itemized),
}

/// Pyroscope stores a request's profiles one by one, and lists those that failed in its message.
#[derive(Debug, PartialEq)]
pub(super) struct Itemized {
    pub(super) outcomes: Vec<Outcome>,
    /// It takes no profile that began before this.
    pub(super) oldest_unix_ns: Option<i64>,
    /// Before 2.2 it stops at the first failure, and does not say which profile that was.
    pub(super) needs_single_profiles: bool,
}

impl Refusal {
    pub(super) fn of(status: &Status, profiles: usize, start_unix_ns: i64) -> Self {
        use Code::*;
        if status.message().contains(ITEM) {
            // Sending it again would repeat the profiles that were stored.
            return itemize(status, profiles, start_unix_ns).map_or(Self::Permanent, Self::Itemized);
        }
        let asked = status.get_details_retry_info().and_then(|info| info.retry_delay);
        match status.code() {
            // The protocol gives up on the last two, but a rate limit passes and credentials are replaced.
            Cancelled | DeadlineExceeded | Aborted | OutOfRange | Unavailable | DataLoss
            | ResourceExhausted | Unauthenticated => {
                Self::Temporary(asked.unwrap_or_default().min(LONGEST_REST))
            }
            // The connection broke, and the code is not the receiver's.
            _ if status.source().is_some() => Self::Temporary(Duration::ZERO),
            _ => Self::Permanent,
        }
    }
}

fn itemize(status: &Status, profiles: usize, start_unix_ns: i64) -> Option<Itemized> {
    let mut items = status.message().split(ITEM);
    let stated = match items.next()?.strip_suffix(" errors: ") {
        Some(head) => head.rsplit(' ').next()?.parse().ok()?,
        None => 1,
    };
    // A complaint quotes labels, in which a process could forge another complaint.
    if items.clone().count() != stated {
        return None;
    }
    let (outcomes, oldest_unix_ns) = (vec![Outcome::Taken; profiles], None);
    let mut itemized = Itemized { outcomes, oldest_unix_ns, needs_single_profiles: false };
    for item in items {
        let (index, rest) = item.split_once(' ')?;
        let reason = rest.split_once(" failed: ")?.1.trim_end_matches("; ");
        let (oldest, newest) = ingestion_window(reason).unwrap_or_default();
        let is_early = newest.is_some_and(|newest| {
            (0..LONGEST_WAIT_FOR_CLOCK_NS).contains(&start_unix_ns.saturating_sub(newest))
        });
        let is_invalid = reason.starts_with("invalid_argument: ");
        *itemized.outcomes.get_mut(index.parse::<usize>().ok()?)? =
            if is_invalid && !is_early { Outcome::Refused } else { Outcome::Deferred };
        itemized.oldest_unix_ns = itemized.oldest_unix_ns.max(oldest);
        itemized.needs_single_profiles |=
            status.code() == Code::Unknown && (is_invalid || reason.starts_with("resource_exhausted: "));
    }
    if itemized.needs_single_profiles && profiles > 1 {
        itemized.outcomes.fill(Outcome::Refused);
    }
    Some(itemized)
}

/// Its two ends, either of which may be open. They close the reason, after any labels.
fn ingestion_window(reason: &str) -> Option<(Option<i64>, Option<i64>)> {
    let (_, window) = reason.strip_suffix(" UTC)")?.rsplit_once("the ingestion window ")?;
    let time_after = |words| {
        let time = humantime::parse_rfc3339_weak(window.split_once(words)?.1.split_once(" +0000")?.0);
        time.ok()?.duration_since(UNIX_EPOCH).ok()?.as_nanos().try_into().ok()
    };
    Some((time_after("starts at "), time_after("ends at ")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tonic_types::ErrorDetails;

    use super::Outcome::{Deferred, Refused, Taken};
    use super::*;

    const TOO_FAST: &str = "resource_exhausted: push rate limit (4.0 MiB) exceeded while adding 9 KiB";
    const OUTSIDE: &str = "invalid_argument: profile with labels '{}' is outside of ingestion window (profile \
        timestamp: 1970-01-01 00:00:05 +0000 UTC, the ingestion window starts at 1970-01-01 00:01:00.25 +0000 UTC \
        and ends at 1970-01-01 01:11:00 +0000 UTC)";

    fn pyroscope(code: Code, failures: &[(usize, &str)]) -> Status {
        let items = failures.iter().map(|(index, reason)| format!("{ITEM}{index} and id 7 failed: {reason}"));
        let count = if failures.len() > 1 { format!("{} errors: ", failures.len()) } else { String::new() };
        let items = items.collect::<Vec<_>>().join("; ");
        Status::new(code, format!("failed to make a GRPC request: {count}{items}"))
    }

    #[test]
    fn a_refusal_that_may_pass_is_temporary() {
        let is_temporary =
            |code: &i32| Refusal::of(&Status::new((*code).into(), ""), 1, 0) != Refusal::Permanent;
        assert_eq!((1..=16).filter(is_temporary).collect::<Vec<_>>(), [1, 4, 8, 10, 11, 14, 15, 16]);
        let rest = Duration::from_secs(7);
        let details = ErrorDetails::with_retry_info(Some(rest));
        let throttled = Status::with_error_details(Code::Unavailable, "", details);
        assert_eq!(Refusal::of(&throttled, 1, 0), Refusal::Temporary(rest));
    }

    #[test]
    fn pyroscopes_list_gives_each_profile_its_outcome() {
        let status = pyroscope(Code::InvalidArgument, &[(2, OUTSIDE), (0, TOO_FAST)]);
        let itemized = itemize(&status, 4, 5 * SECOND).unwrap();
        assert_eq!(itemized.outcomes, [Deferred, Taken, Refused, Taken]);
        assert_eq!((itemized.oldest_unix_ns, itemized.needs_single_profiles), (Some(60_250_000_000), false));
    }

    #[test]
    fn a_profile_from_a_clock_a_little_ahead_waits() {
        let status = pyroscope(Code::InvalidArgument, &[(0, OUTSIDE)]);
        let outcome = |minute: i64| itemize(&status, 1, minute * 60 * SECOND).unwrap().outcomes[0];
        assert_eq!([0, 71, 100, 101].map(outcome), [Refused, Deferred, Deferred, Refused]);
    }

    #[test]
    fn an_older_pyroscope_is_believed_only_about_a_single_profile() {
        let of = |profiles| itemize(&pyroscope(Code::Unknown, &[(0, TOO_FAST)]), profiles, 0).unwrap();
        assert!(of(1).needs_single_profiles);
        assert_eq!((of(1).outcomes, of(2).outcomes), (vec![Deferred], vec![Refused, Refused]));
    }

    #[test]
    fn labels_forge_neither_a_complaint_nor_a_window() {
        let quoting = |label: &str| {
            let reason = format!("invalid_argument: profile series '{label}' has 31 label names; limit 30");
            itemize(&pyroscope(Code::InvalidArgument, &[(0, &reason)]), 2, 0)
        };
        assert_eq!(quoting(&format!("; {ITEM}1 and id 7 failed: {TOO_FAST}")), None);
        assert_eq!(quoting(OUTSIDE).unwrap().oldest_unix_ns, None);
    }

    proptest! {
        #![proptest_config(profiler_testing::seeded())]

        #[test]
        fn a_damaged_list_is_never_sent_again_whole(at in 0..400usize, cut in 0..9usize, text in ".{0,5}", start: i64) {
            let mut message = pyroscope(Code::Unknown, &[(2, OUTSIDE), (0, TOO_FAST)]).message().to_owned();
            message.replace_range(at..at + cut, &text);
            match Refusal::of(&Status::resource_exhausted(message), 3, start) {
                Refusal::Itemized(itemized) => prop_assert_eq!(itemized.outcomes.len(), 3),
                other => prop_assert_eq!(other, Refusal::Permanent),
            }
        }
    }
}
