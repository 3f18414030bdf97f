//! OTLP over gRPC: one request at a time, until each profile is taken or refused for good.

mod options;
mod program_labels;
mod refusal;
mod request;
mod unsent;

use std::error::Error;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use opentelemetry_proto::tonic::collector::profiles::v1development::profiles_service_client::ProfilesServiceClient;
use opentelemetry_proto::tonic::collector::profiles::v1development::{
    ExportProfilesPartialSuccess, ExportProfilesServiceRequest,
};
use profiler_history::{Cursor, StoredWindow, unix_ns};
use profiler_proto::read_secret;
use tokio::runtime::Handle;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use tonic::{Code, Request, Status};

pub(crate) use self::options::Receiver;
use self::refusal::{Outcome, Refusal};
use self::unsent::{Batch, Limits, Unsent};
use crate::sink::{FIRST_RETRY, Refused, Sink, Throttled};
use crate::url::check_url;

/// By default Pyroscope never takes a profile of over 2 MiB, and gRPC servers no request of over 4 MiB.
const LIMITS: Limits = Limits { bytes: 3 << 19, profiles: 256 };
const FEWEST_BYTES: usize = 64 << 10;
/// Pyroscope's error quotes the labels of each profile that failed, and travels as a header.
const HEADER_BYTES: u32 = 16 << 20;
const CONNECT_TIME: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(30);

type Connection = (ProfilesServiceClient<Channel>, Option<AsciiMetadataValue>);

pub(crate) struct Sender {
    url: String,
    options: Receiver,
    runtime: Handle,
    /// `None` at first and after a failure, so that changed files are read.
    connection: Option<Connection>,
    /// They shrink for a receiver that takes less.
    limits: Limits,
    /// The receiver has said that it takes no window that began before this.
    oldest_unix_ns: i64,
    /// The window in hand, and what was refused of it.
    unsent: Option<Unsent>,
    refused: Refused,
}

fn describe(status: &Status) -> String {
    let cause = std::iter::successors(status.source(), |error| (*error).source()).last();
    let message: String = cause.map_or(status.message().into(), ToString::to_string);
    format!("{:?}: {}", status.code(), message.chars().take(400).collect::<String>())
}

impl Sender {
    pub(crate) fn new(url: &str, options: &Receiver) -> Result<Self> {
        let (url, options, runtime) = (url.into(), options.clone(), Handle::current());
        let sender = Self {
            url,
            options,
            runtime,
            connection: None,
            limits: LIMITS,
            oldest_unix_ns: i64::MIN,
            unsent: None,
            refused: Refused::default(),
        };
        sender.connect().map(|_| sender)
    }

    /// It reads the files, and does not yet reach the receiver.
    fn connect(&self) -> Result<Connection> {
        let Receiver { otlp_authorization_file, otlp_ca, otlp_cert, otlp_key, .. } = &self.options;
        check_url(&self.url, otlp_ca.is_some() || otlp_cert.is_some(), "--otlp-endpoint")?;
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
        let mut endpoint = Endpoint::from_shared(self.url.clone())?
            .connect_timeout(CONNECT_TIME)
            .timeout(PATIENCE)
            .http2_max_header_list_size(HEADER_BYTES);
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

    /// The outer error is that of the files.
    fn export(
        &mut self,
        request: ExportProfilesServiceRequest,
    ) -> Result<Result<ExportProfilesPartialSuccess, Status>> {
        let (mut client, authorization) = self.connection.take().map_or_else(|| self.connect(), Ok)?;
        let mut request = Request::new(request);
        authorization.clone().map(|value| request.metadata_mut().insert("authorization", value));
        let answer = self.runtime.block_on(client.export(request));
        self.connection = answer.is_ok().then_some((client, authorization));
        Ok(answer.map(|answer| answer.into_inner().partial_success.unwrap_or_default()))
    }

    /// What became of each profile, and why if not all were taken. It fails if all are to be sent again.
    fn deliver(&mut self, batch: Batch, start_unix_ns: i64) -> Result<(Vec<Outcome>, String)> {
        let all = |outcome| vec![outcome; batch.lengths.len()];
        let status = match self.export(batch.request)? {
            Ok(answer) if answer.rejected_profiles > 0 => {
                return Ok((all(Outcome::Refused), format!("it took only some: {}", answer.error_message)));
            }
            Ok(_) => {
                self.limits.bytes = (self.limits.bytes + self.limits.bytes / 8).min(LIMITS.bytes);
                return Ok((all(Outcome::Taken), String::new()));
            }
            Err(status) => status,
        };
        let why = format!("{} gave {}", self.url, describe(&status));
        // Receivers give the same code for too large as for too fast.
        let may_be_too_large = [Code::ResourceExhausted, Code::OutOfRange].contains(&status.code());
        let rest = match Refusal::of(&status, batch.lengths.len(), start_unix_ns) {
            // A stack that cannot be split would hold up all later ones for ever.
            _ if may_be_too_large && batch.bytes > LIMITS.bytes => return Ok((all(Outcome::Refused), why)),
            Refusal::Temporary(rest) => rest,
            // If it refuses this too, as one without support for profiles does, the samples were not at fault.
            Refusal::Permanent => match self.export(request::probe(unix_ns()))? {
                Ok(_) => return Ok((all(Outcome::Refused), why)),
                Err(_) => Duration::ZERO,
            },
            Refusal::Itemized(itemized) => {
                if let Some(oldest) = itemized.oldest_unix_ns {
                    // Its clock may be wrong, so later windows ask again.
                    self.oldest_unix_ns = oldest.min(unix_ns());
                }
                if itemized.needs_single_profiles {
                    self.limits.profiles = 1;
                }
                if itemized.outcomes != all(Outcome::Deferred) {
                    return Ok((itemized.outcomes, why));
                }
                Duration::ZERO
            }
        };
        if may_be_too_large {
            self.limits.bytes = (batch.bytes / 2).max(FEWEST_BYTES);
        }
        Err(if rest.is_zero() { anyhow!(why) } else { anyhow!(Throttled(rest)).context(why) })
    }

    fn send_rest(&mut self, window: &StoredWindow, unsent: &mut Unsent) -> Result<()> {
        let start_unix_ns = window.profile.coverage.start_unix_ns;
        // Pyroscope counts what it refuses against its rate limit, while newer windows grow too old.
        while start_unix_ns >= self.oldest_unix_ns {
            let Some(batch) = unsent.next(window, self.limits) else { return Ok(()) };
            let lengths = batch.lengths.clone();
            let (outcomes, why) = self.deliver(batch, start_unix_ns)?;
            self.refused.add(unsent.settle(&lengths, &outcomes), why);
            if outcomes.contains(&Outcome::Deferred) {
                std::thread::sleep(FIRST_RETRY);
            }
        }
        self.refused.add(unsent.give_up(), format!("they are older than {} takes", self.url));
        Ok(())
    }
}

impl Sink for Sender {
    fn mirrors_history(&self) -> bool {
        false
    }

    fn at_once(&self) -> usize {
        1
    }

    fn prepare(&mut self, _: &mut Cursor) -> Result<()> {
        Ok(())
    }

    fn send(&mut self, windows: &[StoredWindow], _: &Cursor) -> Result<Refused> {
        let [window] = windows else { bail!("it takes one window at a time") };
        let begun = self.unsent.take().filter(|unsent| unsent.position == window.position);
        let mut unsent = begun.unwrap_or_else(|| {
            self.refused = Refused::default();
            Unsent::of(window)
        });
        self.send_rest(window, &mut unsent).inspect_err(|_| self.unsent = Some(unsent))?;
        Ok(std::mem::take(&mut self.refused))
    }
}
