//! bench-fleet [HOSTS]: an hour of simulated hosts, in two real shards.

use std::time::{Duration, Instant};

use clap::Parser;
use profiler_export::{Access, Encoded, Writer};
use profiler_history::{Cursor, Position, StoredWindow, Sum};
use profiler_report::Profile;
use profiler_tests::simulated::{SECOND, date, now_s, programs, random, window};
use profiler_tests::{Shards, Source, stdout};

/// Hosts of one role run the same services, and replay the same hour.
const ROLES: usize = 10;
const SERVICES_EACH: usize = 5;
const BUSY_CPUS: usize = 1;
const WINDOWS: i64 = 720;

#[derive(Parser)]
struct Arguments {
    #[arg(default_value_t = 1000)]
    hosts: usize,
    #[command(flatten)]
    access: Access,
}

fn main() {
    let Arguments { hosts, mut access } = Arguments::parse();
    access.clickhouse_cluster = Some("fleet".into());
    let (programs, shards, mut random) = (programs("4"), Shards::start(), random());
    let (hour, loading) = ((now_s() / 3600 - 2) * 3600, Instant::now());
    for role in 0..ROLES {
        let (services, mut sum) = (role * SERVICES_EACH..(role + 1) * SERVICES_EACH, Profile::default());
        let mut encoded: Vec<Encoded> = (0..WINDOWS)
            .map(|index| {
                window(&programs, services.clone(), BUSY_CPUS, (hour + 5 * index) * SECOND, &mut random)
            })
            .inspect(|window| sum.merge(window))
            .map(|window| Encoded::of(&window))
            .collect();
        encoded.push(Encoded::of(&sum));
        let mut writers = [0, 1].map(|shard| {
            let mut writer =
                Writer::new(&[shards.at(shard).0], &access, Duration::from_secs(1 << 20), "").unwrap();
            let mut cursor = Cursor::default();
            writer.prepare(&mut cursor).map(|()| (writer, cursor)).unwrap()
        });
        for (index, host) in (role..hosts).step_by(ROLES).enumerate() {
            let threads = encoded.iter_mut().flat_map(|window| &mut window.threads);
            threads.for_each(|thread| _ = thread.labels.insert("node".into(), format!("host-{host}")));
            let stored = (1..=WINDOWS + 1).map(|id| StoredWindow {
                origin: host.to_string(),
                position: Position { file: 1, id },
                is_late: false,
                sum: (id > WINDOWS).then_some(Sum { first: 1, last: WINDOWS, stands_alone: false }),
                profile: Profile::default(),
            });
            let stored: Vec<StoredWindow> = stored.collect();
            let (writer, cursor) = &mut writers[index % 2];
            writer.write(stored.iter().zip(&encoded), cursor).unwrap();
        }
    }
    println!("{hosts} hosts loaded in {:.0?}", loading.elapsed());

    let sum_of = |statement: &str| {
        (0..2).map(|shard| shards.at(shard).sql(statement).parse::<f64>().unwrap()).sum::<f64>()
    };
    while sum_of("SELECT count() FROM system.merges") > 0.0 {
        std::thread::sleep(Duration::from_secs(1));
    }
    let megabytes = |tables: &str| {
        sum_of(&format!("SELECT sum(bytes_on_disk) FROM system.parts WHERE active AND table IN ({tables})"))
            / 1e6
    };
    println!(
        "{:.1} MB a host-day, and {:.0} MB a week for the stacks, frames and threads of all",
        megabytes("'samples', 'windows'") * 24.0 / hosts as f64,
        megabytes("'stacks', 'frames', 'threads'")
    );
    for (what, since, options) in [
        ("top 25 of the hour, from its sums", hour, &[][..]),
        ("top 25 of all but its first window, from windows", hour + 5, &[]),
        ("top 25 of five minutes", hour + 3300, &[]),
        ("one service, from windows", hour + 5, &["--unit=s0"]),
        ("--by node, from windows", hour + 5, &["--by=node"]),
    ] {
        let mut times = [(); 3].map(|()| {
            let (start, span) =
                (Instant::now(), ["--since".into(), date(since), "--until".into(), date(hour + 3600)]);
            (stdout(shards.at(0).query().args(span).args(options)), start.elapsed())
        });
        times.sort_by_key(|(_, time)| *time);
        println!("{what}: {:.2?} (median of 3) for {}", times[1].1, times[1].0.lines().next().unwrap());
    }
}
