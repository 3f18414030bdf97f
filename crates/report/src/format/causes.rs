//! Why counts of calls may be wrong: each cause once, with what it concerns.

use profiler_proto::v1::{CallRow, CallsSummary};

use crate::profile::{Map, Set};
use crate::text::{last_parts, some_of};

#[derive(Default)]
pub struct Causes<'a>(Map<&'a str, Set<&'a str>>);

impl<'a> Causes<'a> {
    /// With the binaries that they concern.
    pub fn of_notes(summary: &'a CallsSummary) -> Self {
        let mut causes = Self::default();
        for note in &summary.notes {
            // One about a binary begins with its path.
            let (binary, cause) = note.split_once(": ").filter(|_| note.starts_with('/')).unzip();
            let binaries = causes.0.entry(cause.unwrap_or(note)).or_default();
            binaries.extend(binary.map(|path| last_parts(path, 1)));
        }
        causes
    }

    /// Adds those that only the rows give, with the functions that they concern.
    pub fn with_rows(mut self, rows: &'a [CallRow]) -> Self {
        let noted = self.0.len();
        for row in rows {
            for cause in &row.inexact {
                let entry = self.0.entry(cause);
                if entry.index() >= noted {
                    entry.or_default().extend(row.function.as_ref().map(|function| &*function.name));
                }
            }
        }
        self
    }

    /// The sentence about one cause, which [`Self::sentences`] then leaves out.
    pub fn take(&mut self, cause: &str) -> String {
        sentence(cause, &self.0.shift_remove(cause).unwrap_or_default())
    }

    pub fn sentences(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(cause, subjects)| sentence(cause, subjects))
    }
}

fn sentence(cause: &str, subjects: &Set<&str>) -> String {
    if subjects.is_empty() { cause.into() } else { format!("{}: {cause}", some_of(subjects.iter().copied())) }
}

#[cfg(test)]
mod tests {
    use profiler_proto::v1::{Function, Kind};

    use super::*;
    use crate::format::calls::write_table;

    #[test]
    fn sixty_binaries_and_functions_have_one_note_for_each_cause() {
        let notes = (0..60).map(|index| format!("/lib/m{index}.so: late: count a command"));
        let summary =
            CallsSummary { notes: notes.chain(["lost: retry".into()]).collect(), ..Default::default() };
        let row = |index| CallRow {
            function: Some(Function::new(format!("f{index}"), "m", Kind::Cython)),
            inexact: vec!["late: count a command".into(), "no DWARF".into()],
            ..CallRow::default()
        };
        let rows: Vec<_> = (0..60).map(row).collect();
        let late = "m0.so, m1.so, m2.so and 57 more: late: count a command";
        assert_eq!(
            Vec::from_iter(Causes::of_notes(&summary).with_rows(&rows).sentences()),
            [late, "lost: retry", "f0, f1, f2 and 57 more: no DWARF"]
        );
        let mut table = Vec::new();
        write_table(&mut table, &summary, &rows, 60).unwrap();
        let end = format!("[1] [2]\n[1] Inexact: {late}.\n[2] Inexact: no DWARF.\nNote: lost: retry.\n");
        assert!(String::from_utf8(table).unwrap().ends_with(&end));
    }
}
