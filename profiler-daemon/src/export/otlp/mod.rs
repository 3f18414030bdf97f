//! OTLP over gRPC: one request at a time, under the protocol's rules for retries.

mod request;

use std::error::Error;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use opentelemetry_proto::tonic::collector::profiles::v1development::profiles_service_client::ProfilesServiceClient;
use opentelemetry_proto::tonic::collector::profiles::v1development::{
    ExportProfilesPartialSuccess, ExportProfilesServiceRequest,
};
use profiler_history::{Cursor, Position, StoredWindow};
use profiler_proto::read_secret;
use tokio::runtime::Handle;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use tonic::{Code, Request, Status};
use tonic_types::StatusExt;

use super::options::Receiver;
use super::{Refused, Sink, Throttled};

/// Receivers take 4 MiB unless they are told otherwise.
const REQUEST_BYTES: usize = 3 << 20;
const CONNECT_TIME: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(30);
const LONGEST_REST: Duration = Duration::from_secs(600);

type Connection = (ProfilesServiceClient<Channel>, Option<AsciiMetadataValue>);

pub(super) struct Sender {
    url: String,
    options: Receiver,
    runtime: Handle,
    /// `None` at first and after a failure, so that changed files are read.
    connection: Option<Connection>,
    /// Of a window that takes several requests: how many are done, and what was refused of them.
    begun: (Position, usize, Refused),
}

/// With the rest that the receiver asks for, if it may be tried again.
fn retry_after(status: &Status) -> Option<Duration> {
    use Code::{Aborted, Cancelled, DataLoss, DeadlineExceeded, OutOfRange, ResourceExhausted, Unavailable};
    let asked =
        status.get_details_retry_info().map(|info| info.retry_delay.unwrap_or_default().min(LONGEST_REST));
    match status.code() {
        Cancelled | DeadlineExceeded | Aborted | OutOfRange | Unavailable | DataLoss => {
            asked.or(Some(Duration::ZERO))
        }
        ResourceExhausted => asked,
        // The connection broke, and the code is not the receiver's.
        _ => status.source().map(|_| Duration::ZERO),
    }
}

fn describe(status: &Status) -> String {
    let cause = std::iter::successors(status.source(), |error| (*error).source()).last();
    let message: String = cause.map_or(status.message().into(), ToString::to_string);
    format!("{:?}: {}", status.code(), message.chars().take(400).collect::<String>())
}

impl Sender {
    pub(super) fn new(url: &str, options: &Receiver) -> Result<Self> {
        let (url, options, runtime) = (url.into(), options.clone(), Handle::current());
        let sender = Self { url, options, runtime, connection: None, begun: Default::default() };
        sender.connect().map(|_| sender)
    }

    /// It reads the files, and does not yet reach the receiver.
    fn connect(&self) -> Result<Connection> {
        let Receiver { otlp_authorization_file, otlp_ca, otlp_cert, otlp_key, .. } = &self.options;
        profiler_fleet::check_url(&self.url, otlp_ca.is_some() || otlp_cert.is_some(), "--otlp-endpoint")?;
        let mut tls = match otlp_ca {
            Some(path) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read_secret(path)?)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        match (otlp_cert, otlp_key) {
            (Some(chain), Some(key)) => {
                tls = tls.identity(Identity::from_pem(read_secret(chain)?, read_secret(key)?))
            }
            (None, None) => {}
            _ => bail!("--otlp-cert and --otlp-key go together"),
        }
        let mut endpoint =
            Endpoint::from_shared(self.url.clone())?.connect_timeout(CONNECT_TIME).timeout(PATIENCE);
        if self.url.starts_with("https:") {
            endpoint = endpoint.tls_config(tls).context("cannot use the certificates for --otlp-endpoint")?;
        }
        let authorization = otlp_authorization_file.as_deref().map(|path| {
            let value = read_secret(path)?.parse::<AsciiMetadataValue>();
            let mut value = value.map_err(|_| anyhow!("{} must hold one line of text", path.display()))?;
            value.set_sensitive(true);
            anyhow::Ok(value)
        });
        let _runtime = self.runtime.enter();
        Ok((ProfilesServiceClient::new(endpoint.connect_lazy()), authorization.transpose()?))
    }

    /// The inner error is one that must not be tried again.
    fn export(
        &mut self,
        request: ExportProfilesServiceRequest,
    ) -> Result<Result<ExportProfilesPartialSuccess, String>> {
        let (mut client, authorization) = self.connection.take().map_or_else(|| self.connect(), Ok)?;
        let mut request = Request::new(request);
        authorization.clone().map(|value| request.metadata_mut().insert("authorization", value));
        let status = match self.runtime.block_on(client.export(request)) {
            Ok(response) => {
                self.connection = Some((client, authorization));
                return Ok(Ok(response.into_inner().partial_success.unwrap_or_default()));
            }
            Err(status) => status,
        };
        let failure = format!("{} gave {}", self.url, describe(&status));
        match retry_after(&status) {
            // It was not read, and the credentials may just have been replaced.
            None if status.code() == Code::Unauthenticated => Err(anyhow!(failure)),
            None => Ok(Err(failure)),
            Some(Duration::ZERO) => Err(anyhow!(failure)),
            Some(rest) => Err(anyhow!(Throttled(rest)).context(failure)),
        }
    }

    /// What a receiver refuses is lost, so an empty request first shows whether it refuses all, as it
    /// would with wrong credentials or without support for profiles.
    fn make_sure(&mut self) -> Result<()> {
        if self.connection.is_none() {
            self.export(request::empty())?.map_err(anyhow::Error::msg)?;
        }
        Ok(())
    }
}

impl Sink for Sender {
    fn wants_sums(&self) -> bool {
        false
    }

    fn at_once(&self) -> usize {
        1
    }

    fn prepare(&mut self, _: &mut Cursor) -> Result<()> {
        self.make_sure()
    }

    fn send(&mut self, windows: &[StoredWindow], _: &Cursor) -> Result<Refused> {
        let [window] = windows else { bail!("it takes one window at a time") };
        if self.begun.0 != window.position {
            self.begun = (window.position, 0, None);
        }
        for (request, samples) in request::of(window, REQUEST_BYTES).skip(self.begun.1) {
            self.make_sure()?;
            let why = match self.export(request)? {
                Ok(answer) if answer.rejected_profiles > 0 => {
                    Some(format!("it took only some: {}", answer.error_message))
                }
                Ok(_) => None,
                // If it now refuses all, the fault was not this request's.
                Err(why) => self.make_sure().map(|()| Some(why))?,
            };
            let (_, done, refused) = &mut self.begun;
            *done += 1;
            if let Some(why) = why {
                *refused = Some((refused.take().map_or(0, |(before, _)| before) + samples, why));
            }
        }
        Ok(std::mem::take(&mut self.begun).2)
    }
}

#[cfg(test)]
mod tests {
    use tonic_types::ErrorDetails;

    use super::*;

    #[test]
    fn codes_are_retried_as_the_protocol_lists_them() {
        let retried = (1..=16).filter(|code| retry_after(&Status::new(Code::from(*code), "")).is_some());
        assert_eq!(retried.collect::<Vec<_>>(), [1, 4, 10, 11, 14, 15]);
        let rest = Some(Duration::from_secs(7));
        let throttled =
            |code| retry_after(&Status::with_error_details(code, "", ErrorDetails::with_retry_info(rest)));
        assert_eq!(
            [Code::ResourceExhausted, Code::Unavailable, Code::Internal].map(throttled),
            [rest, rest, None]
        );
    }
}
