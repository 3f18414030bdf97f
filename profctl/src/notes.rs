//! What to tell the user of samples that lack detail.

use profiler_proto::v1::FoldedProcess;
use profiler_report::text::printable;
use profiler_report::{NAMES_NOT_READ, Table, WalkEnd, marker};

const PROCESSES_NAMED: usize = 3;

/// One note for each cause, however many tables have it.
pub(crate) fn print<'a>(tables: impl IntoIterator<Item = &'a Table>) {
    notes(&Vec::from_iter(tables)).for_each(|note| eprintln!("Note: {note}."));
}

fn notes(tables: &[&Table]) -> impl Iterator<Item = String> + use<> {
    let samples = tables.iter().map(|table| table.unnamed).fold(0, u64::saturating_add);
    let unnamed = (samples > 0).then(|| {
        format!("{samples} samples have frames named {NAMES_NOT_READ}, since the daemon's workers were slow: see `profctl status`, and try again")
    });
    folded(&Vec::from_iter(tables.iter().flat_map(|table| &table.folded))).into_iter().chain(unnamed)
}

fn folded(processes: &[&FoldedProcess]) -> Option<String> {
    let samples = processes.iter().map(|process| process.samples).reduce(u64::saturating_add)?;
    let name = |process: &FoldedProcess| match (process.pid, printable(&process.name)) {
        (0, name) if name.is_empty() => "other processes".into(),
        (0, name) => name.into(),
        (pid, name) if name.is_empty() => format!("pid {pid}"),
        (pid, name) => format!("{name} (pid {pid})"),
    };
    let mut names = Vec::<String>::new();
    for name in processes.iter().copied().map(name) {
        names.extend(Some(name).filter(|name| !names.contains(name)));
    }
    let more = if names.len() > PROCESSES_NAMED { " and others" } else { "" };
    names.truncate(PROCESSES_NAMED);
    let names = names.join(", ");
    Some(format!(
        "the stacks of {names}{more} did not fit in memory, so {samples} samples have lost their callers and count under {}: \
         ask about less time or one process, or raise the daemon's --max-memory",
        marker(WalkEnd::TooManyStacks).name
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cause_has_one_note() {
        assert_eq!(notes(&[&Table::default()]).count(), 0);
        let folded = (1..=4).map(|pid| FoldedProcess { pid, name: "a\x1b".into(), samples: 5 }).collect();
        let notes: Vec<_> = notes(&[&Table { folded, unnamed: 2, ..Table::default() }]).collect();
        let [folded, unnamed] = &notes[..] else { panic!("{notes:?}") };
        assert!(
            folded.contains("(pid 3) and others did not fit in memory, so 20 samples")
                && !folded.contains('\x1b')
        );
        assert!(unnamed.starts_with("2 samples have frames named [names not yet read]"));
    }
}
