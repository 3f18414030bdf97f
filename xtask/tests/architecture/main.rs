//! Rules for the shape of the code, which the compiler does not check.

mod imports;
mod source;

use std::collections::BTreeSet;

use self::source::Crate;

const RUNTIMES: [&str; 2] = ["guile", "hotspot"];
/// They install and run those runtimes, and are no part of the product.
const TOOLING: [&str; 2] = ["profiler-tests", "xtask"];
const EFFECTS: [&str; 9] = [
    "std::env",
    "std::fs",
    "std::io",
    "std::net",
    "std::os",
    "std::process",
    "std::thread",
    "std::time::Instant",
    "std::time::SystemTime",
];

/// The lines that name a runtime outside its own module. The `mod` item that declares that does not count.
fn lines_naming(runtime: &str, of: &Crate) -> BTreeSet<String> {
    let outside = of.modules.iter().filter(|module| !module.path.iter().any(|name| name == runtime));
    let lines = outside.flat_map(|module| {
        let words = module.words().into_iter().filter(|(word, _)| word.to_lowercase().contains(runtime));
        words.map(|(_, line)| module.place(line))
    });
    lines.collect()
}

fn effects(of: &Crate) -> Vec<String> {
    let mut found = Vec::new();
    for module in &of.modules {
        for mention in module.mentions() {
            let path = mention.segments.join("::");
            // After `use std::time`, a clock would not be known by its path.
            let is_too_wide = ["std::*", "std::time", "std::time::*", "std::time::self"].contains(&&*path);
            if is_too_wide
                || EFFECTS.iter().any(|effect| format!("{path}::").starts_with(&format!("{effect}::")))
            {
                found.push(format!("{path} ({})", module.place(mention.line)));
            }
        }
    }
    found
}

#[track_caller]
fn assert_none(breaches: &[String]) {
    assert!(breaches.is_empty(), "\n{}", breaches.join("\n"));
}

#[test]
fn no_top_level_modules_import_each_other() {
    assert_none(&source::workspace().iter().flat_map(imports::circles).collect::<Vec<_>>());
}

#[test]
fn a_crate_reaches_each_runtime_from_one_line() {
    let mut breaches = Vec::new();
    for each in source::workspace().iter().filter(|each| !TOOLING.contains(&&*each.package)) {
        let lines = RUNTIMES.map(|runtime| (runtime, lines_naming(runtime, each)));
        let too_many = lines.iter().filter(|(_, lines)| lines.len() > 1);
        breaches.extend(too_many.map(|(runtime, lines)| format!("{runtime}: {lines:?}")));
    }
    assert_none(&breaches);
}

#[test]
fn the_pipeline_has_no_io_threads_or_clock() {
    let is_pipeline = |each: &Crate| each.package == "profiler-pipeline" && each.root.ends_with("src/lib.rs");
    assert_none(&effects(&source::workspace().into_iter().find(is_pipeline).unwrap()));
}

#[test]
fn each_rule_finds_its_breaches_and_no_others() {
    let text = r#"pub use self::{c::{Thing as Renamed}, a::*};
        mod a { pub struct First; fn f() { println!("{}", super::b::g()); } }
        mod b { mod inner { use crate::{Renamed, d}; } }
        mod c { fn f(_: crate::First) {} }
        mod d { mod inner { use super::a; } #[cfg(test)] mod tests { use crate::a; } }
        /// Guile
        mod guile { fn guile() {} }
        /** Guile */ fn f() {}
        const NAME: &str = "Guile";
        use std::{fmt, time::{Duration, Instant}};
        fn g() { ::std::fs::read(guile::PATH); }"#;
    let example = Crate::parse("example", "lib.rs".as_ref(), text);
    assert_eq!(imports::circles(&example), ["a -> b (lib.rs:2) -> c (lib.rs:3) -> a (lib.rs:4)"]);
    assert_eq!(Vec::from_iter(lines_naming("guile", &example)), ["lib.rs:11", "lib.rs:9"]);
    assert_eq!(effects(&example), ["std::time::Instant (lib.rs:10)", "std::fs::read (lib.rs:11)"]);
}
