//! Finding a request's handler on a stack: the first plain function under one that calls handlers.

mod rules;
#[cfg(test)]
mod tests;

use foldhash::HashMap;
use profiler_model::mark::unmarked;
use profiler_proto::v1::{Function, Kind, Row, Thread};

pub use self::rules::{Endpoints, MOST_RULES_BYTES};
use self::rules::{Home, Role};
use crate::label;
use crate::profile::{Map, Profile, Set, StackId};
use crate::symbols::FunctionRef;
use crate::texts::{TextId, Texts};

/// The labels in which [`Profile::with_endpoints`] gives a handler's name, file and line. No program's has brackets.
const ENDPOINT_LABEL: &str = "[endpoint]";
const FILE_LABEL: &str = "[endpoint file]";
const LINE_LABEL: &str = "[endpoint line]";
const POOL_LABEL: &str = "[endpoint in a pool]";
const NO_ENDPOINT: &str = label::NONE;
/// For a stack that has none, and has lost frames.
const UNKNOWN_ENDPOINT: &str = "[unknown]";

/// Whether [`Profile::with_endpoints`] gave it.
pub fn is_endpoint_label(key: &str) -> bool {
    [ENDPOINT_LABEL, FILE_LABEL, LINE_LABEL, POOL_LABEL].contains(&key)
}

/// What a stack's frames say of its handler.
#[derive(Clone, Copy, Default)]
struct Search {
    found: Found,
    /// While the next plain function is a handler: the framework's folder.
    framework: Option<u16>,
    is_pool: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Found {
    handler: Handler,
    /// Only a pool of threads has called it, so it may be any other work.
    is_in_pool: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Handler(u32);

impl Handler {
    const NONE: Self = Self(0);
    const UNKNOWN: Self = Self(1);
}

#[derive(Clone, Copy)]
struct Candidate {
    role: Role,
    home: Home,
    /// What it is if it is a handler.
    handler: Handler,
}

impl Search {
    fn call(self, Candidate { role, home, handler }: Candidate) -> Self {
        let has_none = [Handler::NONE, Handler::UNKNOWN].contains(&self.found.handler);
        let is_namesake = home.may_be_namesake && Some(home.folder) != self.framework;
        let searching = |is_pool| Self { framework: Some(home.folder), is_pool, ..self };
        let found = |is_in_pool| Found { handler, is_in_pool };
        match role {
            _ if handler == Handler::UNKNOWN && has_none => Self { found: found(false), ..self },
            Role::Calls => searching(false),
            Role::Pool if has_none => searching(true),
            Role::Handler if has_none => Self { found: found(false), ..Self::default() },
            _ if self.framework.is_none() => self,
            Role::Pool => Self { framework: None, ..self },
            Role::Skip if !is_namesake => self,
            Role::Ignore if !is_namesake => Self { framework: None, ..self },
            _ => Self { found: found(self.is_pool), ..Self::default() },
        }
    }
}

/// Takes the functions, frames and stacks of one source, each in the order of their numbers.
pub(crate) struct Finder {
    functions: Vec<Candidate>,
    /// Each one's function.
    frames: Vec<u32>,
    stacks: Vec<Search>,
    /// By [`Handler`]: a name, a file, a line, and whether it is wanted.
    handlers: Vec<(TextId, TextId, u32, bool)>,
    texts: Texts,
}

impl Finder {
    /// `wanted` is the same in each call.
    pub(crate) fn new(wanted: &[String]) -> Self {
        let mut texts = Texts::default();
        let handlers = [NO_ENDPOINT, UNKNOWN_ENDPOINT]
            .map(|name| (texts.insert(name), TextId::EMPTY, 0, wanted.iter().any(|each| each == name)));
        let stacks = vec![Search::default()];
        Self { functions: Vec::new(), frames: Vec::new(), stacks, handlers: handlers.into(), texts }
    }

    pub(crate) fn bytes(&self) -> usize {
        let lists =
            size_of_val(&self.functions[..]) + size_of_val(&self.frames[..]) + size_of_val(&self.stacks[..]);
        lists + size_of_val(&self.handlers[..]) + self.texts.bytes()
    }

    pub(crate) fn add_function(&mut self, function: FunctionRef, rules: &Endpoints, wanted: &[String]) {
        let (role, home) = rules.role_of(function);
        let handler = if function.kind() == Kind::Marker {
            Handler::UNKNOWN
        } else if matches!(role, Role::Plain | Role::Handler) || home.may_be_namesake {
            let name = name_of(function);
            let is_wanted = wanted.iter().any(|wanted| answers_to(function, &name, wanted));
            let [name, file] = [&name, function.file].map(|text| self.texts.insert(text));
            self.handlers.push((name, file, function.line, is_wanted));
            Handler(self.handlers.len() as u32 - 1)
        } else {
            Handler::NONE
        };
        self.functions.push(Candidate { role, home, handler });
    }

    pub(crate) fn add_frame(&mut self, function: u32) {
        self.frames.push(function);
    }

    /// Stacks are numbered from 1.
    pub(crate) fn add_stack(&mut self, caller: u32, frame: u32) {
        let candidate = self.functions[self.frames[frame as usize] as usize];
        self.stacks.push(self.stacks[caller as usize].call(candidate));
    }

    pub(crate) fn found(&self, stack: u32) -> Found {
        self.stacks[stack as usize].found
    }

    pub(crate) fn is_wanted(&self, stack: u32) -> bool {
        self.handlers[self.found(stack).handler.0 as usize].3
    }

    pub(crate) fn label(&self, mut thread: Thread, Found { handler, is_in_pool }: Found) -> Thread {
        thread.labels.extend(is_in_pool.then(|| (POOL_LABEL.into(), String::new())));
        let (name, file, line, _) = self.handlers[handler.0 as usize];
        let [name, file] = [name, file].map(|text| self.texts.get(text).to_owned());
        let labels = [(ENDPOINT_LABEL, name), (FILE_LABEL, file), (LINE_LABEL, line.to_string())];
        thread.labels.extend(labels.map(|(key, value)| (key.into(), value)));
        thread
    }

    fn of(profile: &Profile, rules: &Endpoints, wanted: &[String]) -> Self {
        let mut finder = Self::new(wanted);
        profile.all_functions().for_each(|function| finder.add_function(function, rules, wanted));
        profile.frames.iter().for_each(|frame| finder.add_frame(frame.function.0));
        profile.stacks().for_each(|(_, caller, frame)| finder.add_stack(caller.0, frame.0));
        finder
    }
}

fn name_of(FunctionRef { name, module, .. }: FunctionRef) -> String {
    if module.is_empty() { unmarked(name).into() } else { format!("{module}.{}", unmarked(name)) }
}

/// By the end of its name. Folders may stand for the packages that a module's name lacks unless it is installed.
fn answers_to(function: FunctionRef, name: &str, wanted: &str) -> bool {
    let ends =
        |name: &str| name.strip_suffix(wanted).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    let by_path = |stem: &str| ends(&format!("{}.{}", stem.replace('/', "."), unmarked(function.name)));
    ends(name) || function.file.strip_suffix(".py").is_some_and(by_path)
}

/// The name, file and line of a thread that has been given them.
pub(crate) fn endpoint_of(thread: &Thread) -> (&str, &str, u32) {
    let label = |key| thread.labels.get(key).map(String::as_str);
    let line = label(LINE_LABEL).and_then(|line| line.parse().ok());
    (label(ENDPOINT_LABEL).unwrap_or(NO_ENDPOINT), label(FILE_LABEL).unwrap_or_default(), line.unwrap_or(0))
}

pub(crate) fn is_in_pool(thread: &Thread) -> bool {
    thread.labels.contains_key(POOL_LABEL)
}

/// For a comparison, in which a handler may have moved. Namesakes stay apart by their files, or else by their lines.
pub(crate) fn align_endpoints(sides: [Profile; 2]) -> [Profile; 2] {
    let (mut has_files, mut has_lines) = (Set::<String>::default(), Set::<String>::default());
    for side in &sides {
        let (mut files, mut lines) = (Map::default(), Map::default());
        for (name, file, line) in side.threads().map(endpoint_of) {
            has_files.extend((*files.entry(name).or_insert(file) != file).then(|| name.into()));
            has_lines.extend((*lines.entry((name, file)).or_insert(line) != line).then(|| name.into()));
        }
    }
    let moved = |thread: &Thread| {
        let (mut moved, (name, file, _)) = (thread.clone(), endpoint_of(thread));
        let is_placed = has_files.contains(name) || has_lines.contains(name);
        moved.labels.insert(
            FILE_LABEL.into(),
            if is_placed { crate::text::short_path(file).into() } else { String::new() },
        );
        moved.labels.retain(|key, _| key != LINE_LABEL || has_lines.contains(name));
        moved
    };
    sides.map(|side| {
        let has_endpoints = side.threads().any(|thread| thread.labels.contains_key(ENDPOINT_LABEL));
        if has_endpoints { side.with_threads(moved) } else { side }
    })
}

impl Profile {
    /// With each sample's handler in its thread's labels. It comes before a view, which may hide a framework's frames.
    pub fn with_endpoints(mut self, rules: &Endpoints) -> Self {
        let finder = Finder::of(&self, rules, &[]);
        let (threads, samples) = (std::mem::take(&mut self.threads), std::mem::take(&mut self.samples));
        self.thread_bytes = 0;
        let mut copies = HashMap::default();
        for (thread, stack, weight) in samples.iter() {
            let handler = finder.found(stack.0);
            let copy = copies.entry((thread, handler)).or_insert_with(|| {
                self.add_thread(finder.label(threads[thread.0 as usize].clone(), handler))
            });
            self.add_samples(*copy, stack, weight);
        }
        self
    }

    /// Only the time of each endpoint, without stacks or threads.
    pub fn by_endpoint(&self, rules: &Endpoints) -> Self {
        let (finder, mut totals, mut threads) =
            (Finder::of(self, rules, &[]), Self::default(), HashMap::default());
        for (_, stack, weight) in self.samples() {
            let handler = finder.found(stack.0);
            let thread = threads
                .entry(handler)
                .or_insert_with(|| totals.add_thread(finder.label(Thread::default(), handler)));
            totals.add_samples(*thread, StackId::EMPTY, weight);
        }
        totals
    }

    /// After [`Self::with_endpoints`], with each sample's handler as its root, for a format that has only stacks.
    pub fn under_endpoints(self) -> Self {
        let root = |thread: &Thread| match endpoint_of(thread).0 {
            NO_ENDPOINT => "[no endpoint]".into(),
            UNKNOWN_ENDPOINT => "[unknown endpoint]".into(),
            name => format!("[endpoint {name}]"),
        };
        self.under_roots(|thread| vec![Function { name: root(thread), ..Function::default() }])
    }

    /// After [`Self::with_endpoints`], the samples of one row of a table of endpoints.
    pub fn of_endpoint(&self, row: &Row) -> Self {
        let is_chosen = |thread| {
            endpoint_of(thread) == (&*row.name, &*row.file, row.line) && is_in_pool(thread) == row.is_in_pool
        };
        let chosen: Vec<bool> = self.threads().map(is_chosen).collect();
        self.part(|thread, _| chosen[thread.0 as usize], |_| true)
    }

    /// For each stack, whether its handler is one of those.
    pub(crate) fn stacks_of_endpoints(&self, rules: &Endpoints, wanted: &[String]) -> Vec<bool> {
        let finder = Finder::of(self, rules, wanted);
        (0..self.stack_count() as u32).map(|stack| finder.is_wanted(stack)).collect()
    }
}
