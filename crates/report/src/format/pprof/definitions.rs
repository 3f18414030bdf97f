//! All of a file but its samples, packed: there may be millions of strings, functions and locations.

use foldhash::HashMap;
use profiler_proto::pprof::{self, Function, Location};
use prost::Message;

use super::fields::{self, Field, Stop};
use super::{COMMENTS, FUNCTIONS, LOCATIONS, SAMPLES, STRINGS};
use crate::format::budget::{Budget, RECORD_BYTES};
use crate::texts::{TextId, Texts};

/// Roughly the memory of a string, a function, a location or one of its lines, here and in the profile.
const PACKED_BYTES: usize = 96;
/// The same for any other field, and the most for each of its bytes.
const FIELD_BYTES: usize = 256;
const DECODED_BYTES: usize = 12;

/// Items by their ids, which most tools count from 1. Of two with one id, the later holds.
pub(super) struct ById<T> {
    in_turn: Vec<T>,
    others: HashMap<u64, T>,
}

impl<T> Default for ById<T> {
    fn default() -> Self {
        Self { in_turn: Vec::new(), others: HashMap::default() }
    }
}

impl<T> ById<T> {
    pub(super) fn insert(&mut self, id: u64, item: T) {
        match id.wrapping_sub(1) as usize {
            index if index < self.in_turn.len() => self.in_turn[index] = item,
            index if index == self.in_turn.len() => self.in_turn.push(item),
            _ => drop(self.others.insert(id, item)),
        }
    }

    pub(super) fn get(&self, id: u64) -> Option<&T> {
        self.in_turn.get(id.wrapping_sub(1) as usize).or_else(|| self.others.get(&id))
    }
}

/// Its texts are indexes of the file's strings.
#[derive(Clone, Copy)]
pub(super) struct FileFunction {
    pub(super) name: u32,
    pub(super) file: u32,
    pub(super) home_file: u32,
    pub(super) line: u32,
    pub(super) kind: i32,
    pub(super) plumbing: bool,
}

pub(super) struct FileLocation {
    pub(super) id: u64,
    pub(super) mapping: u64,
    /// How many of [`Definitions::lines`] are its own. One that has none has an address.
    pub(super) lines: u32,
}

#[derive(Default)]
pub(super) struct Definitions {
    /// The fields that a file has few of.
    pub(super) header: pprof::Profile,
    pub(super) texts: Texts,
    pub(super) strings: Vec<TextId>,
    pub(super) functions: ById<FileFunction>,
    pub(super) locations: Vec<FileLocation>,
    /// A function and a line for each frame of those, from the outermost of a location's inlined calls.
    pub(super) lines: Vec<(u64, u32)>,
    pub(super) addresses: Vec<u64>,
    pub(super) samples: usize,
}

/// Some tools write -1 for a line or an id that they do not know.
pub(super) fn known(number: i64) -> u32 {
    number.try_into().unwrap_or(0)
}

impl Definitions {
    pub(super) fn read(bytes: &[u8], budget: &Budget) -> Result<Self, Stop> {
        let (mut all, mut location) = (Self::default(), Location::default());
        fields::take_while(bytes, |field| all.add(field, &mut location, budget).map(|()| true))?;
        Ok(all)
    }

    /// `location` is scratch.
    fn add(&mut self, field: Field, location: &mut Location, budget: &Budget) -> Result<(), Stop> {
        match field.number {
            SAMPLES | COMMENTS => {
                budget.spend(RECORD_BYTES)?;
                self.samples += usize::from(field.number == SAMPLES);
            }
            STRINGS => {
                budget.spend(PACKED_BYTES + field.whole.len())?;
                let bytes = field.bytes()?;
                // The lossy way is far slower.
                let text = str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Into::into);
                self.strings.push(self.texts.insert(&text));
            }
            FUNCTIONS => {
                budget.spend(PACKED_BYTES + field.whole.len())?;
                let Function { id, name, file, start_line, kind, plumbing, home_file } =
                    Function::decode(field.bytes()?)?;
                let [name, file, home_file] =
                    [name, file, home_file].map(|index| index.try_into().unwrap_or(u32::MAX));
                self.functions.insert(
                    id,
                    FileFunction { name, file, home_file, line: known(start_line), kind, plumbing },
                );
            }
            LOCATIONS => {
                location.clear();
                location.merge(field.bytes()?)?;
                let Location { id, mapping, address, ref lines } = *location;
                budget.spend(PACKED_BYTES * lines.len().max(1) + field.whole.len())?;
                self.locations.push(FileLocation { id, mapping, lines: lines.len() as u32 });
                self.lines.extend(lines.iter().rev().map(|line| (line.function, known(line.line))));
                self.addresses.extend(lines.is_empty().then_some(address));
            }
            _ => {
                budget.spend(FIELD_BYTES + DECODED_BYTES * field.whole.len())?;
                self.header.merge(field.whole)?;
            }
        }
        Ok(())
    }
}
