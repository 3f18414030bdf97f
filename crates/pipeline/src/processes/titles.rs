//! Reading the titles of processes whose name the kernel may have cut.

use foldhash::{HashMap, HashSet};
use profiler_common::maps::SessionKey;
use profiler_model::inspection::ProcessText;
use profiler_model::time::{MILLISECOND, SECOND};
use profiler_model::{Pid, ProcessName};

use super::Processes;
use crate::protocol::Lookup;
use crate::round::Round;

/// Between two reads of one process. Some set a title for each request.
const RECORDING_REST_NS: u64 = 20 * MILLISECOND;
const HISTORY_REST_NS: u64 = SECOND;
/// Nothing waits for a read that has taken longer.
const SLOWEST_READ_NS: u64 = 5 * SECOND;

#[derive(Default)]
pub(super) struct Titles {
    pub(super) wanted: HashSet<Pid>,
    /// Each with the name that it had when the read began, and that time.
    reading: HashMap<Pid, (ProcessName, u64)>,
}

impl Processes {
    pub(super) fn ask_for_titles(&mut self, is_hurried: bool, round: &mut Round) {
        let now_ns = round.now.ns;
        for pid in std::mem::take(&mut self.titles.wanted) {
            let is_recorded = self.is_in_recording(pid);
            let Some(process) = self.all.get_mut(&pid).filter(|process| process.lacks_title()) else {
                continue;
            };
            let due_ns =
                process.title_read_ns + if is_recorded { RECORDING_REST_NS } else { HISTORY_REST_NS };
            if self.titles.reading.contains_key(&pid) || now_ns < due_ns && !is_hurried {
                self.titles.wanted.insert(pid);
                if is_recorded && now_ns < due_ns {
                    round.wake_at(due_ns);
                }
                continue;
            }
            (process.may_have_title, process.title_read_ns) = (false, now_ns);
            self.titles.reading.insert(pid, (process.name.clone(), now_ns));
            round.look_up(Lookup::Title(pid));
        }
    }

    /// Every event until now must have been applied: after a rename or an exec, the bytes may be of either name.
    pub(crate) fn title_read(&mut self, pid: Pid, bytes: Option<Vec<u8>>) {
        let Some(((name, _), bytes)) = self.titles.reading.remove(&pid).zip(bytes) else { return };
        if !self.is_blind && self.all.get(&pid).is_some_and(|process| process.name == name) {
            let comm = name.comm().into();
            self.scripts.add(name, None, ProcessText::Title { comm, bytes });
        }
    }

    pub(super) fn awaits_titles(&self, key: SessionKey, time_ns: u64, now_ns: u64) -> bool {
        let Titles { wanted, reading } = &self.titles;
        // This round asks for those.
        let unasked = wanted.iter().filter(|pid| now_ns == time_ns && !reading.contains_key(pid));
        let is_awaited = |since_ns: u64| since_ns <= time_ns && now_ns < since_ns + SLOWEST_READ_NS;
        let asked = reading.iter().filter(|(_, (_, since_ns))| is_awaited(*since_ns)).map(|(pid, _)| pid);
        unasked.chain(asked).any(|pid| self.sessions_of(*pid).any(|other| other == key))
    }
}
