//! Endpoints of real servers, under load on loopback.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use profiler_tests::{
    Background, Interpreter, Saved, Scratch, Source, Table, assert_in, free_port, profctl, record,
    start_recording, wait_until, workload,
};
use rustix::process::Signal;
use xtask::tools::{install_frameworks, python_packages};

const UVICORN: &str = "-m uvicorn --log-level=warning --host=127.0.0.1 --port=PORT";
const GUNICORN: &str = "-m gunicorn --log-level=warning --no-control-socket --bind=127.0.0.1:PORT";

fn python(packages: &Path) -> Interpreter {
    Interpreter::conda("3.13").with("PYTHONPATH", format!("{}:{}", packages.display(), workload("web")))
}

struct Server {
    process: Background,
    port: u16,
    scratch: Scratch,
}

impl Server {
    fn start(packages: &Path, arguments: &str) -> Self {
        let port = free_port();
        let arguments = arguments.replace("PORT", &port.to_string());
        let command = python(packages).command_line(&Vec::from_iter(arguments.split(' ')));
        let mut process = Background::spawn(Command::new(&command[0]).args(&command[1..]));
        wait_until("the server listens", || {
            assert!(process.0.try_wait().unwrap().is_none(), "the server has exited");
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        Self { process, port, scratch: Scratch::default() }
    }

    fn get(&self, path: &str) -> String {
        let (mut stream, mut answer) = (TcpStream::connect(("127.0.0.1", self.port)).unwrap(), String::new());
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        stream.write_all(format!("GET /{path} HTTP/1.0\r\nHost: localhost\r\n\r\n").as_bytes()).unwrap();
        stream.read_to_string(&mut answer).unwrap();
        assert_eq!(answer.split(' ').nth(1), Some("200"), "{answer}");
        answer.split_once("\r\n\r\n").unwrap().1.into()
    }

    /// A client for each path asks again and again. Each request lies wholly within the recording.
    fn record(&self, options: &[&str], paths: &[&str], seconds: f64) -> Saved {
        let saved = Saved(self.scratch.path("profile.pb.gz"));
        let mut recording =
            start_recording(profctl(), &[options, &["-o", &saved.0, "--pid", &self.process.pid()]].concat());
        let end = Instant::now() + Duration::from_secs_f64(seconds);
        std::thread::scope(|scope| {
            for path in paths {
                scope.spawn(move || {
                    while Instant::now() < end {
                        self.get(path);
                    }
                });
            }
        });
        recording.signal(Signal::INT);
        assert!(recording.0.wait().unwrap().success());
        saved
    }
}

fn names(table: &Table) -> BTreeSet<&str> {
    // FastAPI's dependency.
    let rows = table.rows.iter().filter(|row| !(row.in_pool && row.name == "on_fastapi.user"));
    rows.map(|row| &*row.name).filter(|name| !name.starts_with('[')).collect()
}

/// Gives the recording's endpoints without `--async`.
fn assert_wall_times(arguments: &str, module: &str) -> Table {
    let server = Server::start(&python_packages("servers"), arguments);
    ["computes", "blocks", "clock"].iter().for_each(|path| drop(server.get(path)));
    let clients = ["computes", "blocks", "awaits", "awaits", "awaits", "awaits"];
    let saved = server.record(&["--mode=wall", "--async"], &clients, 3.0);
    let truths: BTreeMap<String, f64> = serde_json::from_str(&server.get("clock")).unwrap();
    let table = saved.table(&["--async", "--by=endpoint"]);
    let handlers = ["awaits", "blocks", "computes"].map(|name| format!("{module}.{name}"));
    assert_eq!(names(&table), handlers.iter().map(String::as_str).collect());
    for (name, truth) in truths {
        let name = format!("{module}.{name}");
        let seconds = table.row(&name).self_ns as f64 / 1e9;
        println!("{name}: {seconds:.3} s, and {truth:.3} s by the server's clock");
        assert_in(&name, seconds, 0.9 * truth..1.1 * truth);
        assert_eq!(saved.table(&["--async", "--endpoint", &name]).total_ns, table.row(&name).self_ns);
    }
    saved.table(&["--by=endpoint"])
}

#[test]
fn uvicorn_and_fastapi_have_each_endpoints_wall_time() {
    assert!(assert_wall_times(&format!("{UVICORN} on_fastapi:app"), "on_fastapi").awaiting_ns > 0);
}

#[test]
fn gunicorn_and_gevent_have_each_endpoints_wall_time() {
    assert!(assert_wall_times(&format!("{GUNICORN} -k gevent on_flask:app"), "on_flask").awaiting_ns > 0);
}

#[test]
fn gunicorn_and_threads_have_each_endpoints_wall_time() {
    assert_eq!(assert_wall_times(&format!("{GUNICORN} --threads=8 on_flask:app"), "on_flask").awaiting_ns, 0);
}

#[test]
#[ignore = "slow"]
fn each_framework_has_its_handlers_named_and_nothing_else() {
    let packages = install_frameworks().unwrap();
    let assert_named = |source: &dyn Source, module: &str, handlers: &[&str]| {
        let (table, handlers) =
            (source.table(&["--by=endpoint"]), handlers.iter().map(|name| format!("{module}.{name}")));
        assert_eq!(names(&table), Vec::from_iter(handlers).iter().map(String::as_str).collect());
    };
    let all = ["plain", "coroutine", "Page.get"];
    for (arguments, module, handlers) in [
        (format!("{GUNICORN} on_django:wsgi"), "on_django", &all[..]),
        (format!("{UVICORN} --lifespan=off on_django:asgi"), "on_django", &all),
        (format!("{UVICORN} on_starlette:app"), "on_starlette", &all),
        ("-m on_aiohttp PORT".into(), "on_aiohttp", &all[1..]),
        (format!("{GUNICORN} on_flask:app"), "on_flask", &["computes", "Page.get"]),
    ] {
        let server = Server::start(&packages, &arguments);
        let paths =
            Vec::from_iter(handlers.iter().map(|name| if *name == "Page.get" { "page" } else { name }));
        paths.iter().for_each(|path| drop(server.get(path)));
        assert_named(&server.record(&[], &paths, 1.5), module, handlers);
    }
    let grpc = ["Threads.One", "Threads.Many", "Tasks.One", "Tasks.Many"];
    for (module, handlers) in [("on_celery", &["plain", "retried"][..]), ("on_grpc", &grpc)] {
        assert_named(&record(&python(&packages).command_line(&["-m", module])), module, handlers);
    }
}
