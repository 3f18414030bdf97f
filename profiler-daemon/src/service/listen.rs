//! Serving the API, health and reflection on each listener.

use std::time::Duration;

use anyhow::Result;
use profiler_proto::DESCRIPTOR;
use profiler_proto::v1::profiler_server::ProfilerServer;
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::watch;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::service::{InterceptorLayer, Routes};
use tonic::transport::Server;

use super::limited::Limited;
use super::remote::Guard;
use super::{Service, delivery, monitoring};

pub(crate) struct Listeners {
    pub(crate) socket: UnixListener,
    pub(crate) remote: Option<(TcpListener, Guard)>,
    pub(crate) metrics: Option<TcpListener>,
}

/// Runs until `stop` loses its sender and the clients have had their answers.
pub(crate) async fn serve(listeners: Listeners, service: Service, stop: watch::Receiver<()>) -> Result<()> {
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_serving::<ProfilerServer<Service>>().await;
    tokio::spawn(monitoring::report_health(service.sources.vitals.clone(), health));
    if let Some(listener) = listeners.metrics {
        tokio::spawn(monitoring::serve(listener, service.sources.clone()));
    }
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTOR)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let routes = Routes::new(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .add_service(ProfilerServer::new(service));
    let routes = delivery::in_slices(routes);
    let stopped = |mut stop: watch::Receiver<()>| async move { drop(stop.changed().await) };

    let local = Server::builder().add_routes(routes.clone());
    let local =
        local.serve_with_incoming_shutdown(UnixListenerStream::new(listeners.socket), stopped(stop.clone()));
    let remote = async {
        let Some((listener, guard)) = listeners.remote else { return Ok(()) };
        let mut server =
            guard.server.clone().layer(InterceptorLayer::new(move |request| guard.admit(request)));
        let incoming = Limited::new(listener, Duration::MAX).into_stream();
        server.add_routes(routes).serve_with_incoming_shutdown(incoming, stopped(stop)).await
    };
    Ok(tokio::try_join!(local, remote).map(drop)?)
}
