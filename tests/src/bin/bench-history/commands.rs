//! Every command, request of the page and call of the API, on any input.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::process::Command;

use profiler_proto::v1::profiler_client::ProfilerClient;
use profiler_proto::v1::{GetProfileRequest, GetTableRequest, GetTimelineRequest};
use profiler_tests::simulated::{SECOND, date, now_s};
use profiler_tests::{Background, Daemon, Page, Scratch, profctl, stdout};
use serde_json::{Value, json};

use crate::meter::{Cost, row};

const FORMATS: [&str; 11] = [
    "json",
    "csv",
    "folded",
    "pprof",
    "flamegraph",
    "speedscope",
    "firefox",
    "pstats",
    "callgrind",
    "tachyon",
    "statprof",
];
const KEYS: [&str; 8] = ["function", "line", "file", "module", "process", "thread", "comm", "unit"];

/// A daemon on a copy of some history. It samples nothing but a sleeping process.
pub(crate) struct Server {
    pub(crate) daemon: Daemon,
    _idle: Background,
    _copy: Scratch,
}

impl Server {
    pub(crate) fn on(history: &str) -> Self {
        let (idle, copy) = (Background::spawn(Command::new("sleep").arg("infinity")), Scratch::default());
        stdout(Command::new("cp").args(["-r", history, &copy.path("history")]));
        let daemon = Daemon::on(&idle.pid(), &["--data-dir", &copy.path("history"), "--max-disk=100GiB"]);
        Self { daemon, _idle: idle, _copy: copy }
    }
}

pub(crate) enum Input<'a> {
    /// The second is for comparisons.
    Files([String; 2]),
    /// In Unix seconds. Comparisons are between its halves.
    History(&'a Daemon, Range<i64>),
}

impl Input<'_> {
    fn daemon_pid(&self) -> Option<String> {
        if let Self::History(daemon, _) = self { Some(daemon.process.pid()) } else { None }
    }

    fn profctl(&self, subcommand: &str) -> Command {
        let mut command = if let Self::History(daemon, _) = self { daemon.profctl() } else { profctl() };
        command.arg(subcommand);
        command
    }

    /// `options` has spaces between them.
    fn cost(&self, command: &mut Command, options: &str) -> Cost {
        Cost::of_command(command.args(options.split_whitespace()), None, self.daemon_pid().as_deref())
    }

    pub(crate) fn query(&self, options: &str) -> Cost {
        let source = match self {
            Self::Files([file, _]) => ["--input".into(), file.clone()],
            Self::History(_, span) => {
                [format!("--since={}", date(span.start)), format!("--until={}", date(span.end))]
            }
        };
        self.cost(self.profctl("query").args(source), options)
    }

    fn diff(&self, options: &str) -> Cost {
        let sides = match self {
            Self::Files(files) => files.clone(),
            Self::History(_, span) => {
                halves(span).map(|half| format!("{}..{}", date(half.start), date(half.end)))
            }
        };
        self.cost(self.profctl("diff").args(sides), options)
    }

    /// Opens the page anew, makes the requests `before`, and measures the next.
    fn page(&self, before: &[Value], path: &str, mut question: Value) -> Cost {
        let mut ui = self.profctl("ui");
        if let Self::Files([file, _]) = self {
            ui.args(["--input", file]);
        }
        let page = Page::serve(&mut ui);
        let with_span = |question: &mut Value| {
            let Self::History(_, span) = self else { return };
            let ms = |span: &Range<i64>| json!([span.start * 1000, span.end * 1000]);
            let [first, second] = halves(span);
            question["span"] = ms(if question["base"].is_null() { span } else { &second });
            question.get_mut("base").into_iter().for_each(|base| *base = ms(&first));
        };
        for mut question in before.iter().cloned() {
            with_span(&mut question);
            post(&page, "view", &question);
        }
        with_span(&mut question);
        Cost::of_request(Some(&page.pid()), self.daemon_pid().as_deref(), || post(&page, path, &question))
    }
}

fn halves(span: &Range<i64>) -> [Range<i64>; 2] {
    let middle = span.start.midpoint(span.end);
    [span.start..middle, middle..span.end]
}

fn post(page: &Page, path: &str, question: &Value) -> Option<Vec<u8>> {
    let ((host, token), body) =
        (page.address.strip_prefix("http://")?.split_once('/')?, question.to_string());
    let head = format!("Host: {host}\r\nContent-Type: application/json\r\nContent-Length: {}", body.len());
    let (mut stream, mut answer) = (TcpStream::connect(host).unwrap(), String::new());
    stream.write_all(format!("POST /{token}{path} HTTP/1.0\r\n{head}\r\n\r\n{body}").as_bytes()).unwrap();
    stream.read_to_string(&mut answer).unwrap();
    answer.split_once("\r\n\r\n").filter(|(head, _)| head.contains(" 200 ")).map(|(_, body)| body.into())
}

/// `function` is a name that the inputs have.
pub(crate) fn of_any_input(inputs: &[Input], function: &str) {
    let of_function =
        ["callers", "callees", "source", "focus", "ignore"].map(|option| format!("--{option}={function}"));
    let others =
        ["--tree", "--frames=all", "--frames=managed", "--sort=cumul", "--sort=name"].map(String::from);
    let keys = KEYS.map(|key| format!("--by={key}"));
    for options in keys
        .into_iter()
        .chain(others)
        .chain(of_function)
        .chain(FORMATS.map(|name| format!("--format={name}")))
    {
        row(&format!("query {options}"), inputs, |input| input.query(&options));
    }
    for options in ["--format=table", "--sort=cumul", "--by=line", "--format=json", "--format=flamegraph"] {
        row(&format!("diff {options}"), inputs, |input| input.diff(options));
    }
    row("page: timeline", inputs, |input| input.page(&[], "timeline", json!({})));
    row("page: first view", inputs, |input| input.page(&[], "view", json!({})));
    row("page: search", inputs, |input| input.page(&[json!({})], "view", json!({"search": function})));
}

/// `process` is a word that `top` shows once it has their samples.
pub(crate) fn of_history(inputs: &[Input], process: &str) {
    row("page: comparison", inputs, |input| input.page(&[], "view", json!({"base": true})));
    let spans: Vec<_> = (inputs.iter())
        .filter_map(|input| {
            if let Input::History(daemon, span) = input { Some((*daemon, span.clone())) } else { None }
        })
        .collect();
    row("top: first screen", &spans, |(daemon, span)| {
        let mut top = daemon.profctl();
        top.args(["top", &format!("--window={}s", now_s() - span.start)]);
        Cost::of_command(&top, Some(process), Some(&daemon.process.pid()))
    });
    for method in ["GetTable", "GetProfile", "GetTimeline"] {
        row(&format!("gRPC: {method}"), &spans, |(daemon, span)| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            let ask = || Some(runtime.block_on(call(daemon, method, span))?.to_le_bytes().into());
            Cost::of_request(None, Some(&daemon.process.pid()), ask)
        });
    }
}

/// Gives the time that the answer holds.
async fn call(daemon: &Daemon, method: &str, span: &Range<i64>) -> Option<u64> {
    let mut client = ProfilerClient::connect(format!("unix:{}", daemon.socket)).await.unwrap();
    let profile = GetProfileRequest {
        since_unix_ns: span.start * SECOND,
        until_unix_ns: span.end * SECOND,
        filter: None,
    };
    match method {
        "GetTable" => {
            let request = GetTableRequest { profile: Some(profile), ..GetTableRequest::default() };
            Some(client.get_table(request).await.ok()?.get_ref().total_ns)
        }
        "GetTimeline" => {
            let request = GetTimelineRequest {
                profile: Some(profile),
                step_ns: 3600 * SECOND as u64,
                is_detailed: false,
            };
            Some(
                client
                    .get_timeline(request)
                    .await
                    .ok()?
                    .get_ref()
                    .steps
                    .iter()
                    .map(|step| step.time_ns)
                    .sum(),
            )
        }
        _ => {
            let (mut chunks, mut ns) = (client.get_profile(profile).await.ok()?.into_inner(), 0);
            while let Some(chunk) = chunks.message().await.ok()? {
                ns += chunk.samples.iter().map(|sample| sample.time_ns).sum::<u64>();
            }
            Some(ns)
        }
    }
}
