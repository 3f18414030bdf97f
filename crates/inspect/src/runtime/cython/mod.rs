//! Cython: source names, files and lines for the C functions that it generates.

mod recover;
mod symbol;

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};
use profiler_model::Stage;
use profiler_model::{Function, Kind};

use self::recover::{Identity, MODULE_BODY, Tracebacks};
use self::symbol::Role;
use super::CompiledModule;
use super::extension::{Extension, Owners, is_cpython_inline};
use super::generated_c::{Mark, Sources};
use crate::call::{Call, Counting};
use crate::files::Companions;

pub(super) const MARK: &str = "cython_runtime";

const DISPATCHER: &str = "__pyx_fused_cpdef";

pub(super) struct Module {
    name: String,
    scope: String,
    /// Every function's dotted name, and those of the `cdef` and `cpdef` ones.
    known: HashSet<String>,
    with_c_body: HashSet<String>,
    raising: HashSet<String>,
    functions: HashMap<u64, Identity>,
    /// Wrappers that never call their body, since it was inlined.
    holding_their_body: HashSet<u64>,
    /// Functions without symbols that work on Python objects and are not the user's.
    helpers: HashSet<u64>,
    owners: Owners,
    files: HashMap<String, String>,
    /// The module's file, unless it includes others.
    only_file: String,
    sources: Sources,
}

fn is_source(path: &str) -> bool {
    [".pyx", ".pxi", ".pxd", ".py"].iter().any(|extension| path.ends_with(extension))
}

/// The symbol of a function of the source that only its code can name: a generator, a lambda, the
/// module's body, or one whose name is not ASCII.
fn says_too_little(symbol: &str) -> bool {
    ["__pyx_gb_", "__pyx_lambda", "__pyx_pymod_exec", "__pyx_U"]
        .iter()
        .any(|prefix| symbol.starts_with(prefix))
}

/// Cython puts `/* "m.pyx":12` above the code of each statement.
fn read_mark(text: &str, c_line: u32, _: &VecDeque<String>) -> Option<Mark> {
    let (file, line) = text.trim_start().strip_prefix("/* \"")?.rsplit_once("\":")?;
    Some(Mark { c_line, file: file.into(), line: line.parse().ok()? })
}

impl Module {
    pub(super) fn new(extension: Extension) -> Self {
        let short = extension.module_names.first().copied().unwrap_or_default();
        let is_ours = |name: &&str| name.rsplit('.').next() == Some(short);
        let name = extension
            .all_strings()
            .find_map(|text| text.rsplit_once("init ").map(|(_, name)| name).filter(is_ours))
            .unwrap_or(short);
        let scope = symbol::mangled_scope(name);

        let tracebacks = Tracebacks::read(&extension, name);
        let known = tracebacks.all_names();
        let parse = |symbol: &str| symbol::parse(symbol, &scope, |name| known.contains(name));
        let mut functions = tracebacks.identities(&known);
        for (start, symbol) in &extension.symbols {
            let recovered = functions.get(start).map_or("", |found| &found.name);
            match parse(symbol) {
                // The symbol of what picks a specialisation is that of a `def`, and a `public` one is plain.
                _ if recovered.ends_with(DISPATCHER) || symbol.split('(').next() == Some(recovered) => {}
                Some((Role::Generator, _)) => {}
                Some((role, name)) => drop(functions.insert(*start, Identity { role, name })),
                None if says_too_little(symbol) => {}
                // A slot's function may have a special method inlined.
                None => drop(
                    functions
                        .remove(start)
                        .filter(|found| found.name.ends_with("__"))
                        .map(|found| functions.insert(*start, found)),
                ),
            }
        }
        // Without a symbol, a parallel loop is known by the function that starts it.
        for (starter, body) in
            extension.parallel_bodies().filter(|(_, body)| !extension.symbols.contains_key(body))
        {
            let name = functions.get(&starter).map(|found| found.name.clone());
            functions.extend(name.map(|name| (body, Identity { role: Role::Parallel, name })));
        }
        let inlined =
            extension.debug_strings.split(|byte| *byte == 0).filter(|text| text.starts_with(b"__pyx_f"));
        let inlined = inlined.filter_map(|text| parse(str::from_utf8(text).ok()?));
        let outlined = functions.values().map(|found| (found.role, found.name.clone()));
        let with_c_body: HashSet<String> =
            inlined.chain(outlined).filter(|(role, _)| *role == Role::Body).map(|(_, name)| name).collect();

        let (mut holding_their_body, mut helpers, mut files) =
            (HashSet::default(), HashSet::default(), HashMap::default());
        for routine in &extension.code.routines {
            let Some(found) = functions.get(&routine.start) else {
                let is_unknown =
                    !extension.symbols.contains_key(&routine.start) && !tracebacks.names_any(routine.start);
                helpers.extend((is_unknown && extension.uses_python(routine)).then_some(routine.start));
                continue;
            };
            let calls_on =
                |callee: &u64| functions.get(callee).is_some_and(|callee| callee.name == found.name);
            if matches!(found.role, Role::Entry | Role::Def)
                && with_c_body.contains(&found.name)
                && !routine.calls.iter().any(calls_on)
            {
                holding_their_body.insert(routine.start);
            }
            let mut sources = routine
                .loads
                .iter()
                .filter_map(|load| extension.string(load.target))
                .filter(|text| is_source(text) && !text.contains(' ') && !text.ends_with(".pxd"));
            if let Some(file) = sources.next().filter(|first| sources.all(|other| other == *first)) {
                files.insert(found.name.clone(), file.to_owned());
            }
        }
        let sources: HashSet<&str> =
            extension.all_strings().filter(|text| text.ends_with(".pyx") || text.ends_with(".pxi")).collect();
        let only_file =
            sources.iter().next().filter(|_| sources.len() == 1).copied().unwrap_or_default().into();

        Self {
            name: name.into(),
            scope,
            known,
            with_c_body,
            raising: tracebacks.raising_names(),
            functions,
            holding_their_body,
            helpers,
            files,
            only_file,
            sources: Sources::new(read_mark),
            owners: extension.into_owners(),
        }
    }

    /// As Python would qualify it. Lambdas that no line tells apart keep their numbers.
    fn qualified(&self, dotted: &str, has_line: bool) -> String {
        let mut start = 0;
        let parts = dotted.split('.').map(|part| {
            let is_local = start > 0 && self.known.contains(&dotted[..start - 1]);
            start += part.len() + 1;
            let anonymous = ["lambda", "genexpr"]
                .into_iter()
                .find(|kind| part.trim_end_matches(|c: char| c.is_ascii_digit()) == *kind);
            let part =
                anonymous.map_or(part.into(), |kind| format!("<{}>", if has_line { kind } else { part }));
            if is_local { format!("<locals>.{part}") } else { part }
        });
        parts.collect::<Vec<_>>().join(".")
    }

    fn translate(
        &mut self,
        native: &Call,
        Identity { role, name }: Identity,
        companions: &Companions,
    ) -> Call {
        let is_wrapper = matches!(role, Role::Entry | Role::Def) && self.with_c_body.contains(&name);
        let (mut defined, mut reached) = (None, None);
        if is_source(&native.file) {
            // With line directives DWARF names the source itself, but is wrong about entries.
            reached = (role != Role::Entry && !is_wrapper).then(|| (native.file.clone(), native.line));
        } else if native.line != 0
            && let Some(source) = self.sources.get(&native.file, companions)
            && let Some(start) = source.start_of(symbol::c_function(&native.function.name).0, native.line)
        {
            let place = |c_line| source.mark_at_or_before(c_line).map(|mark| (mark.file.clone(), mark.line));
            (defined, reached) = (place(start).filter(|_| name != MODULE_BODY), place(native.line));
        }
        let is_foreign = symbol::is_foreign(&native.function.name, &self.scope);
        let (module, own_name) = name.rsplit_once('.').filter(|_| is_foreign).unwrap_or((&self.name, &name));
        let fallback = || (self.files.get(&name).unwrap_or(&self.only_file).clone(), 0);
        let (home, first_line) =
            defined.unwrap_or_else(|| if is_foreign { Default::default() } else { fallback() });
        let (file, line) = reached.unwrap_or_else(|| (home.clone(), 0));
        let function = Function {
            name: self.qualified(own_name, first_line != 0) + if is_wrapper { " (wrapper)" } else { "" },
            module: module.into(),
            file: home,
            line: first_line,
            kind: Kind::Cython.into(),
            // Such as the function that picks a fused function's specialisation.
            plumbing: name.rsplit('.').next().is_some_and(|last| last.starts_with("__pyx_")),
        };
        let stage = match (role, native.stage) {
            (Role::Entry, Stage::Part) => Stage::EntryPart,
            (Role::Entry, _) => Stage::Entry,
            (Role::Parallel, _) => Stage::Parallel,
            (_, stage) => stage,
        };
        // A closure may be called past its entry, and a generator runs each time that it is resumed.
        let rank = match (role, function.name.contains("<locals>")) {
            (Role::Generator, _) => 3,
            (Role::Body, _) | (Role::Entry, false) | (Role::Def, true) => 2,
            _ => 1,
        };
        let is_never_inlined =
            role == Role::Generator || name == MODULE_BODY || (role == Role::Entry && rank == 2);
        let counting = Counting {
            rank,
            is_never_inlined,
            checks_its_calls: self.raising.contains(&name),
            ..native.counting
        };
        Call { function, stage, file, line, counting, doubt: None }
    }
}

impl CompiledModule for Module {
    fn rename(&mut self, address: u64, calls: &mut Vec<Call>, companions: &Companions) {
        let owner = self.owners.of(address).unwrap_or(0);
        let outermost = self.functions.get(&owner).cloned();
        if outermost.as_ref().is_some_and(|found| found.name.ends_with(DISPATCHER)) {
            return calls.iter_mut().for_each(|call| call.function.plumbing = true);
        }
        let has_dwarf = calls.iter().any(|call| call.line != 0);
        for (index, call) in calls.iter_mut().enumerate() {
            let symbol = &call.function.name;
            let parsed = symbol::parse(symbol, &self.scope, |name| self.known.contains(name))
                .filter(|(role, _)| *role != Role::Generator);
            // An inlined `cdef` is another function, whatever its name.
            let is_same = says_too_little(symbol) && (index == 0 || !symbol.starts_with("__pyx_Uf"));
            let inherits = is_same || (index == 0 && (!has_dwarf || !symbol.starts_with("__")));
            let inherited = outermost
                .clone()
                .filter(|_| inherits)
                .map(|found| if index == 0 { found } else { Identity { role: Role::Def, ..found } });
            match parsed.map(|(role, name)| Identity { role, name }).or(inherited) {
                Some(identity) => *call = self.translate(call, identity, companions),
                None => {
                    let is_helper = symbol.starts_with("__Pyx")
                        || symbol.starts_with("__pyx")
                        || is_cpython_inline(symbol);
                    call.function.plumbing = is_helper || self.helpers.contains(&owner);
                }
            }
        }
        // Without DWARF a wrapper cannot be told from the body inlined in it, which takes most of the time.
        if let (Some(found), [wrapper], false) = (outermost, &calls[..], has_dwarf)
            && self.holding_their_body.contains(&owner)
        {
            let body = Call { stage: Stage::Body, ..wrapper.clone() };
            calls.push(self.translate(&body, Identity { role: Role::Body, ..found }, companions));
        }
    }
}
