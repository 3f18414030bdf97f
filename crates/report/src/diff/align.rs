//! Matching the functions of two profiles. A release moves lines, folders and pids, and may rename its
//! binary, so a function is known by its name, and by where it is only as far as that tells it from others.

use profiler_proto::v1::{Function, Kind, Thread};

use crate::profile::{Map, Profile, Set};
use crate::text::last_parts;

/// How many parts of its path each of a function's identities has. The first lacks its module too.
const PATH_PARTS: [usize; 8] = [0, 0, 1, 2, 3, 4, 6, usize::MAX];

type Identity<'a> = (usize, bool, &'a str, &'a str, &'a str);

fn identities(function: &Function) -> impl Iterator<Item = Identity<'_>> {
    PATH_PARTS.into_iter().enumerate().map(|(level, parts)| {
        let module = if level == 0 { "" } else { &*function.module };
        let path = if parts == 0 { "" } else { last_parts(&function.file, parts) };
        (level, function.kind() == Kind::Kernel, &*function.name, module, path)
    })
}

/// Functions that are distinct on one side stay so.
pub(super) fn align(sides: [&Profile; 2]) -> [Profile; 2] {
    let mut ambiguous = Set::default();
    for side in sides {
        let mut first_place = Map::default();
        for function in &side.functions {
            let place = (&function.module, &function.file);
            ambiguous.extend(
                identities(function)
                    .filter(|identity| *first_place.entry(*identity).or_insert(place) != place),
            );
        }
    }
    let mut namesakes = Map::<_, [Vec<&Function>; 2]>::default();
    for (index, side) in sides.into_iter().enumerate() {
        for function in &side.functions {
            let identity = identities(function).find(|identity| !ambiguous.contains(identity));
            namesakes.entry(identity).or_default()[index].push(function);
        }
    }
    let mut successors = Map::default();
    for [mut old, mut new] in namesakes.into_values() {
        // In one file, such as a property's getter and setter.
        [&mut old, &mut new]
            .into_iter()
            .for_each(|functions| functions.sort_by_key(|each| (each.line, each.kind)));
        if old.len() == new.len() {
            successors.extend(old.into_iter().zip(new));
        } else {
            let place = |function: &Function| (function.line, function.kind, function.plumbing);
            let by_place: Map<_, _> = new.into_iter().rev().map(|new| (place(new), new)).collect();
            successors.extend(old.into_iter().filter_map(|old| Some((old, *by_place.get(&place(old))?))));
        }
    }
    let thread =
        |thread: &Thread| Thread { pid: 0, tid: 0, start_unix_ns: 0, end_unix_ns: 0, ..thread.clone() };
    let successor = |function: &Function| (*successors.get(function).unwrap_or(&function)).clone();
    [sides[0].rewritten(successor, thread), sides[1].rewritten(Function::clone, thread)]
}
