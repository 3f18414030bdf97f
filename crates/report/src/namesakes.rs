//! Taking off the [marks](profiler_model::mark) that an answer does not need.

use profiler_model::mark::unmarked;

use crate::profile::{FunctionId, Map, Profile, Set};
use crate::symbols::{FunctionRef, PackedFunction};

/// For the profiles of one answer, which must agree.
pub fn without_needless_marks<const N: usize>(profiles: [Profile; N]) -> [Profile; N] {
    // By a name without its mark and a place: the one name that has been met there.
    let mut only = Map::<_, Option<&str>>::default();
    for function in profiles.iter().flat_map(marked_functions).map(|(profile, id)| profile.function(id)) {
        let met = only
            .entry((unmarked(function.name), function.file, function.line))
            .or_insert(Some(function.name));
        met.take_if(|met| *met != function.name);
    }
    let names = profiles.each_ref().map(|profile| {
        let alone = marked_functions(profile).filter_map(|(_, id)| {
            let function = profile.function(id);
            let name = only[&(unmarked(function.name), function.file, function.line)]?;
            Some((profile.functions[id.0 as usize], unmarked(name).to_owned()))
        });
        alone.collect::<Map<PackedFunction, String>>()
    });
    let mut names = names.into_iter();
    profiles.map(|profile| match names.next().filter(|names| !names.is_empty()) {
        Some(names) => profile.with_functions(|new, function| {
            names
                .get(&function)
                .map_or(function, |name| PackedFunction { name: new.add_text(name), ..function })
        }),
        None => profile,
    })
}

/// For a comparison. Namesakes stay apart only if both sides have the same, since an edit changes a mark, and a side that
/// has met only one of them has lost its mark.
pub(crate) fn with_common_marks(sides: [Profile; 2]) -> [Profile; 2] {
    let place = |function: FunctionRef| (unmarked(function.name).to_owned(), function.module.to_owned());
    let [before, after] = sides.each_ref().map(|side| {
        let marked = marked_functions(side).map(|(side, id)| side.function(id));
        marked.map(|function| (function.name, function.module)).collect::<Set<_>>()
    });
    let unpaired = before.symmetric_difference(&after).map(|(name, module)| FunctionRef {
        name,
        module,
        ..FunctionRef::default()
    });
    let unpaired: Set<_> = unpaired.map(place).collect();
    if unpaired.is_empty() {
        return sides;
    }
    sides.map(|side| {
        side.with_functions(|new, function| {
            let named = function.unpack(&new.texts);
            let merged = (unmarked(named.name) != named.name)
                .then(|| place(named))
                .filter(|place| unpaired.contains(place));
            merged.map_or(function, |(name, _)| PackedFunction { name: new.add_text(&name), ..function })
        })
    })
}

fn marked_functions(profile: &Profile) -> impl Iterator<Item = (&Profile, FunctionId)> {
    let all = (0..profile.functions.len() as u32).map(move |id| (profile, FunctionId(id)));
    all.filter(|(profile, id)| unmarked(profile.function(*id).name) != profile.function(*id).name)
}

impl Profile {
    pub fn without_needless_marks(self) -> Self {
        let [profile] = without_needless_marks([self]);
        profile
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::profile_of;

    /// An underscore stands for the space before a mark.
    fn with_leaves(names: &[&str]) -> Profile {
        let profile = profile_of(&names.iter().map(|name| (1, *name, 1)).collect::<Vec<_>>());
        profile.with_functions(|new, function| {
            let name = new.texts.get(function.name).replace('_', " ");
            PackedFunction { name: new.add_text(&name), ..function }
        })
    }

    fn names(profile: Profile) -> Vec<String> {
        profile.all_functions().map(|function| function.name.replace(' ', "_")).collect()
    }

    #[test]
    fn a_mark_stays_only_beside_a_namesake() {
        let profile = with_leaves(&["f_#000001", "f_#000002", "g_#000003"]);
        assert_eq!(names(profile.without_needless_marks()), ["f_#000001", "f_#000002", "g"]);
    }

    #[test]
    fn namesakes_that_differ_between_two_sides_are_compared_together() {
        let sides =
            [&["f", "g_#000001", "g_#000002"][..], &["f_#000001", "f_#000002", "g_#000001", "g_#000002"]];
        let compared = with_common_marks(sides.map(with_leaves)).map(names);
        assert_eq!(compared, [["f", "g_#000001", "g_#000002"]; 2]);
    }
}
