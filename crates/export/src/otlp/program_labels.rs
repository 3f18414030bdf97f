//! What a program has published, as a sample's attributes and its link to a span.

use foldhash::HashSet;
use opentelemetry_proto::tonic::profiles::v1development::Link;
use profiler_report::{Thread, label};

/// Pyroscope refuses a profile that has more. It adds four of its own, and two for a link.
const MOST_LABELS: usize = 30;
const PYROSCOPES_OWN: usize = 4;
const OF_A_LINK: usize = 2;
/// Keys that begin so are the daemon's, even where it does not send them.
const DAEMONS_PREFIXES: [&str; 5] = ["container_id", "k8s_", "process_", "profilerd_", "service_name"];

fn keys(thread: &Thread) -> impl Iterator<Item = &str> {
    thread.labels.get(label::PROGRAM_KEYS).into_iter().flat_map(|keys| keys.split(','))
}

/// Whether one of the thread's labels is dealt with here.
pub(super) fn has(thread: &Thread, key: &str) -> bool {
    [label::TRACE_ID, label::SPAN_ID, label::LABEL_FAULT].contains(&key) || keys(thread).any(|own| own == key)
}

pub(super) fn link(thread: &Thread) -> Option<Link> {
    let number = |key| u128::from_str_radix(thread.labels.get(key)?, 16).ok();
    let span_id = number(label::SPAN_ID).map_or(Vec::new(), |id| (id as u64).to_be_bytes().into());
    Some(Link { trace_id: number(label::TRACE_ID)?.to_be_bytes().into(), span_id })
}

/// Receivers that keep labels as Prometheus does see no other difference between keys.
fn plain(key: &str) -> String {
    key.replace(['.', '-'], "_")
}

/// As many as fit beside the `taken` keys of the sample and its resource. None passes for one of those.
pub(super) fn attributes<'a, 'b>(
    thread: &'a Thread,
    taken: impl Iterator<Item = &'b str>,
) -> Vec<(String, &'a str)> {
    let fault = thread.labels.get(label::LABEL_FAULT);
    if fault.is_none() && keys(thread).next().is_none() {
        return Vec::new();
    }
    let mut taken: HashSet<String> = taken.map(plain).collect();
    let used = PYROSCOPES_OWN + taken.len() + if link(thread).is_some() { OF_A_LINK } else { 0 };
    let own = keys(thread).filter_map(|key| {
        let plain_key = plain(key);
        let is_daemons =
            taken.contains(&plain_key) || DAEMONS_PREFIXES.iter().any(|prefix| plain_key.starts_with(prefix));
        let name = if is_daemons { format!("program.{key}") } else { key.into() };
        taken.insert(plain(&name)).then_some((name, thread.labels.get(key)?.as_str()))
    });
    let fault = fault.map(|fault| (format!("profilerd.{}", label::LABEL_FAULT), fault.as_str()));
    own.chain(fault).take(MOST_LABELS.saturating_sub(used)).collect()
}
