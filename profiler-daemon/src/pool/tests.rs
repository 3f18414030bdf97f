use std::sync::mpsc::{Receiver, Sender, channel};

use proptest::prelude::*;
use proptest::sample::Index;

use super::*;

const NEVER: Duration = Duration::from_secs(3600);
const QUICK: Settings = Settings {
    name: "test",
    priority: Priority::Usual,
    patience: Duration::from_millis(1),
    most_threads: 8,
    most_in_group: 2,
    most_stuck: 0,
    idle_limit: IDLE_LIMIT,
    tick: NEVER,
};

fn next<T>(receiver: &Receiver<T>) -> T {
    receiver.recv_timeout(Duration::from_secs(60)).unwrap()
}

/// Queues a job that tells of its start, and then hangs until the result is dropped.
fn hang(pool: &Pool<u32, ()>, claims: Claims<u32>, started: &Sender<u32>, name: u32) -> Sender<()> {
    let ((release, stuck), started) = (channel::<()>(), started.clone());
    pool.queue(claims, move |()| {
        let _ = started.send(name);
        let _ = stuck.recv();
    });
    release
}

#[test]
fn a_job_that_never_ends_holds_up_no_other() {
    let (pool, (started, starts)) = (Pool::new(QUICK).unwrap(), channel());
    let _held = [1, 2].map(|name| hang(&pool, Claims::NONE, &started, name));
    pool.start();
    assert_eq!(next(&starts) + next(&starts), 3);
}

#[test]
fn a_hung_key_or_group_takes_only_its_share_of_the_threads() {
    let (pool, (started, starts)) = (Pool::new(Settings { most_threads: 4, ..QUICK }).unwrap(), channel());
    let of_key: Vec<_> = (0..20).map(|_| hang(&pool, Claims::key(0), &started, 1)).collect();
    let of_group: Vec<_> =
        (1..=20).map(|key| hang(&pool, Claims::key(key).in_group(7), &started, 2)).collect();
    let _other = hang(&pool, Claims::key(99).in_group(8), &started, 3);
    pool.start();
    let mut names = [(); 4].map(|()| next(&starts));
    names.sort_unstable();
    assert_eq!(names, [1, 2, 2, 3]);

    drop((of_key, of_group));
    assert_eq!((0..19 + 18).map(|_| next(&starts)).sum::<u32>(), 19 + 18 * 2);
}

#[test]
fn one_thread_does_a_batch_in_order_and_announces_it_once() {
    let (told, news) = channel();
    let announced = told.clone();
    let announce = move || announced.send(None).unwrap();
    let pool = Pool::<u32, u32>::announcing(Settings { patience: NEVER, ..QUICK }, announce).unwrap();
    for batch in [0..50, 50..100] {
        for number in batch.clone() {
            let told = told.clone();
            pool.queue(Claims::key(number % 3), move |done| {
                told.send(Some((number, *done))).unwrap();
                *done += 1;
            });
        }
        pool.start();
        batch.for_each(|number| assert_eq!(next(&news), Some((number, number))));
        assert_eq!(next(&news), None);
    }
}

#[test]
fn a_job_that_never_ends_does_not_keep_an_earlier_one_from_being_announced() {
    let ((announced, announcements), (started, _starts)) = (channel(), channel());
    let announce = move || announced.send(()).unwrap_or(());
    let pool = Pool::announcing(Settings { most_threads: 1, ..QUICK }, announce).unwrap();
    pool.queue(Claims::NONE, |()| {});
    let _held = hang(&pool, Claims::NONE, &started, 0);
    pool.start();
    assert_eq!(announcements.recv_timeout(Duration::from_secs(60)), Ok(()));
}

#[test]
fn stuck_jobs_make_way_up_to_a_total_and_those_that_get_no_thread_are_dropped() {
    let settings = Settings { most_threads: 1, most_stuck: 2, tick: Duration::from_millis(1), ..QUICK };
    let (pool, (started, starts)) = (Pool::new(settings).unwrap(), channel());
    let _held = [1, 2, 3].map(|name| hang(&pool, Claims::key(name).in_group(7), &started, name));
    pool.start();
    assert_eq!(next(&starts) + next(&starts) + next(&starts), 6);

    let (told, news) = channel();
    let ran = told.clone();
    pool.run_or_give_up(
        Claims::NONE,
        move |(), _| ran.send("ran").unwrap(),
        move || told.send("stalled").unwrap(),
    );
    assert_eq!(next(&news), "stalled");
    assert_eq!(
        news.recv_timeout(Duration::from_secs(60)),
        Err(std::sync::mpsc::RecvTimeoutError::Disconnected)
    );
}

proptest! {
    #![proptest_config(profiler_testing::seeded())]

    #[test]
    fn every_job_runs_once_as_soon_as_its_claims_allow(
        steps in prop::collection::vec((prop::option::of(0..4u32), prop::option::of(0..2u64), any::<Option<Index>>()), 0..60),
    ) {
        let allows = |running: &[Claims<u32>], new: &Claims<u32>| {
            running.iter().all(|other| new.key.is_none() || other.key != new.key)
                && running.iter().filter(|other| new.group.is_some() && other.group == new.group).count() < 2
        };
        let (mut queue, mut running, mut waiting) = (Queue::new(2), Vec::new(), std::collections::BTreeMap::new());
        let mut steps = steps.into_iter().enumerate();
        loop {
            let ending = match steps.next() {
                Some((number, (key, group, ending))) => {
                    waiting.insert(number, Claims { key, group, is_retry: false });
                    queue.push(Claims { key, group, is_retry: false }, number);
                    ending.filter(|_| !running.is_empty()).map(|ending| ending.index(running.len()))
                }
                None if running.is_empty() => break,
                None => Some(0),
            };
            ending.into_iter().for_each(|index| queue.release(running.remove(index), false));
            while let Some((claims, number)) = queue.take() {
                prop_assert!(waiting.remove(&number).is_some() && allows(&running, &claims));
                running.push(claims);
            }
            prop_assert!(waiting.values().all(|claims| !allows(&running, claims)));
        }
        prop_assert!(waiting.is_empty());
    }
}
