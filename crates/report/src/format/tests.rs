use std::io;

use profiler_proto::v1::{Function, GroupBy, SortBy};

use super::*;
use crate::flame::Flame;
use crate::testing::{profile_of, rewritten};
use crate::{Listing, Profile, Subject};

fn text(write: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> String {
    let mut out = Vec::new();
    write(&mut out).unwrap();
    String::from_utf8(out).unwrap()
}

fn flat(profile: &Profile) -> Listing {
    Listing::flat(profile, &GroupBy::Function.into(), SortBy::Self_)
}

fn recursion() -> Profile {
    let mut profile = profile_of(&[(1, "main f f f f", 300), (1, "main f g", 50), (1, "main h", 50)]);
    profile.coverage.end_unix_ns = 0;
    profile
}

#[test]
fn the_table_shows_losses_errors_and_recursion() {
    let mut profile = recursion();
    profile.coverage.lost.insert("ring_buffer_full".into(), 7);
    let expected = "\
400 samples, 400.0 ms of CPU time
lost: 7 (ring_buffer_full 7), incomplete: 0

 self%           self cumul%          cumul recursive  depth   max  function
 75.0% ±4.2  300.0 ms  87.5% ±3.3  350.0 ms     85.7%    3.6     4  f (app.py:1)
(3 more rows; --limit shows them)
";
    assert_eq!(text(|out| table::write(out, &flat(&profile), 1, usize::MAX)), expected);
}

#[test]
fn the_table_fits_the_terminal_and_keeps_paths_apart() {
    let long = |function: &Function| Function {
        name: function.name.repeat(if function.name == "h" { 50 } else { 1 }).replace('h', "漢"),
        file: format!("/srv/releases/{}/pkg/app.py", function.name),
        ..function.clone()
    };
    let table = text(|out| table::write(out, &flat(&rewritten(&recursion(), long)), 9, 80));
    assert!(table.lines().all(|line| names::width(line) <= 80), "{table}");
    assert!(
        table.contains("  f (f/pkg/app.py:1)\n") && table.contains("↻ 86% recursive, depth 3.6, max 4\n"),
        "{table}"
    );
}

#[test]
fn a_tree_is_indented_only_where_it_branches() {
    let tree = text(|out| table::write(out, &Listing::tree(&recursion(), GroupBy::Function, None), 9, 200));
    let names: Vec<String> = tree.lines().skip(4).map(|line| line.chars().skip(68).collect()).collect();
    assert_eq!(names, ["main (app.py:1)", "├ f (app.py:1)", "│ g (app.py:1)", "└ h (app.py:1)"]);
}

#[test]
fn only_statprofs_labelled_column_exceeds_the_whole() {
    let statprof = text(|out| statprof::write(out, &flat(&recursion()).table, 1));
    assert!(statprof.contains("\n 75.00      1.25        0.35       0.30  app.py:1:f\n"), "{statprof}");
    let tachyon = text(|out| tachyon::write(out, &recursion(), GroupBy::Function, SortBy::Self_, 25));
    for expected in [
        "        300/350      75.0       300.000      87.5       350.000  app.py:1(f)\n",
        "(Indirect Calls):\n  400 indirect samples, 100.0% total stack presence: app.py:1(main)\n",
        "1.2x call magnification, 50 indirect samples for 300 direct: app.py:1(f)\n",
    ] {
        assert!(tachyon.contains(expected), "{tachyon}");
    }
}

#[test]
fn names_stay_text() {
    let profile = profile_of(&[(1, "<script> =1+1 a;b \x1b[2J\n\u{ffff}]]>", 3)]);
    let (listing, lines) = (flat(&profile), Subject::named(&profile, "*").unwrap().lines_of_each());
    let svg = text(|out| flamegraph::write(out, &Flame::of(&profile, GroupBy::Function), "<b>"));
    let csv = text(|out| csv::write(out, &listing, listing.table.rows.iter()));
    assert!(svg.matches("<script>").count() == 1 && svg.matches("]]>").count() == 1 && !svg.contains("<b>"));
    assert!(svg.contains(">a;b<") && !svg.contains('\u{ffff}') && csv.contains("\n'=1+1,"), "{svg}{csv}");
    for output in [
        svg,
        csv,
        text(|out| table::write(out, &listing, 9, 80)),
        text(|out| source::write(out, &lines, 80, |_| Ok("\x1b[2J\n\x1b[2J".into()))),
        text(|out| json::write(out, &listing, listing.table.rows.iter())),
        text(|out| statprof::write(out, &listing.table, 9)),
        text(|out| tachyon::write(out, &profile, GroupBy::Line, SortBy::Self_, 9)),
        text(|out| callgrind::write(out, profile.clone())),
        text(|out| speedscope::write(out, &profile, false)),
        text(|out| firefox::write(out, &profile)),
    ] {
        assert!(!output.contains('\x1b') && output.contains("=1+1"), "{output}");
    }
}
