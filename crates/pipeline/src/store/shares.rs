//! How much of a store's memory each process may take. The one that takes most loses detail first, and keeps its time.

use foldhash::HashMap;
use profiler_model::Pid;
use profiler_model::budget::fair_room;

/// What each sample of a process lets it add to history: some 85 new stacks, or 8 new functions. Without such a pace,
/// one process would end a file every few seconds, and push all others' history off the disk.
const BYTES_FOR_SAMPLE: isize = 4096;
/// For the markers of processes that are new to a store that is full.
const OVERDRAFT_BYTES: usize = 4 << 20;

/// What a process's next sample may add. Each level has the losses of those before it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Detail {
    Full,
    /// Its slices of time are longer.
    Coarse,
    /// A new stack becomes a marker and its leaf.
    Folded,
    /// Every stack becomes a marker, and its threads become one.
    Bare,
    /// Its samples are lost.
    None,
}

pub(super) enum Shares {
    /// History goes on for ever, so each process has credit, which its samples earn.
    Paced { credits: HashMap<Pid, isize>, most_credit: isize },
    /// A recording has what its owner's reservation leaves it.
    Bounded { used: HashMap<Pid, usize>, limit_bytes: usize },
}

impl Shares {
    pub(super) fn paced(budget_bytes: usize) -> Self {
        Self::Paced { credits: HashMap::default(), most_credit: budget_bytes as isize / 6 }
    }

    pub(super) fn bounded() -> Self {
        Self::Bounded { used: HashMap::default(), limit_bytes: 0 }
    }

    /// `unnamed_bytes` are those of the process's samples that wait for names, and `total_bytes` the whole store's.
    pub(super) fn detail(&self, pid: Pid, unnamed_bytes: usize, total_bytes: usize) -> Detail {
        match self {
            Self::Paced { credits, most_credit } => {
                let credit = credits.get(&pid).unwrap_or(most_credit) - unnamed_bytes as isize;
                if credit <= 0 { Detail::Folded } else { Detail::Full }
            }
            Self::Bounded { used, limit_bytes } => {
                let (own, free) =
                    (used.get(&pid).unwrap_or(&0) + unnamed_bytes, limit_bytes.saturating_sub(total_bytes));
                match fair_room(own, free) {
                    _ if total_bytes > limit_bytes + OVERDRAFT_BYTES => Detail::None,
                    // Rows of stacks that are known go on growing, and get half of what is left.
                    _ if fair_room(own, 2 * free) == 0 => Detail::Bare,
                    0 => Detail::Folded,
                    room if room < own => Detail::Coarse,
                    _ => Detail::Full,
                }
            }
        }
    }

    /// The process has added `bytes`, with so many new samples.
    pub(super) fn charge(&mut self, pid: Pid, bytes: usize, samples: usize) {
        match self {
            Self::Paced { credits, most_credit } => {
                let change = samples as isize * BYTES_FOR_SAMPLE - bytes as isize;
                if change < 0 || !credits.is_empty() {
                    let credit = credits.get(&pid).unwrap_or(most_credit) + change;
                    if credit < *most_credit {
                        credits.insert(pid, credit)
                    } else {
                        credits.remove(&pid)
                    };
                }
            }
            Self::Bounded { used, .. } if bytes > 0 => *used.entry(pid).or_default() += bytes,
            Self::Bounded { .. } => {}
        }
    }

    /// Once in each window, so that processes that have gone are forgotten.
    pub(super) fn pass_time(&mut self) {
        if let Self::Paced { credits, most_credit } = self {
            credits.retain(|_, credit| {
                *credit += 16 * BYTES_FOR_SAMPLE;
                credit < most_credit
            });
        }
    }
}
