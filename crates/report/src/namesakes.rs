//! Taking off the [marks](profiler_model::mark) that an answer does not need.

use profiler_model::mark::unmarked;

use crate::profile::{FunctionId, Map, Profile};
use crate::symbols::PackedFunction;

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
