//! mypyc: source names, files and lines for the C functions that it generates.

mod symbol;

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};
use profiler_model::Stage;
use profiler_model::{Function, Kind};

use self::symbol::Symbols;
use super::CompiledModule;
use super::extension::{Extension, Owners};
use super::generated_c::{Mark, Sources};
use crate::arch::Routine;
use crate::call::{Call, Counting};
use crate::files::Companions;

pub(super) const MARK: &str = "__mypyc_attrs__";
/// How far apart the instructions that load a traceback's file and function may lie.
const ARGUMENTS_BYTES: u64 = 32;

#[derive(Clone)]
struct Identity {
    name: String,
    file: String,
    is_wrapper: bool,
    is_generator: bool,
}

/// One or many modules.
pub(super) struct Library {
    symbols: Symbols,
    /// By the prefix of a module's symbols.
    files: HashMap<String, String>,
    /// The functions that have no symbols.
    recovered: HashMap<u64, Identity>,
    /// Wrappers that never call their body, since it was inlined.
    holding_their_body: HashSet<u64>,
    /// Functions that are mypyc's own.
    helpers: HashSet<u64>,
    owners: Owners,
    sources: Sources,
}

/// Only an operation that can fail has a line: in the check that follows it.
fn read_mark(text: &str, c_line: u32, before: &VecDeque<String>) -> Option<Mark> {
    let arguments = text.trim_start().strip_prefix("CPy_AddTraceback(\"")?;
    let line = arguments
        .rsplit(", ")
        .nth(1)?
        .parse()
        .ok()
        .filter(|_| before.front().is_some_and(|check| check.contains("if (unlikely(")))?;
    let is_bookkeeping =
        |text: &&String| text.contains("DECREF") || text.contains("DecRef") || text.contains(" >= 0;");
    let between = before.iter().skip(1).take_while(is_bookkeeping).count() as u32;
    Some(Mark { c_line: c_line.checked_sub(2 + between)?, file: arguments.split('"').next()?.into(), line })
}

/// The file and bare name that a function passes to `CPy_AddTraceback`.
fn traceback<'a>(extension: &Extension<'a>, routine: &Routine) -> Option<(&'a str, &'a str)> {
    let names: Vec<(u64, &str)> = extension.arguments(routine, 1).collect();
    let sites =
        extension.arguments(routine, 0).filter(|(_, file)| file.ends_with(".py")).filter_map(|(at, file)| {
            let (near, name) = names.iter().min_by_key(|(near, _)| near.abs_diff(at))?;
            (near.abs_diff(at) <= ARGUMENTS_BYTES).then_some((at, (file, *name)))
        });
    extension.outermost(&sites.collect::<Vec<_>>())
}

impl Library {
    pub(super) fn new(extension: Extension) -> Self {
        let inlined =
            extension.debug_strings.split(|byte| *byte == 0).filter_map(|text| str::from_utf8(text).ok());
        let symbols = Symbols::new(extension.symbols.values().map(String::as_str).chain(inlined));
        let (mut files, mut holding_their_body, mut helpers) =
            (HashMap::default(), HashSet::default(), HashSet::default());
        let mut unnamed = HashMap::<_, Vec<&Routine>>::default();
        for routine in &extension.code.routines {
            let Some(symbol) = extension.symbols.get(&routine.start) else {
                match traceback(&extension, routine) {
                    Some(place) => unnamed
                        .entry((place, extension.methods.contains_key(&routine.start)))
                        .or_default()
                        .push(routine),
                    None => helpers.extend(extension.uses_python(routine).then_some(routine.start)),
                }
                continue;
            };
            helpers.insert(routine.start);
            if let Some(prefix) = symbol::module_prefix(symbol) {
                let named = traceback(&extension, routine).map(|(file, _)| file);
                let file = named.or_else(|| {
                    extension.arguments(routine, 0).map(|(_, text)| text).find(|text| text.ends_with(".py"))
                });
                files.extend(file.map(|file| (prefix.to_owned(), file.to_owned())));
            }
            if let Some(name) = symbol.strip_prefix("CPyPy_") {
                let is_body = |callee| {
                    extension
                        .symbols
                        .get(callee)
                        .and_then(|symbol| symbol.strip_prefix("CPyDef_"))
                        .is_some_and(|body| body.starts_with(name))
                };
                holding_their_body.extend((!routine.calls.iter().any(is_body)).then_some(routine.start));
            }
        }

        let mut recovered = HashMap::default();
        for (&(place @ (file, name), is_wrapper), routines) in &unnamed {
            let bodies = unnamed.get(&(place, false)).map_or(&[][..], |bodies| bodies);
            for Routine { start, calls, .. } in routines {
                // A traceback names no class, and methods of one name must not be merged.
                let name = if routines.len() == 1 { name.into() } else { format!("{name} [{start:#x}]") };
                recovered
                    .insert(*start, Identity { name, file: file.into(), is_wrapper, is_generator: false });
                holding_their_body.extend(
                    (is_wrapper && !bodies.iter().any(|body| calls.contains(&body.start))).then_some(*start),
                );
            }
        }
        Self {
            symbols,
            files,
            recovered,
            holding_their_body,
            helpers,
            sources: Sources::new(read_mark),
            owners: extension.into_owners(),
        }
    }

    fn translate(&mut self, native: &Call, identity: Identity, companions: &Companions) -> Call {
        let source = (native.line != 0).then(|| self.sources.get(&native.file, companions)).flatten();
        let source = source.filter(|source| source.start_of(&native.function.name, native.line).is_some());
        let mark = source
            .and_then(|source| source.mark_at_or_before(native.line))
            .filter(|mark| mark.c_line == native.line);
        let Identity { name, file, is_wrapper, is_generator } = identity;
        let module = file.trim_end_matches(".py").trim_end_matches("/__init__").replace('/', ".");
        let function = Function {
            name: name + if is_wrapper { " (wrapper)" } else { "" },
            module: if module.is_empty() { native.function.module.clone() } else { module },
            file: file.clone(),
            line: 0,
            kind: Kind::Mypyc.into(),
            plumbing: false,
        };
        // A generator runs each time that it is resumed.
        let rank = if native.stage < Stage::Body { 0 } else { 1 + u8::from(is_generator) };
        let counting =
            Counting { rank, is_never_inlined: is_wrapper, checks_its_calls: true, ..native.counting };
        Call {
            function,
            stage: native.stage,
            file,
            line: mark.map_or(0, |mark| mark.line),
            counting,
            doubt: None,
        }
    }
}

impl CompiledModule for Library {
    fn rename(&mut self, address: u64, calls: &mut Vec<Call>, companions: &Companions) {
        let owner = self.owners.of(address).unwrap_or(0);
        let has_dwarf = calls.iter().any(|call| call.line != 0);
        let mut body = None;
        for call in calls.iter_mut() {
            let mut parsed = self.symbols.parse(&call.function.name);
            if let Some(parsed) = parsed.as_mut().filter(|parsed| parsed.resumes) {
                call.stage =
                    if std::mem::take(&mut parsed.is_wrapper) { Stage::Entry } else { Stage::EntryPart };
            }
            let parsed = parsed.map(|parsed| Identity {
                name: parsed.name,
                file: self.files.get(&parsed.prefix).cloned().unwrap_or_default(),
                is_wrapper: parsed.is_wrapper,
                is_generator: parsed.is_generator,
            });
            let Some(identity) = parsed.or_else(|| self.recovered.get(&owner).cloned()) else {
                call.function.plumbing = has_dwarf || self.helpers.contains(&owner);
                continue;
            };
            // Without DWARF a wrapper cannot be told from the body inlined in it, which takes most of the time.
            if !has_dwarf && identity.is_wrapper && self.holding_their_body.contains(&owner) {
                let native = Call { stage: Stage::Body, ..call.clone() };
                body = Some(self.translate(
                    &native,
                    Identity { is_wrapper: false, ..identity.clone() },
                    companions,
                ));
            }
            *call = self.translate(call, identity, companions);
        }
        calls.extend(body);
    }
}
