//! When a query may build its answer, and in how much memory.
//!
//! A query does not know beforehand what it needs. So two at a time try with a part of what their callers may have, which
//! leaves room for a session to begin. One that does not fit is tried again alone, with all, after stalled deliveries have been ended.

use std::time::Duration;

use profiler_model::Identity;
use profiler_model::budget::{Budget, Reservation, fair_room};
use tokio::time::Instant;

use super::delivery::{Deliveries, STALLED_AFTER};
use super::turns::{Turn, Turns};

/// How long a query that needs their memory waits for deliveries that advance.
const PATIENCE: Duration = STALLED_AFTER.saturating_mul(2);
const LOOK_EVERY: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub(super) struct Admission {
    budget: Budget,
    deliveries: Deliveries,
    first: Turns,
    second: Turns,
}

/// What one try at an answer may use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Grant {
    pub(super) bytes: usize,
    /// No more is to be had, so the answer must make do.
    pub(super) is_final: bool,
}

/// A try holds this for as long as it runs, even if its client has gone.
pub(super) struct Permit {
    pub(super) grant: Grant,
    pub(super) reservation: Reservation,
    turn: Turn,
    is_first: bool,
    caller: Identity,
    asked: Instant,
}

impl Permit {
    /// Ends the turn, and keeps the memory for the answer.
    pub(super) fn into_reservation(self) -> Reservation {
        self.reservation
    }
}

impl Admission {
    pub(super) fn new(budget: Budget, deliveries: Deliveries) -> Self {
        Self { budget, deliveries, first: Turns::default(), second: Turns::default() }
    }

    /// What a query gets even where sessions hold all that its caller may have.
    fn least_bytes(&self) -> usize {
        self.budget.callers_bytes() / 48
    }

    /// A little less than one caller may have, so that small answers on their way change no other.
    fn most_bytes(&self) -> usize {
        fair_room(0, self.budget.callers_bytes()) - self.least_bytes()
    }

    /// A turn at the CPU, for work that has its memory already.
    pub(super) async fn turn(&self, caller: &Identity, asked: Instant) -> (Turn, bool) {
        tokio::select! {
            biased;
            turn = self.first.take(caller, asked) => (turn, true),
            turn = self.second.take(caller, asked) => (turn, false),
        }
    }

    pub(super) async fn admit(&self, caller: &Identity) -> Permit {
        let asked = Instant::now();
        let (turn, is_first) = self.turn(caller, asked).await;
        self.permit(turn, is_first, caller.clone(), asked)
    }

    fn permit(&self, turn: Turn, is_first: bool, caller: Identity, asked: Instant) -> Permit {
        let mut reservation = self.budget.reservation(&caller);
        let bytes = reservation.room().min(self.most_bytes() / if is_first { 2 } else { 4 });
        reservation.resize(bytes);
        let grant = Grant { bytes, is_final: false };
        Permit { grant, reservation, turn, is_first, caller, asked }
    }

    /// For a query that did not fit in a grant that was not final.
    pub(super) async fn admit_again(&self, permit: Permit) -> Permit {
        let Permit { mut reservation, turn, is_first, caller, asked, .. } = permit;
        reservation.resize(0);
        let turn = if is_first {
            turn
        } else {
            drop(turn);
            self.first.take(&caller, asked).await
        };
        let is_short = || reservation.room() < self.most_bytes();
        // The query beside this one may hold some, and the next must not take what is freed.
        let _second = if is_short() { Some(self.second.take(&caller, Instant::now()).await) } else { None };
        self.make_room(is_short).await;
        let mut permit = self.permit(turn, true, caller, asked);
        let bytes =
            (permit.grant.bytes + permit.reservation.room()).clamp(self.least_bytes(), self.most_bytes());
        permit.grant = Grant { bytes, is_final: true };
        permit.reservation.resize(permit.grant.bytes);
        permit
    }

    async fn make_room(&self, is_short: impl Fn() -> bool) {
        let deadline = Instant::now() + PATIENCE;
        while is_short() && Instant::now() < deadline {
            let may_free_more = self.deliveries.end_stalled(&is_short);
            // The tasks of those that were ended drop their answers meanwhile.
            tokio::time::sleep(LOOK_EVERY).await;
            if !may_free_more {
                return;
            }
        }
    }
}
