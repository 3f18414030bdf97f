//! Taking turns at work that only one may do at a time.
//!
//! Callers take turns. Of one caller's requests the newest goes first, since the others may be from clients that
//! have stopped. Every second turn goes to its oldest instead, if that has waited long.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use profiler_model::Identity;
use tokio::sync::oneshot;
use tokio::time::Instant;

const LONG_WAIT: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub(super) struct Turns(Arc<Mutex<Queue>>);

#[derive(Default)]
struct Queue {
    is_taken: bool,
    /// The caller whose turn it is comes first.
    callers: Vec<Waiting>,
}

struct Waiting {
    caller: Identity,
    /// Oldest first.
    requests: Vec<(Instant, oneshot::Sender<Turn>)>,
    had_oldest: bool,
}

/// It ends when it is dropped.
pub(super) struct Turn(Option<Turns>);

impl Turns {
    /// `asked` is when the request came.
    pub(super) async fn take(&self, caller: &Identity, asked: Instant) -> Turn {
        let (give, given) = oneshot::channel();
        {
            let mut queue = self.queue();
            let index = queue.callers.iter().position(|other| other.caller == *caller).unwrap_or_else(|| {
                queue.callers.push(Waiting {
                    caller: caller.clone(),
                    requests: Vec::new(),
                    had_oldest: false,
                });
                queue.callers.len() - 1
            });
            let requests = &mut queue.callers[index].requests;
            requests.retain(|(_, give)| !give.is_closed());
            requests.insert(requests.partition_point(|(other, _)| *other <= asked), (asked, give));
            if !queue.is_taken {
                self.give_next(&mut queue);
            }
        }
        given.await.expect("every request gets its turn")
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.0.lock().expect("nothing panics with the lock")
    }

    fn give_next(&self, queue: &mut Queue) {
        queue.is_taken = false;
        while !queue.is_taken
            && let Some(Waiting { requests, had_oldest, .. }) = queue.callers.first_mut()
        {
            let Some((oldest, _)) = requests.first() else {
                queue.callers.remove(0);
                continue;
            };
            *had_oldest = !*had_oldest && oldest.elapsed() >= LONG_WAIT;
            let (_, give) = requests.remove(if *had_oldest { 0 } else { requests.len() - 1 });
            // A turn that nobody waits for must not end, which would take the lock again.
            queue.is_taken = give.send(Turn(Some(self.clone()))).map_err(|mut turn| turn.0 = None).is_ok();
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if let Some(turns) = &self.0 {
            let mut queue = turns.queue();
            queue.callers.rotate_left(1);
            turns.give_next(&mut queue);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The order in which requests of these users get turns of that length, if all come during the first's.
    async fn order(uids: &[u32], length: Duration) -> Vec<usize> {
        let (turns, order) = (Turns::default(), Arc::new(Mutex::new(Vec::new())));
        let mut tasks = tokio::task::JoinSet::new();
        for (index, &uid) in uids.iter().enumerate() {
            let (turns, order) = (turns.clone(), order.clone());
            let request = tasks.spawn(async move {
                let _turn = turns.take(&Identity::User(uid), Instant::now()).await;
                order.lock().unwrap().push(index);
                tokio::time::sleep(length).await;
            });
            tokio::time::sleep(Duration::from_millis(1)).await;
            if uid == GONE {
                request.abort();
            }
        }
        while tasks.join_next().await.is_some() {}
        order.lock().unwrap().clone()
    }

    const GONE: u32 = 9;

    #[tokio::test(start_paused = true)]
    async fn callers_take_turns_and_no_request_waits_for_ever() {
        assert_eq!(order(&[1, 1, 1, 1, GONE, 2, 2], LONG_WAIT / 100).await, [0, 6, 3, 5, 2, 1]);
        assert_eq!(order(&[1; 6], 2 * LONG_WAIT).await, [0, 1, 5, 2, 4, 3]);
    }
}
