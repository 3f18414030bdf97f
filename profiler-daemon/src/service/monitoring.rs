//! Prometheus metrics, and health for gRPC, for HTTP and for systemd's watchdog.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use profiler_model::time::SECOND;
use profiler_proto::v1::profiler_server::SERVICE_NAME;
use profiler_proto::v1::{ExporterStatus, Status};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use super::limited::Limited;
use super::status::Sources;
use crate::vitals::Vitals;

const CONNECTION_LIFETIME: Duration = Duration::from_secs(100);
const STALLED: (StatusCode, &str) = (StatusCode::SERVICE_UNAVAILABLE, "sampling has stalled\n");

pub(super) async fn report_health(vitals: Arc<Vitals>, health: HealthReporter) {
    let mut was_stalled = false;
    loop {
        let is_stalled = vitals.has_stalled();
        if is_stalled != std::mem::replace(&mut was_stalled, is_stalled) {
            tracing::warn!("sampling has {}", if is_stalled { "stalled" } else { "resumed" });
            for service in ["", SERVICE_NAME] {
                health
                    .set_service_status(
                        service,
                        if is_stalled { ServingStatus::NotServing } else { ServingStatus::Serving },
                    )
                    .await;
            }
        }
        if !is_stalled {
            let _ = sd_notify::notify(&[sd_notify::NotifyState::Watchdog]);
        }
        tokio::time::sleep(Duration::from_secs(4)).await;
    }
}

/// It shows no name of any process or function, so it asks for no credentials.
pub(super) async fn serve(listener: TcpListener, sources: Sources) {
    let health = async |State(sources): State<Sources>| {
        if sources.vitals.has_stalled() { STALLED } else { (StatusCode::OK, "ok\n") }
    };
    let metrics = async |State(sources): State<Sources>| match tokio::time::timeout(
        Duration::from_secs(8),
        sources.status(),
    )
    .await
    {
        Ok(Ok(status)) => (
            [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
            encode(&status),
        )
            .into_response(),
        _ => STALLED.into_response(),
    };
    let routes = axum::Router::new().route("/healthz", get(health)).route("/metrics", get(metrics));
    let _ = axum::serve(Limited::new(listener, CONNECTION_LIFETIME), routes.with_state(sources)).await;
}

fn encode(status: &Status) -> String {
    let mut registry = Registry::with_prefix("profilerd");
    let by_reason = |counts: &BTreeMap<String, u64>| {
        let family = Family::<[(&str, String); 1], Counter>::default();
        counts.iter().for_each(|(reason, count)| {
            _ = family.get_or_create(&[("reason", reason.clone())]).inc_by(*count)
        });
        family
    };
    registry.register("samples_taken", "Samples that the kernel took", ConstCounter::new(status.taken));
    registry.register(
        "samples_stored",
        "Samples that reached a window",
        ConstCounter::new(status.stored + not_written(status)),
    );
    registry.register("samples_lost", "Samples that were lost", by_reason(&status.lost));
    registry.register(
        "samples_incomplete",
        "Stored samples whose stack lacks its root",
        by_reason(&status.incomplete),
    );
    registry.register(
        "label_faults",
        "Stored samples whose program's labels were cut, dropped or folded",
        by_reason(&status.label_faults),
    );
    registry.register(
        "timer_throttles",
        "Times that the kernel paused the timer",
        ConstCounter::new(status.throttled),
    );
    let (cpu_seconds, memory_bytes) = own_cost().unwrap_or_default();
    registry.register(
        "cpu_seconds",
        "CPU time of the daemon and its workers",
        ConstCounter::new(cpu_seconds),
    );
    for (name, help, value) in [
        ("memory_bytes", "Resident memory of the daemon and private memory of its workers", memory_bytes),
        ("history_bytes", "Disk space of history", status.history_bytes),
        ("unwind_table_bytes", "Kernel memory in use for unwind tables", status.unwind_table_bytes),
        ("processes", "Processes that are followed", status.processes.into()),
        ("pods", "Pods that are known", status.pods.into()),
        ("problems", "Problems that profctl status lists", status.problems.len() as u64),
    ] {
        registry.register(name, help, ConstGauge::new(value as i64));
    }
    register_exporters(&mut registry, &status.exporters);
    let mut text = String::new();
    let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
    text
}

fn register_exporters(registry: &mut Registry, exporters: &[ExporterStatus]) {
    type Label = [(&'static str, String); 1];
    let [sent, refused, failures] = [(); 3].map(|()| Family::<Label, Counter>::default());
    let backlog = Family::<Label, Gauge>::default();
    for exporter in exporters {
        let label = [("exporter", exporter.name.clone())];
        sent.get_or_create(&label).inc_by(exporter.sent);
        refused.get_or_create(&label).inc_by(exporter.refused);
        failures.get_or_create(&label).inc_by(exporter.failures);
        // Rounded up, so that zero means that nothing waits.
        backlog.get_or_create(&label).set(exporter.backlog_ns.div_ceil(SECOND) as i64);
    }
    registry.register("export_samples_sent", "Samples that a server took", sent);
    registry.register("export_samples_refused", "Samples that a server turned down for good", refused);
    registry.register("export_failures", "Tries at exporting that failed", failures);
    registry.register("export_backlog_seconds", "History that waits to be exported", backlog);
}

/// These have left `stored` again, and a counter must not fall.
fn not_written(status: &Status) -> u64 {
    status.lost.get(profiler_history::NOT_WRITTEN).copied().unwrap_or(0)
}

fn own_cost() -> procfs::ProcResult<(f64, u64)> {
    let myself = procfs::process::Process::myself()?;
    let own = myself.stat()?;
    let (mut ticks, mut pages) = (own.utime + own.stime + (own.cutime + own.cstime) as u64, own.rss);
    let workers = procfs::process::all_processes()?.flatten().filter_map(|process| {
        Some((process.stat().ok().filter(|stat| stat.ppid == myself.pid)?, process.statm().ok()?))
    });
    for (stat, memory) in workers {
        ticks += stat.utime + stat.stime;
        pages += memory.resident.saturating_sub(memory.shared);
    }
    Ok((ticks as f64 / procfs::ticks_per_second() as f64, pages * procfs::page_size()))
}
