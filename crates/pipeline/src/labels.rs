//! From the bytes that a program has published to its labels, within the limits of one sample. Those of a process over
//! time are the store's.

mod keys;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use foldhash::HashMap;
use profiler_common::labels::LabelsHeader;
use profiler_common::thread_context::ThreadRecord;
use profiler_model::ProgramLabels;
use profiler_model::bytes::Cursor;
use profiler_model::labels::{CUT_MARK, Fault, Key, LabelSet, Pair, Trace, digest, text_of};
use profiler_model::suspended::PublishedLabels;

pub(crate) use self::keys::AttributeKeys;

const MOST_PAIRS: usize = 16;
const LONGEST_KEY_BYTES: usize = 64;
const LONGEST_VALUE_BYTES: usize = 128;
const ELLIPSIS: char = '…';
/// Of the copied bytes whose labels are remembered.
const MOST_CACHED_BYTES: usize = 1 << 20;
/// What an entry takes beside those, roughly.
const CACHED_ENTRY_BYTES: usize = 256;

pub(crate) struct LabelParser {
    reserved_keys: Vec<String>,
    /// By a digest of what they were made from. Most samples repeat an earlier one's.
    cache: HashMap<u64, ProgramLabels>,
    cached_bytes: usize,
}

/// One sample's labels so far.
#[derive(Default)]
struct Draft {
    pairs: Vec<Pair>,
    fault: Option<Fault>,
    trace_id: u128,
    span_id: u64,
}

impl Draft {
    fn note(&mut self, fault: Fault) {
        self.fault.get_or_insert(fault);
    }

    /// A key's last value counts, and an empty one removes it.
    fn set(&mut self, key: Key, value: &str, is_cut: bool) {
        self.pairs.retain(|(other, _)| *other != key);
        if value.is_empty() {
            return;
        }
        if self.pairs.len() == MOST_PAIRS {
            return self.note(Fault::TooManyKeys);
        }
        let value: Arc<str> = if is_cut || value.len() > LONGEST_VALUE_BYTES {
            self.note(Fault::TooLong);
            let end = value.floor_char_boundary(LONGEST_VALUE_BYTES - ELLIPSIS.len_utf8());
            format!("{}{ELLIPSIS}", &value[..end]).into()
        } else {
            value.into()
        };
        self.pairs.push((key, value));
    }

    fn finish(mut self) -> ProgramLabels {
        self.pairs.sort_by(|(a, _), (b, _)| a.name().cmp(&b.name()));
        let trace = trace_of(self.trace_id.to_be_bytes(), self.span_id);
        ProgramLabels { set: LabelSet::new(self.pairs, self.fault), trace }
    }
}

fn trace_of(id: [u8; 16], span: u64) -> Trace {
    if id == [0; 16] { Trace::None } else { Trace::Active { id, span } }
}

fn hex(text: &str, digits: usize) -> Result<u128, Fault> {
    let is_whole = text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    u128::from_str_radix(text, 16).ok().filter(|_| is_whole).ok_or(Fault::Malformed)
}

/// Each attribute of a thread's record: the index of its key, and its value.
fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    let mut rest = Cursor(bytes);
    std::iter::from_fn(move || {
        let [index, length]: [u8; 2] = rest.read()?;
        Some((index, rest.take(length.into())?))
    })
}

impl LabelParser {
    pub(crate) fn new(reserved_keys: Vec<String>) -> Self {
        Self { reserved_keys, cache: HashMap::default(), cached_bytes: 0 }
    }

    /// For what a worker has read of a suspended task.
    pub(crate) fn of_published(&mut self, labels: &PublishedLabels) -> ProgramLabels {
        match labels {
            PublishedLabels::None => ProgramLabels::default(),
            PublishedLabels::Text(text) => self.of_text(text),
            PublishedLabels::Folded => {
                Draft { fault: Some(Fault::TooManyValues), ..Draft::default() }.finish()
            }
        }
    }

    pub(crate) fn of_text(&mut self, text: &str) -> ProgramLabels {
        self.cached(digest(text), text.len(), |parser, draft| parser.add_text(text, draft))
    }

    /// For what the walk of a thread has copied. `keys` are its program's, and learn which are wanted.
    pub(crate) fn of_sample<'a>(
        &mut self,
        sources: impl Iterator<Item = (LabelsHeader, &'a [u8])>,
        keys: &mut AttributeKeys,
    ) -> ProgramLabels {
        let (mut variable, mut trace, mut listed, mut is_cut) = (None, Trace::None, &[][..], false);
        for (header, bytes) in sources {
            let mut rest = Cursor(bytes);
            if header.source == LabelsHeader::CONTEXT_VARIABLE {
                variable = Some((header, bytes));
            } else if let Some(ThreadRecord { trace_id, span_id, .. }) = rest.read() {
                trace = trace_of(trace_id, u64::from_be_bytes(span_id));
                (listed, is_cut) = (rest.0, header.is_cut != 0);
            }
        }
        let of_variable = variable.map(|(header, bytes)| (header.char_width, header.is_cut, bytes));
        let mut identity = digest((of_variable, is_cut));
        for (index, value) in attributes(listed) {
            identity = keys.get(index).map_or(identity, |key| digest((identity, key, value)));
        }
        let copied_bytes = listed.len() + variable.map_or(0, |(_, bytes)| bytes.len());
        let mut labels = self.cached(identity, copied_bytes, |parser, draft| {
            for (index, value) in attributes(listed) {
                match keys.get(index) {
                    Some(Ok(key)) => draft.set(key.clone(), &String::from_utf8_lossy(value), false),
                    Some(Err(fault)) => draft.note(fault),
                    None => {}
                }
            }
            if is_cut {
                draft.note(Fault::TooLong);
            }
            if let Some((header, bytes)) = variable {
                parser.add_text(&text_of(&header, bytes), draft);
            }
        });
        if trace != Trace::None {
            labels.trace = trace;
        }
        labels
    }

    fn cached(&mut self, identity: u64, bytes: usize, fill: impl FnOnce(&Self, &mut Draft)) -> ProgramLabels {
        if let Some(known) = self.cache.get(&identity) {
            return known.clone();
        }
        let mut draft = Draft::default();
        fill(self, &mut draft);
        if self.cached_bytes > MOST_CACHED_BYTES {
            self.cache.clear();
            self.cached_bytes = 0;
        }
        self.cached_bytes += CACHED_ENTRY_BYTES + bytes;
        self.cache.entry(identity).or_insert(draft.finish()).clone()
    }

    fn add_text(&self, text: &str, draft: &mut Draft) {
        if text.ends_with(CUT_MARK) {
            draft.note(Fault::TooLong);
        }
        for piece in text.split(',').map(str::trim).filter(|piece| !piece.is_empty()) {
            if let Err(fault) = self.add_pair(piece, draft) {
                draft.note(fault);
            }
        }
    }

    fn add_pair(&self, piece: &str, draft: &mut Draft) -> Result<(), Fault> {
        let (key, value) = piece.split_once('=').ok_or(Fault::Malformed)?;
        match (key.trim_end(), value.trim_start()) {
            ("trace_id", id) => draft.trace_id = hex(id, 32)?,
            ("span_id", id) => draft.span_id = hex(id, 16)? as u64,
            (key, value) => {
                draft.set(self.key(key)?, value.trim_end_matches(CUT_MARK), value.ends_with(CUT_MARK))
            }
        }
        Ok(())
    }

    fn key(&self, name: &str) -> Result<Key, Fault> {
        let is_well_formed = name.starts_with(|first: char| first.is_ascii_alphabetic())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
        if !is_well_formed {
            Err(Fault::Malformed)
        } else if name.len() > LONGEST_KEY_BYTES {
            Err(Fault::TooLong)
        } else if self.reserved_keys.iter().any(|reserved| reserved.eq_ignore_ascii_case(name)) {
            Err(Fault::ReservedKey)
        } else {
            Ok(Key::Known(name.into()))
        }
    }
}
