//! Which samples are wanted.

use clap::Args;
use profiler_proto::v1::Filter;
use profiler_report::{Selector, label};

#[derive(Args, Clone)]
pub(crate) struct Filters {
    /// Only this process; may be repeated
    #[arg(short, long = "pid", value_name = "PID", help_heading = "Filters")]
    pids: Vec<u32>,
    /// Only processes of this name; may be repeated
    #[arg(long = "comm", value_name = "NAME", help_heading = "Filters")]
    comms: Vec<String>,
    /// Only threads of this name or id; may be repeated
    #[arg(long = "thread", value_name = "NAME", help_heading = "Filters")]
    threads: Vec<String>,
    /// Only this systemd unit; may be repeated
    #[arg(long = "unit", value_name = "NAME", help_heading = "Filters")]
    units: Vec<String>,
    /// Only this container, by its id or its name in its pod; may be repeated
    #[arg(long = "container", value_name = "NAME", help_heading = "Filters")]
    containers: Vec<String>,
    /// Only this Kubernetes pod; may be repeated
    #[arg(long = "pod", value_name = "NAME", help_heading = "Filters")]
    pods: Vec<String>,
    /// Only the pods of this namespace; may be repeated
    #[arg(long = "namespace", value_name = "NAME", help_heading = "Filters")]
    namespaces: Vec<String>,
    /// Only samples with this label, such as cgroup=/system.slice; may be repeated
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = key_and_value, help_heading = "Filters")]
    labels: Vec<String>,
    /// Only stacks with a function whose name matches
    #[arg(long, value_name = "REGEX", value_parser = pattern, help_heading = "Filters")]
    focus: Option<String>,
    /// No stacks with a function whose name matches
    #[arg(long, value_name = "REGEX", value_parser = pattern, help_heading = "Filters")]
    ignore: Option<String>,
}

fn check(filter: Filter) -> Result<(), String> {
    Selector::new(filter).map(drop).map_err(|error| error.cause)
}

fn pattern(text: &str) -> Result<String, String> {
    check(Filter { focus: text.into(), ..Filter::default() }).map(|()| text.into())
}

fn key_and_value(text: &str) -> Result<String, String> {
    check(Filter { labels: vec![text.into()], ..Filter::default() }).map(|()| text.into())
}

impl From<Filters> for Filter {
    fn from(filters: Filters) -> Self {
        let named = [
            (label::UNIT, filters.units),
            (label::CONTAINER, filters.containers),
            (label::POD, filters.pods),
            (label::NAMESPACE, filters.namespaces),
        ];
        let named = named
            .into_iter()
            .flat_map(|(key, values)| values.into_iter().map(move |value| format!("{key}={value}")));
        Self {
            labels: named.chain(filters.labels).collect(),
            pids: filters.pids,
            comms: filters.comms,
            threads: filters.threads,
            focus: filters.focus.unwrap_or_default(),
            ignore: filters.ignore.unwrap_or_default(),
        }
    }
}

/// From terms `KEY=VALUE`, whose key is a label or the name of a filter's option.
pub(crate) fn of_terms<'a>(terms: impl IntoIterator<Item = &'a str>) -> Result<Filter, String> {
    let mut filter = Filter::default();
    for term in terms {
        match term.split_once('=') {
            Some(("pid", pid)) => filter.pids.push(pid.parse().map_err(|_| format!("{pid} is not a pid"))?),
            Some(("comm" | "process", name)) => filter.comms.push(name.into()),
            Some(("thread", name)) => filter.threads.push(name.into()),
            Some(("focus", regex)) => filter.focus = pattern(regex)?,
            Some(("ignore", regex)) => filter.ignore = pattern(regex)?,
            _ => filter.labels.push(key_and_value(term)?),
        }
    }
    Ok(filter)
}

/// As the options that would give it.
pub(crate) fn describe(filter: &Filter) -> String {
    let patterns = [("focus", &filter.focus), ("ignore", &filter.ignore)];
    let options = (filter.pids.iter().map(|pid| format!("--pid {pid}")))
        .chain(filter.comms.iter().map(|name| format!("--comm {name}")))
        .chain(filter.threads.iter().map(|name| format!("--thread {name}")))
        .chain(filter.labels.iter().map(|label| format!("--label {label}")))
        .chain(
            patterns
                .iter()
                .filter(|(_, regex)| !regex.is_empty())
                .map(|(flag, regex)| format!("--{flag} {regex}")),
        );
    options.collect::<Vec<_>>().join(" ")
}
