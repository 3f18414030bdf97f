//! The labels that a program has published for a sample.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::{Arc, LazyLock};

use foldhash::quality::RandomState;
use profiler_common::labels::LabelsHeader;

use crate::bytes::decode_code_points;
use crate::late_text::LateText;

/// Stands for the values that a limit has folded.
pub const OTHER: &str = "[other]";
/// Ends a text of labels that was too long to be copied whole. Unicode keeps it out of interchange.
pub const CUT_MARK: char = '\u{ffff}';
/// What a label takes in a profile, apart from its text.
const PAIR_BYTES: usize = 96;

/// Why a sample lacks some of what its program published.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fault {
    Malformed,
    ReservedKey,
    TooLong,
    TooManyKeys,
    TooManyValues,
    TooManyTraces,
}

impl Fault {
    pub fn name(self) -> &'static str {
        match self {
            Self::Malformed => "malformed",
            Self::ReservedKey => "reserved_key",
            Self::TooLong => "too_long",
            Self::TooManyKeys => "too_many_keys",
            Self::TooManyValues => "too_many_values",
            Self::TooManyTraces => "too_many_traces",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    Known(Arc<str>),
    /// Of an attribute of OpenTelemetry's, while its process's list of keys is being read. It may never be learnt.
    Late(LateText),
}

impl Key {
    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Known(name) => Some(name),
            Self::Late(name) => name.get(),
        }
    }
}

pub type Pair = (Key, Arc<str>);

#[derive(Debug, PartialEq, Eq)]
pub struct LabelSet {
    digest: u64,
    pairs: Vec<Pair>,
    fault: Option<Fault>,
}

/// The same throughout a run, and unknown to programs.
pub fn digest(value: impl Hash) -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);
    HASHER.hash_one(value)
}

impl LabelSet {
    /// `None` if it would say nothing.
    pub fn new(pairs: Vec<Pair>, fault: Option<Fault>) -> Option<Arc<Self>> {
        let is_blank = pairs.is_empty() && fault.is_none();
        (!is_blank).then(|| Arc::new(Self { digest: digest((&pairs, fault)), pairs, fault }))
    }

    pub fn pairs(&self) -> &[Pair] {
        &self.pairs
    }

    /// The first that was met.
    pub fn fault(&self) -> Option<Fault> {
        self.fault
    }

    pub fn digest(&self) -> u64 {
        self.digest
    }
}

impl Hash for LabelSet {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.digest);
    }
}

/// OpenTelemetry's. It changes with each request, so it is kept out of the [`LabelSet`] that requests share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Trace {
    #[default]
    None,
    /// `span` is zero if it is unknown.
    Active { id: [u8; 16], span: u64 },
    /// One whose id was not kept.
    Folded,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ProgramLabels {
    pub set: Option<Arc<LabelSet>>,
    pub trace: Trace,
}

impl ProgramLabels {
    pub fn named_pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        let pairs = self.set.iter().flat_map(|set| &set.pairs);
        pairs.filter_map(|(key, value)| Some((key.name()?, &**value)))
    }

    pub fn fault(&self) -> Option<Fault> {
        let of_set = self.set.as_ref().and_then(|set| set.fault);
        of_set.or((self.trace == Trace::Folded).then_some(Fault::TooManyTraces))
    }

    /// What they take in a profile.
    pub fn bytes(&self) -> usize {
        let of_pairs = self.named_pairs().map(|(key, value)| PAIR_BYTES + 2 * key.len() + value.len());
        of_pairs.sum::<usize>() + if self.trace == Trace::None { 0 } else { 3 * PAIR_BYTES }
    }
}

/// The value of `profilerd.labels`, from what was copied of it. Anything but a `str` gives a malformed text.
pub fn text_of(header: &LabelsHeader, bytes: &[u8]) -> String {
    let text = decode_code_points(bytes, header.char_width as u16);
    let mut text = text.unwrap_or_else(|| char::REPLACEMENT_CHARACTER.into());
    text.extend((header.is_cut != 0).then_some(CUT_MARK));
    text
}
