//! Clients that stop in the middle of a profile.

use std::time::{Duration, Instant};

use profiler_proto::v1::profiler_client::ProfilerClient;
use profiler_proto::v1::{GetProfileRequest, ProfileChunk};
use profiler_tests::{Daemon, Scratch, Source, stdout};
use tokio::runtime::Runtime;
use tokio::sync::mpsc;
use tonic::Status;
use tonic::transport::Endpoint;

use super::support::{DEFAULT_BUDGET_MIB, Target, assert_peak_is_within, daemon_on, profctl_within};

/// What the daemon may send before a client has read it. It is the least that HTTP/2 starts with.
const WINDOW_BYTES: u32 = 65_535;

/// It has asked for all of history, and does nothing but in its methods: not even answer a ping.
struct StoppedClient {
    runtime: Runtime,
    chunks: mpsc::Receiver<Result<ProfileChunk, Status>>,
}

impl StoppedClient {
    fn ask(daemon: &Daemon) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let endpoint = Endpoint::from_shared(format!("unix://{}", daemon.socket)).unwrap();
        let channel = runtime.block_on(endpoint.initial_stream_window_size(WINDOW_BYTES).connect()).unwrap();
        let mut client = ProfilerClient::new(channel).max_decoding_message_size(usize::MAX);
        let (sender, chunks) = mpsc::channel(1);
        runtime.spawn(async move {
            let mut stream = match client.get_profile(GetProfileRequest::default()).await {
                Ok(answer) => answer.into_inner(),
                Err(status) => return sender.send(Err(status)).await,
            };
            while let Some(chunk) = stream.message().await.transpose() {
                sender.send(chunk).await?;
            }
            Ok(())
        });
        Self { runtime, chunks }
    }

    /// Runs until the answer has begun, or for that long.
    fn begin(&mut self, patience: Duration) -> bool {
        let has_begun = async {
            while self.chunks.is_empty() {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        self.runtime.block_on(async { tokio::time::timeout(patience, has_begun).await.is_ok() })
    }

    /// The samples of the whole profile.
    fn finish(mut self) -> Result<u64, Status> {
        let mut samples = 0;
        while let Some(chunk) = self.runtime.block_on(self.chunks.recv()) {
            samples += chunk?.samples.iter().map(|sample| sample.count).sum::<u64>();
        }
        Ok(samples)
    }
}

#[test]
fn stopped_clients_hold_up_no_other_query() {
    let (scratch, mut target) = (Scratch::default(), Target::new());
    let daemon = daemon_on(&[&target], &["--frequency=997"]);
    // A sample takes 4 KB on its way to a client.
    target.start(&[&*scratch.compile("random_stacks.c", "random_stacks", &[]), "4000", "100"]);
    target.run_for(3.0);
    target.stop();
    let samples = daemon.table(&[]).samples;
    let answers = |seconds| {
        [["--limit=5", "--by=function"], ["--format=folded", "--by=function"]].map(|options| {
            let text = stdout(profctl_within(seconds, &daemon).arg("query").args(options));
            // The table's heading has the span, which moves on.
            let is_row = |line: &&str| ["left", "right", "descend"].iter().any(|name| line.contains(name));
            let mut rows: Vec<String> = text.lines().filter(is_row).map(String::from).collect();
            rows.sort();
            rows
        })
    };
    let expected = answers(120);
    assert!(!expected[0].is_empty() && expected[1].len() > 1500, "the profile is too small to hold a client");

    let mut clients = vec![StoppedClient::ask(&daemon)];
    assert!(clients[0].begin(Duration::from_secs(120)));
    for count in [4, 12] {
        while clients.len() < count {
            // The daemon may make it wait for memory that the others hold.
            clients.push_mut(StoppedClient::ask(&daemon)).begin(Duration::from_millis(500));
        }
        let asked = Instant::now();
        // Half the time after which the daemon gives a client up.
        assert!(answers(15) == expected, "another answer beside {count} clients");
        println!("beside {count} clients, two queries took {:?}", asked.elapsed());
    }
    assert_peak_is_within(DEFAULT_BUDGET_MIB, &daemon);
    for client in clients {
        // It may have been given up, but then it is told so.
        match client.finish() {
            Ok(received) => assert_eq!(received, samples),
            Err(status) => assert!(status.message().contains("too slow"), "{status}"),
        }
    }
}
