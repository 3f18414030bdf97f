//! What a row stands for, and a number for each.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::sync::Arc;

use profiler_proto::v1::{GroupBy, Kind, Row, Thread};

use super::count::{Tally, count_frames, count_threads};
use super::waits;
use crate::awaiting::is_awaiting;
use crate::dense::{Dense, DenseSet, INDEX_BYTES};
use crate::endpoint::{endpoint_of, is_in_pool};
use crate::label::{NODE, NONE, STATE};
use crate::profile::{FrameId, Profile, Set};
use crate::symbols::PackedFunction;
use crate::texts::{TextId, Texts};

/// What a row stands for.
#[derive(Clone, Debug, Default)]
pub struct Key {
    pub by: GroupBy,
    /// For [`GroupBy::Label`].
    pub label: String,
}

impl From<GroupBy> for Key {
    fn from(by: GroupBy) -> Self {
        Self { by, label: String::new() }
    }
}

impl Key {
    /// Whether rows are made of whole threads, whatever their stacks. An endpoint has been made a label by then.
    pub fn is_of_threads(&self) -> bool {
        matches!(
            self.by,
            GroupBy::Process | GroupBy::Thread | GroupBy::Comm | GroupBy::Label | GroupBy::Endpoint
        )
    }

    /// Whether its rows have pids. A pid means something only on its own node.
    pub(crate) fn has_pids(&self) -> bool {
        matches!(self.by, GroupBy::Process | GroupBy::Thread)
    }

    pub(super) fn tells_nodes_apart(&self, profile: &Profile) -> bool {
        self.has_pids()
            && profile.threads().map(|thread| thread.labels.get(NODE)).collect::<Set<_>>().len() > 1
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum RowKey {
    Code {
        name: TextId,
        module: TextId,
        file: TextId,
        line: u32,
        kind: i32,
    },
    Named(TextId),
    /// What a table of files shows for code that has none.
    Sourceless {
        module: TextId,
    },
    /// Its texts are the keys' own.
    Endpoint {
        name: TextId,
        file: TextId,
        line: u32,
        is_in_pool: bool,
    },
    /// No frame of a profile, so its texts are the keys' own.
    Other {
        name: TextId,
        node: TextId,
        pid: u32,
        tid: u32,
    },
}

impl Dense for RowKey {
    fn slot(&self) -> usize {
        match self {
            Self::Code { name, .. } | Self::Named(name) | Self::Other { name, .. } => name.index(),
            Self::Endpoint { name, .. } => name.index(),
            Self::Sourceless { module } => module.index(),
        }
    }
}

/// A row without its counts. Rows are sorted by these fields, in this order.
#[derive(Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Identity<'a> {
    name: Cow<'a, str>,
    module: &'a str,
    file: &'a str,
    line: u32,
    pid: u32,
    tid: u32,
    kind: i32,
    node: &'a str,
    is_in_pool: bool,
}

/// Profiles that share them must number their texts alike.
#[derive(Default)]
pub(crate) struct Keys {
    texts: Arc<Texts>,
    own_texts: Texts,
    keys: DenseSet<RowKey>,
}

impl Keys {
    pub(super) const KEY_BYTES: usize = size_of::<RowKey>() + INDEX_BYTES;

    pub(crate) fn len(&self) -> usize {
        self.keys.len()
    }

    /// Counts a profile, and numbers the keys that are new.
    pub(crate) fn count(&mut self, profile: &Profile, key: &Key, tells_nodes_apart: bool) -> Tally {
        if key.is_of_threads() {
            let key_of = profile.threads().map(|thread| self.of_thread(thread, key, tells_nodes_apart));
            let key_of: Vec<u32> = key_of.collect();
            let mut tally = count_threads(profile, &key_of);
            let is_state = key.by == GroupBy::Label && key.label == STATE;
            if key.by == GroupBy::Endpoint || !is_state && profile.threads().any(is_awaiting) {
                waits::add_by_thread(&mut tally, profile, &key_of);
            }
            return tally;
        }
        let key_of = self.of_frames(profile, key.by);
        let mut tally = count_frames(profile, |_, leaf| key_of[leaf.0 as usize]);
        waits::add(&mut tally, profile, &key_of);
        tally
    }

    fn of_thread(&mut self, thread: &Thread, key: &Key, tells_nodes_apart: bool) -> u32 {
        let (name, pid, tid) = match key.by {
            GroupBy::Endpoint => {
                let (name, file, line) = endpoint_of(thread);
                let [name, file] = [name, file].map(|text| self.own_texts.insert(text));
                return self.keys.insert(RowKey::Endpoint {
                    name,
                    file,
                    line,
                    is_in_pool: is_in_pool(thread),
                });
            }
            GroupBy::Label => (thread.labels.get(&key.label).map_or(NONE, |value| value), 0, 0),
            GroupBy::Thread => (&*thread.name, thread.pid, thread.tid),
            GroupBy::Process => (&*thread.process_name, thread.pid, 0),
            _ => (&*thread.process_name, 0, 0),
        };
        let node = thread.labels.get(NODE).filter(|_| tells_nodes_apart).map_or("", |node| node);
        let [name, node] = [name, node].map(|text| self.own_texts.insert(text));
        self.keys.insert(RowKey::Other { name, node, pid, tid })
    }

    /// By frame.
    pub(crate) fn of_frames(&mut self, profile: &Profile, by: GroupBy) -> Vec<u32> {
        (0..profile.frames.len() as u32).map(|frame| self.of_frame(profile, FrameId(frame), by)).collect()
    }

    pub(super) fn of_frame(&mut self, profile: &Profile, frame: FrameId, by: GroupBy) -> u32 {
        if !Arc::ptr_eq(&self.texts, &profile.texts) {
            self.texts = profile.texts.clone();
        }
        let frame = profile.frames[frame.0 as usize];
        let function = profile.functions[frame.function.0 as usize];
        let (PackedFunction { name, module, kind, .. }, file) = (function, frame.file.or(function.file));
        self.keys.insert(match by {
            GroupBy::Function => {
                RowKey::Code { name, module, kind, file: function.file, line: function.line }
            }
            GroupBy::Line => RowKey::Code { name, module, kind, file, line: frame.line },
            GroupBy::File if file != TextId::EMPTY => RowKey::Named(file),
            _ if function.kind() == Kind::Marker || module == TextId::EMPTY => RowKey::Named(name),
            GroupBy::File => RowKey::Sourceless { module },
            _ => RowKey::Named(module),
        })
    }

    /// For a row that stands for no frame.
    pub(super) fn of_name(&mut self, name: &str) -> u32 {
        let name = self.own_texts.insert(name);
        self.keys.insert(RowKey::Other { name, node: TextId::EMPTY, pid: 0, tid: 0 })
    }

    pub(crate) fn name(&self, key: usize) -> Cow<'_, str> {
        match self.keys[key] {
            RowKey::Code { name, .. } | RowKey::Named(name) => self.texts.get(name).into(),
            RowKey::Sourceless { module } => format!("[no source: {}]", self.texts.get(module)).into(),
            RowKey::Other { name, .. } | RowKey::Endpoint { name, .. } => self.own_texts.get(name).into(),
        }
    }

    pub(crate) fn identity(&self, key: usize) -> Identity<'_> {
        let (named, text) =
            (Identity { name: self.name(key), ..Identity::default() }, |id| self.texts.get(id));
        match self.keys[key] {
            RowKey::Code { module, file, line, kind, .. } => {
                Identity { module: text(module), file: text(file), line, kind, ..named }
            }
            RowKey::Other { node, pid, tid, .. } => {
                Identity { node: self.own_texts.get(node), pid, tid, ..named }
            }
            RowKey::Endpoint { file, line, is_in_pool, .. } => {
                Identity { file: self.own_texts.get(file), line, is_in_pool, ..named }
            }
            _ => named,
        }
    }

    pub(crate) fn compare(&self, a: usize, b: usize) -> Ordering {
        self.name(a).cmp(&self.name(b)).then_with(|| self.identity(a).cmp(&self.identity(b)))
    }

    /// Without counts.
    pub(crate) fn row(&self, key: usize) -> Row {
        let Identity { name, module, file, line, pid, tid, kind, node, is_in_pool } = self.identity(key);
        let [module, file, node] = [module, file, node].map(String::from);
        Row { name: name.into(), module, file, line, pid, tid, kind, node, is_in_pool, ..Row::default() }
    }
}
