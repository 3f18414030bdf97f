//! Names from machine code alone: a function that can fail passes `module.K.method` to
//! `__Pyx_AddTraceback`, and one that Python can call is in a method table.

use foldhash::{HashMap, HashSet};

use super::symbol::{self, Role};
use crate::arch::Routine;
use crate::runtime::extension::Extension;

pub(super) const MODULE_BODY: &str = "<module>";

#[derive(Clone)]
pub(super) struct Identity {
    pub(super) role: Role,
    /// Dotted, within the module.
    pub(super) name: String,
}

pub(super) struct Tracebacks<'a> {
    extension: &'a Extension<'a>,
    /// For each function, where it names which.
    sites: HashMap<u64, Vec<(u64, String)>>,
}

fn last_part(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

impl<'a> Tracebacks<'a> {
    pub(super) fn read(extension: &'a Extension<'a>, module: &str) -> Self {
        let body_scope = format!("__pyx_f_{}", symbol::mangled_scope(module));
        let function = |text: &str| {
            if text.strip_prefix("init ") == Some(module) {
                return Some(MODULE_BODY.to_owned());
            }
            let name = symbol::without_fusion(text.strip_prefix(module)?.strip_prefix('.')?);
            let name = name
                .find(&body_scope)
                .and_then(|at| symbol::parse(&name[at..], &body_scope[8..], |_| false))
                .map_or(name, |(_, name)| name);
            let is_name =
                |part: &str| !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || c == '_');
            name.split('.').all(is_name).then(|| symbol::as_written(name))
        };
        let sites = |routine| {
            extension.arguments(routine, 0).filter_map(|(at, text)| Some((at, function(text)?))).collect()
        };
        Self {
            extension,
            sites: extension.code.routines.iter().map(|routine| (routine.start, sites(routine))).collect(),
        }
    }

    pub(super) fn all_names(&self) -> HashSet<String> {
        self.sites.values().flatten().map(|(_, name)| name.clone()).collect()
    }

    /// The functions that can raise. A `noexcept` one may name itself too, to report what it swallows.
    pub(super) fn raising_names(&self) -> HashSet<String> {
        let swallowing =
            self.extension.named_calls().filter(|(_, callee)| callee.contains("WriteUnraisable"));
        let swallowing = swallowing.filter_map(|(at, _)| self.extension.code.routine_at(at));
        let swallowing: HashSet<&str> = swallowing.flat_map(|routine| self.names(routine.start)).collect();
        self.all_names().into_iter().filter(|name| !swallowing.contains(&**name)).collect()
    }

    pub(super) fn names_any(&self, function: u64) -> bool {
        self.names(function).next().is_some()
    }

    fn names(&self, function: u64) -> impl Iterator<Item = &str> {
        self.sites.get(&function).into_iter().flatten().map(|(_, name)| name.as_str())
    }

    /// Each function that can be named.
    pub(super) fn identities(&self, known: &HashSet<String>) -> HashMap<u64, Identity> {
        let routines = &self.extension.code.routines;
        let mut names: HashMap<u64, &str> =
            routines.iter().filter_map(|routine| Some((routine.start, self.own_name(routine)?))).collect();
        let generators = self.generators();
        names.extend(&generators);

        // A `def`'s body has one caller, its entry. Any other is a `cdef`'s or `cpdef`'s, or a closure's.
        let mut shared = self.extension.taken.clone();
        for routine in routines {
            let is_foreign =
                |callee: &&u64| **callee == routine.start || names.get(callee) != names.get(&routine.start);
            shared.extend(routine.calls.iter().filter(is_foreign));
        }
        let is_closure = |name: &str| name.rsplit_once('.').is_some_and(|(outer, _)| known.contains(outer));
        let role = |start: &u64, name: &str| match () {
            () if generators.contains_key(start) => Role::Generator,
            () if self.extension.methods.contains_key(start)
                || last_part(name).starts_with("__") && self.extension.taken.contains(start) =>
            {
                Role::Entry
            }
            () if shared.contains(start) && !is_closure(name) && !last_part(name).starts_with("__") => {
                Role::Body
            }
            () => Role::Def,
        };
        names
            .iter()
            .map(|(start, name)| (*start, Identity { role: role(start, name), name: (*name).into() }))
            .collect()
    }

    fn own_name(&self, routine: &Routine) -> Option<&str> {
        let own = self.names(routine.start);
        if let Some(method) = self.extension.methods.get(&routine.start) {
            // An entry that checks no arguments cannot fail, and has its name only in what it calls.
            let mut candidates = own.chain(routine.calls.iter().flat_map(|callee| self.names(*callee)));
            if let Some(name) = candidates.find(|name| last_part(name) == *method) {
                return Some(name);
            }
        }
        let sites: Vec<(u64, &str)> =
            self.sites[&routine.start].iter().map(|(at, name)| (*at, name.as_str())).collect();
        let is_module_body = sites.iter().any(|(_, name)| *name == MODULE_BODY);
        if is_module_body { Some(MODULE_BODY) } else { self.extension.outermost(&sites) }
    }

    /// A generator's body uses its bare name, and the function that makes the generator takes its address.
    fn generators(&self) -> HashMap<u64, &str> {
        let routines = &self.extension.code.routines;
        let mut generators = HashMap::default();
        for maker in routines {
            for load in maker.loads.iter().filter(|load| self.extension.taken.contains(&load.target)) {
                let Ok(index) = routines.binary_search_by_key(&load.target, |routine| routine.start) else {
                    continue;
                };
                let bare: Vec<&str> =
                    self.extension.arguments(&routines[index], 0).map(|(_, text)| text).collect();
                let name = self.names(maker.start).find(|name| bare.contains(&last_part(name)));
                generators.extend(
                    name.filter(|_| !self.extension.methods.contains_key(&load.target))
                        .map(|name| (load.target, name)),
                );
            }
        }
        generators
    }
}
