//! Matching the functions of two profiles. A release moves lines, folders and pids, and may rename its
//! binary, so a function is known by its name, and by where it is only as far as that tells it from others.

use profiler_proto::v1::{Kind, Thread};

use crate::endpoint::align_endpoints;
use crate::namesakes::with_common_marks;
use crate::profile::{Map, Profile, Set};
use crate::symbols::PackedFunction;
use crate::text::last_parts;
use crate::texts::{TextId, Texts};

/// How many parts of its path each of a function's identities has. The first lacks its module too.
const PATH_PARTS: [usize; 8] = [0, 0, 1, 2, 3, 4, 6, usize::MAX];

/// What tells a function from its namesakes: an index in [`PATH_PARTS`], its module, and the end of its path.
type Identity<'a> = (usize, TextId, &'a str);

fn identities(function: PackedFunction, texts: &Texts) -> impl Iterator<Item = Identity<'_>> {
    PATH_PARTS.into_iter().enumerate().map(move |(level, parts)| {
        let module = if level == 0 { TextId::EMPTY } else { function.module };
        (level, module, if parts == 0 { "" } else { last_parts(texts.get(function.file), parts) })
    })
}

/// Functions that are distinct on one side stay so. Both come to number their texts alike.
pub(super) fn align(sides: [Profile; 2]) -> [Profile; 2] {
    let [mut before, mut after] = with_common_marks(sides);
    after.share_texts(&mut before);
    // A name and whether it is the kernel's, a side, and an index among that side's functions.
    let mut by_name = Vec::with_capacity(before.functions.len() + after.functions.len());
    for (side, profile) in [&before, &after].into_iter().enumerate() {
        let entry = |(function, index): (&PackedFunction, u32)| {
            ((function.name, function.kind() == Kind::Kernel), side as u8, index)
        };
        by_name.extend(profile.functions.iter().zip(0..).map(entry));
    }
    by_name.sort();
    let mut successors = vec![None; before.functions.len()];
    for namesakes in by_name.chunk_by(|a, b| a.0 == b.0) {
        match namesakes.split_at(namesakes.partition_point(|(_, side, _)| *side == 0)) {
            ([], _) | (_, []) => {}
            ([(.., old)], [(.., new)]) => successors[*old as usize] = Some(*new),
            (old, new) => {
                let sides = [(old, &before), (new, &after)].map(|(entries, side)| {
                    entries.iter().map(|(.., index)| (*index, side.functions[*index as usize])).collect()
                });
                match_namesakes(sides, &after.texts, |old, new| successors[old as usize] = Some(new));
            }
        }
    }
    drop(by_name);
    let mut successors = successors.into_iter();
    let before = before.with_functions(|_, old| {
        successors.next().flatten().map_or(old, |new| after.functions[new as usize])
    });
    let thread =
        |thread: &Thread| Thread { pid: 0, tid: 0, start_unix_ns: 0, end_unix_ns: 0, ..thread.clone() };
    align_endpoints([before, after].map(|side| side.with_threads(thread)))
}

/// Each side has functions of one name, with their indexes. `pair` gets the indexes of those that match.
fn match_namesakes(sides: [Vec<(u32, PackedFunction)>; 2], texts: &Texts, mut pair: impl FnMut(u32, u32)) {
    let mut ambiguous = Set::default();
    for side in &sides {
        let mut first_place = Map::default();
        for (_, function) in side {
            let place = (function.module, function.file);
            ambiguous.extend(
                identities(*function, texts)
                    .filter(|identity| *first_place.entry(*identity).or_insert(place) != place),
            );
        }
    }
    let mut alike = Map::<_, [Vec<(u32, PackedFunction)>; 2]>::default();
    for (side, functions) in sides.into_iter().enumerate() {
        for (index, function) in functions {
            let identity = identities(function, texts).find(|identity| !ambiguous.contains(identity));
            alike.entry(identity).or_default()[side].push((index, function));
        }
    }
    for [mut old, mut new] in alike.into_values() {
        // In one file, such as a property's getter and setter.
        [&mut old, &mut new]
            .into_iter()
            .for_each(|functions| functions.sort_by_key(|(_, each)| (each.line, each.kind)));
        if old.len() == new.len() {
            old.into_iter().zip(new).for_each(|((old, _), (new, _))| pair(old, new));
            continue;
        }
        let place = |function: PackedFunction| (function.line, function.kind, function.plumbing);
        let by_place: Map<_, _> = new.into_iter().rev().map(|(index, new)| (place(new), index)).collect();
        for (index, old) in old {
            by_place.get(&place(old)).into_iter().for_each(|new| pair(index, *new));
        }
    }
}
