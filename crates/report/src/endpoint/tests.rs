use profiler_proto::v1::{Filter, GroupBy, SortBy};
use proptest::prelude::*;

use super::*;
use crate::testing::{FlatSample, any_samples, build, seeded};
use crate::{Selector, Weight, table};

const INSTALLED: &str = "/v/lib/python3.12/site-packages/";

/// Frames are `PATH:NAME`. A path that is not absolute lies under `packages`, and a name alone is native or a marker.
fn sample(packages: &str, frames: &str) -> FlatSample {
    let frame = |frame: &str| {
        let function = match frame.split_once(':') {
            None => {
                Function::new(frame, "", if frame.starts_with('[') { Kind::Marker } else { Kind::Native })
            }
            Some((path, name)) => {
                let is_named = packages == INSTALLED && !path.starts_with('/');
                let module =
                    if is_named { path.replace('/', ".") } else { path.rsplit('/').next().unwrap().into() };
                let file = format!("{}{path}.py", if path.starts_with('/') { "" } else { packages });
                Function { file, ..Function::new(name, &*module, Kind::Python) }
            }
        };
        (function, String::new(), 0)
    };
    let stack = frames.split(' ').map(frame).collect();
    FlatSample { thread: Thread::default(), stack, weight: Weight { samples: 1, ns: 1 } }
}

fn found(rules: &str, sample: FlatSample) -> String {
    let profile = build(&[sample]).with_endpoints(&Endpoints::new(rules).unwrap());
    table(&profile, GroupBy::Endpoint, SortBy::Name).rows.remove(0).name
}

const DJANGO: &str = "django/core/handlers/base:BaseHandler._get_response";
const FLASK: &str = "flask/app:Flask.dispatch_request";
const POOL: &str = "anyio/_backends/_asyncio:WorkerThread.run";

#[test]
fn the_handler_is_found_wherever_the_framework_lies_and_without_qualified_names() {
    let cases = [
        (format!("{DJANGO} eval /s/views:cart /s/db:load"), "views.cart"),
        (
            format!("{DJANGO} django/views/decorators/csrf:f /s/auth:a.<locals>.wrapper /s/views:cart"),
            "views.cart",
        ),
        (format!("{DJANGO} django/urls/resolvers:resolve /s/converters:to_python"), "[none]"),
        (format!("{FLASK} /s/app:process_request"), "app.process_request"),
        (format!("{FLASK} /s/app:inner_join /s/db:load"), "app.inner_join"),
        (
            format!("{DJANGO} ninja/operation:PathView._sync_view ninja/operation:Operation.run /s/api:cart"),
            "api.cart",
        ),
        (format!("{DJANGO} /usr/lib/python3.12/inspect:iscoroutinefunction"), "[none]"),
        (
            format!(
                "{DJANGO} django/views/generic/base:view django/views/generic/base:View.dispatch /s/views:get"
            ),
            "views.get",
        ),
        (format!("{DJANGO} /s/views:cart asgiref/sync:SyncToAsync.thread_handler /s/db:load"), "views.cart"),
        (format!("{FLASK} /srv/flask/shop:cart"), "shop.cart"),
        (
            format!(
                "{FLASK} /s/app:cart celery/app/trace:build_tracer.<locals>.trace_task celery/backends:store"
            ),
            "app.cart",
        ),
        (
            "fastapi/routing:get_request_handler.<locals>.app fastapi/dependencies/utils:solve /s/app:user"
                .into(),
            "[none]",
        ),
        ("fastapi/routing:run_endpoint_function starlette/concurrency:run_in_threadpool".into(), "[none]"),
        (format!("{POOL} run /s/app:cart"), "app.cart"),
        (format!("{POOL} /usr/lib/python3.12/contextlib:__enter__ /s/app:session"), "[none]"),
        ("aiohttp/web_app:Application._handle /s/app:auth_middleware /s/app:cart".into(), "app.cart"),
        ("[truncated] /s/db:load".into(), "[unknown]"),
        (format!("[truncated] {FLASK} /s/app:cart"), "app.cart"),
    ];
    for (frames, expected) in cases {
        for packages in [INSTALLED, "/opt/libraries/"] {
            let mut sample = sample(packages, &frames);
            assert_eq!(found("", sample.clone()), expected, "{packages} {frames}");
            for (function, ..) in &mut sample.stack {
                function.name = function.name.rsplit('.').next().unwrap().into();
            }
            assert_eq!(found("", sample), expected, "unqualified: {packages} {frames}");
        }
    }
    assert_eq!(
        found("", sample(INSTALLED, &format!("{DJANGO} /s/hooks:Audit.process_view /s/db:load"))),
        "[none]"
    );
}

#[test]
fn what_only_a_pool_has_called_is_marked() {
    let profile = build(&[
        sample(INSTALLED, &format!("{POOL} fastapi/telemetry/_api:_run_sync_endpoint /s/app:cart")),
        sample(INSTALLED, &format!("{POOL} /s/app:user")),
        sample(INSTALLED, POOL),
    ]);
    let rows = table(&profile.with_endpoints(&Endpoints::default()), GroupBy::Endpoint, SortBy::Name).rows;
    assert_eq!(
        Vec::from_iter(rows.iter().map(|row| (&*row.name, row.is_in_pool))),
        [("[none]", false), ("app.cart", false), ("app.user", true)]
    );
}

#[test]
fn a_users_rules_come_first() {
    let rules =
        "\u{feff}# ours\r\n\r\ncalls shop.bus Bus.deliver # jobs\r\nignore\tapp get_*\rhandler cron *\r\n";
    for (frames, expected) in [
        ("/s/shop/bus:Bus.deliver /s/jobs:bill".into(), "jobs.bill"),
        (format!("{POOL} /s/app:get_user /s/db:load"), "[none]"),
        ("/s/cron:nightly /s/cron:step".into(), "cron.nightly"),
    ] {
        assert_eq!(found(rules, sample(INSTALLED, &frames)), expected);
    }
    let error = |rules: &str| Endpoints::new(rules).err().unwrap();
    assert!(error("skip a b\ncall a b").starts_with("line 2: call is no role"));
    assert!(error("skip a").starts_with("line 1: write a role"));
    assert!(error(&"skip a b\n".repeat(200)).contains("more than 256"));
}

#[test]
fn namesakes_are_two_rows_and_a_folder_chooses_one() {
    let profile =
        build(&["shop", "blog"].map(|app| sample(INSTALLED, &format!("{DJANGO} /s/{app}/views:index"))));
    let labelled = profile.clone().with_endpoints(&Endpoints::default());
    assert_eq!(table(&labelled, GroupBy::Endpoint, SortBy::Name).rows.len(), 2);
    for (name, samples) in
        [("views.index", 2), ("index", 2), ("shop.views.index", 1), ("s.index", 0), ("[none]", 0)]
    {
        let selector = Selector::new(Filter { endpoints: vec![name.into()], ..Filter::default() }).unwrap();
        assert_eq!(selector.select(&profile).total().samples, samples, "{name}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_rules_are_refused_or_share_out_all_the_time(
        rules in "((calls|pool|handler|skip|ignore|x|#)( [mnf*,.#é]{1,2}){0,3}\r?\n){0,4}",
        samples in any_samples(),
    ) {
        let Ok(endpoints) = Endpoints::new(&rules) else { return Ok(()) };
        let profile = build(&samples);
        let rows = table(&profile.clone().with_endpoints(&endpoints), GroupBy::Endpoint, SortBy::Name).rows;
        prop_assert_eq!(rows.iter().map(|row| row.self_ns).sum::<u64>(), profile.total().ns);
        for name in rows.iter().map(|row| &row.name) {
            let filter = Filter { endpoints: vec![name.clone()], endpoint_rules: rules.clone(), ..Filter::default() };
            let listed = rows.iter().filter(|row| row.name == *name).map(|row| row.self_ns).sum::<u64>();
            prop_assert_eq!(Selector::new(filter).unwrap().select(&profile).total().ns, listed);
        }
    }
}
