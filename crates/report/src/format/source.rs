//! A function's source, with each line's share.

use std::io::{self, Write};

use super::names::cut;
use super::table::{Columns, write_summary};
use crate::Listing;
use crate::text::{place, printable};

/// How many lines without samples are shown on each side of one with some.
const CONTEXT: u32 = 3;

/// Each listing has the lines of one function, in order. `read` gives a file's text, or the reason why it is not shown.
pub fn write(
    out: &mut impl Write,
    listings: &[Listing],
    columns: usize,
    read: impl Fn(&str) -> Result<String, String>,
) -> io::Result<()> {
    listings.iter().take(1).try_for_each(|first| write_summary(out, &first.table))?;
    for (listing, row) in listings.iter().filter_map(|listing| Some((listing, listing.subject.first()?))) {
        let numbers = Columns::of(listing, true);
        let heading = numbers.heading();
        let place = place(super::names::file_or_module(&row.file, &row.module), row.line);
        writeln!(out, "{} ({})", printable(&row.name), printable(&place))?;
        writeln!(out, "{heading}   line\n{}    all", numbers.of_row(row))?;
        for lines in listing.table.rows.chunk_by(|a, b| a.file == b.file) {
            let file = &lines[0].file;
            let text = if file.is_empty() { Err("the profile names no file".into()) } else { read(file) };
            match &text {
                Err(cause) => writeln!(out, "No source: {}.", printable(cause))?,
                Ok(_) if *file != row.file => writeln!(out, "In {}:", printable(file))?,
                Ok(_) => {}
            }
            let text: Vec<&str> = text.as_deref().unwrap_or_default().lines().collect();
            let first = if *file == row.file && lines.iter().all(|line| line.line >= row.line) {
                row.line
            } else {
                0
            };
            let near = lines
                .iter()
                .flat_map(|row| row.line.saturating_sub(CONTEXT)..=row.line.saturating_add(CONTEXT));
            let last = lines.last().map_or(0, |row| row.line);
            let near = near
                .chain([first])
                .filter(|line| (first.max(1)..=last.min(text.len() as u32)).contains(line));
            let shown: std::collections::BTreeSet<u32> =
                near.chain(lines.iter().map(|row| row.line)).collect();
            let mut previous = None;
            for line in shown {
                if previous.replace(line).is_some_and(|previous| previous + 1 < line) && !text.is_empty() {
                    writeln!(out, "{:>1$}", "…", heading.len() + 7)?;
                }
                let counts =
                    lines.binary_search_by_key(&line, |row| row.line).map(|at| numbers.of_row(&lines[at]));
                let source = line.checked_sub(1).and_then(|index| text.get(index as usize)).unwrap_or(&"");
                let source =
                    cut(&printable(&source.replace('\t', "    ")), columns.saturating_sub(heading.len() + 9));
                let line = if line == 0 { "?".into() } else { line.to_string() };
                let whole = format!("{:1$} {line:>6}  {source}", counts.unwrap_or_default(), heading.len());
                writeln!(out, "{}", whole.trim_end())?;
            }
        }
        writeln!(out)?;
    }
    Ok(())
}
