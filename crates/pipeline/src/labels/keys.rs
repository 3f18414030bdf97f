//! The keys of one program's attributes in OpenTelemetry's thread context. A sample has only their indexes.

use profiler_model::LateText;
use profiler_model::labels::{Fault, Key};

use super::LabelParser;
use crate::retry::{Retry, unexpected};

/// Datadog's tracers give it to every record. It is new with each request, and says no more than the trace's id.
const IGNORED_KEY: &str = "datadog.local_root_span_id";

#[derive(Clone, Default)]
enum Slot {
    #[default]
    Unused,
    /// A [`Key::Late`] until a worker has answered.
    Usable(Key),
    Refused(Fault),
    Ignored,
    /// The process's list was too short for it.
    Unlisted,
}

#[derive(Default)]
pub(crate) struct AttributeKeys {
    slots: Vec<Slot>,
    /// Whether a sample has had an index without a key since the list was last asked for.
    is_wanted: bool,
    /// The indexes that lacked one then. Any other may be missing only because the list was read too soon.
    asked: Vec<usize>,
    retry: Retry,
}

impl AttributeKeys {
    /// A fork has the keys that were listed before it.
    pub(crate) fn for_child(&self) -> Self {
        let is_listed =
            |slot: &&Slot| !matches!(slot, Slot::Unused | Slot::Unlisted | Slot::Usable(Key::Late(_)));
        Self { slots: self.slots.iter().take_while(is_listed).cloned().collect(), ..Self::default() }
    }

    /// `None` if the attribute is to be passed over.
    pub(super) fn get(&mut self, index: u8) -> Option<Result<&Key, Fault>> {
        let index = usize::from(index);
        if self.slots.len() <= index {
            self.slots.resize(index + 1, Slot::Unused);
        }
        let slot = &mut self.slots[index];
        if matches!(slot, Slot::Unused) {
            *slot = Slot::Usable(Key::Late(LateText::default()));
        }
        self.is_wanted |= matches!(slot, Slot::Usable(Key::Late(_)) | Slot::Unlisted);
        match slot {
            Slot::Usable(key) => Some(Ok(key)),
            Slot::Refused(fault) => Some(Err(*fault)),
            Slot::Unused | Slot::Ignored | Slot::Unlisted => None,
        }
    }

    /// True if the caller is to ask a worker for the list now.
    pub(crate) fn begin_read(&mut self, now_ns: u64) -> bool {
        let begins = self.is_wanted && self.retry.begin(now_ns);
        if begins {
            let is_lacking =
                |index: &usize| matches!(self.slots[*index], Slot::Usable(Key::Late(_)) | Slot::Unlisted);
            (self.asked, self.is_wanted) = ((0..self.slots.len()).filter(is_lacking).collect(), false);
        }
        begins
    }

    /// Whether an answer can be expected soon.
    pub(crate) fn is_awaited(&self) -> bool {
        self.retry.is_asking() && !self.retry.is_failing()
    }

    /// Takes a worker's list, which is empty if the read has failed. While it is too short, it is read ever more seldom.
    pub(crate) fn learn(&mut self, names: &[String], parser: &LabelParser, now_ns: u64) {
        self.slots.resize(self.slots.len().max(names.len()), Slot::Unused);
        for (slot, name) in self.slots.iter_mut().zip(names) {
            let new = match parser.key(name) {
                _ if name == IGNORED_KEY => Slot::Ignored,
                Ok(key) => Slot::Usable(key),
                Err(fault) => Slot::Refused(fault),
            };
            if let (Slot::Usable(Key::Late(late)), Slot::Usable(_)) = (&*slot, &new) {
                late.learn(name);
            }
            *slot = new;
        }
        self.asked.retain(|index| *index >= names.len());
        self.asked.iter().for_each(|index| self.slots[*index] = Slot::Unlisted);
        self.retry.settle((!self.asked.is_empty()).then(unexpected).as_ref(), now_ns);
    }
}
