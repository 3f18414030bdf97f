//! The daemon's one budget of memory, and how it is shared.
//!
//! Where several share a part, one may grow only while it holds at most three times what is left. So the one that
//! uses most is refused first, and something is always left for a newcomer.

use std::sync::{Arc, Mutex, MutexGuard};

use foldhash::HashMap;

use crate::caller::Identity;

pub const DEFAULT_BYTES: usize = 512 << 20;

/// How many more bytes one may take that holds `own` of a part with `free` left.
pub fn fair_room(own: usize, free: usize) -> usize {
    (3 * free).saturating_sub(own) / 4
}

/// What is not in one of its parts is for the program itself, its rings and its processes.
#[derive(Clone)]
pub struct Budget {
    total_bytes: usize,
    has_history: bool,
    callers: Arc<Mutex<HashMap<Identity, usize>>>,
}

impl Budget {
    pub fn new(total_bytes: usize) -> Self {
        Self { total_bytes, has_history: true, callers: Arc::default() }
    }

    /// For a daemon that only records. Its callers get history's parts too.
    pub fn without_history(total_bytes: usize) -> Self {
        Self { has_history: false, ..Self::new(total_bytes) }
    }

    /// For the always-on session's interner and open windows.
    pub fn history_bytes(&self) -> usize {
        self.total_bytes / 16 * 3
    }

    /// For closed windows on their way to the disk.
    pub fn unwritten_bytes(&self) -> usize {
        self.total_bytes / 16
    }

    /// For samples that wait for a table.
    pub fn waiting_bytes(&self) -> usize {
        self.total_bytes / 8
    }

    /// For the cache of names, and as much again for the code objects that the kernel has sent.
    pub fn cache_bytes(&self) -> usize {
        self.total_bytes / 16
    }

    /// For sessions, queries, and answers on their way to clients.
    pub fn callers_bytes(&self) -> usize {
        self.total_bytes / 8 * 3
            + if self.has_history { 0 } else { self.history_bytes() + self.unwritten_bytes() }
    }

    /// An empty claim on the callers' part.
    pub fn reservation(&self, owner: &Identity) -> Reservation {
        Reservation { budget: self.clone(), owner: owner.clone(), bytes: 0 }
    }

    fn callers(&self) -> MutexGuard<'_, HashMap<Identity, usize>> {
        self.callers.lock().expect("nothing panics with the lock")
    }
}

/// Memory of the callers' part, which is free again when this is dropped.
pub struct Reservation {
    budget: Budget,
    owner: Identity,
    bytes: usize,
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// How many more bytes its owner may take now.
    pub fn room(&self) -> usize {
        let callers = self.budget.callers();
        let free = self.budget.callers_bytes().saturating_sub(callers.values().sum());
        fair_room(callers.get(&self.owner).copied().unwrap_or(0), free)
    }

    /// It is not refused, so ask for [`Self::room`] before taking the memory.
    pub fn resize(&mut self, bytes: usize) {
        let mut callers = self.budget.callers();
        let held = callers.entry(self.owner.clone()).or_default();
        *held = *held - std::mem::replace(&mut self.bytes, bytes) + bytes;
        callers.retain(|_, held| *held > 0);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(profiler_testing::seeded())]

        #[test]
        fn greedy_callers_stay_within_their_part_and_leave_room(uids in prop::collection::vec(1..3u32, 1..40)) {
            let budget = Budget::new(DEFAULT_BYTES);
            let take_all = |uid| {
                let mut reservation = budget.reservation(&Identity::User(uid));
                reservation.resize(reservation.room());
                reservation
            };
            let held: Vec<Reservation> = uids.into_iter().map(take_all).collect();
            prop_assert!(held.iter().map(Reservation::bytes).sum::<usize>() < budget.callers_bytes());
            prop_assert!(take_all(0).bytes() >= budget.callers_bytes() / 32);
            drop(held);
            prop_assert_eq!(take_all(1).bytes(), budget.callers_bytes() / 4 * 3);
        }
    }
}
