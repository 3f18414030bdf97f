//! Reaching a daemon.

use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};
use profiler_proto::DEFAULT_SOCKET;
use profiler_proto::v1::profiler_client::ProfilerClient;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};

pub(crate) type Client = ProfilerClient<Channel>;

#[derive(Clone)]
pub(crate) struct Server {
    pub(crate) socket: PathBuf,
}

impl Default for Server {
    fn default() -> Self {
        Self { socket: DEFAULT_SOCKET.into() }
    }
}

impl std::str::FromStr for Server {
    type Err = &'static str;

    fn from_str(address: &str) -> Result<Self, Self::Err> {
        let path = address.strip_prefix("unix:").filter(|path| !path.is_empty());
        path.map(|path| Self { socket: path.into() }).ok_or("write it as unix:PATH")
    }
}

impl Server {
    pub(crate) fn is_listening(&self) -> bool {
        !UnixStream::connect(&self.socket)
            .is_err_and(|error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused))
    }

    pub(crate) async fn connect(&self) -> Result<Client> {
        let path = self.socket.display();
        // tonic would bury these causes.
        match UnixStream::connect(&self.socket).map_err(|error| (error.kind(), error)) {
            Ok(_) => {}
            Err((ErrorKind::NotFound | ErrorKind::ConnectionRefused, _)) => {
                bail!(
                    "no daemon is listening on {path}: start one with `sudo profilerd`, or use `profctl record`"
                )
            }
            Err((ErrorKind::PermissionDenied, _)) => {
                bail!(
                    "you may not open {path}: use sudo, or join its group with `sudo usermod -aG profilerd $USER`"
                )
            }
            Err((_, error)) => bail!("cannot connect to {path}: {error}"),
        }
        let channel = Endpoint::from_shared(format!("unix:{path}"))?.connect().await;
        Ok(ProfilerClient::new(channel.with_context(|| format!("cannot connect to {path}"))?))
    }
}

/// The daemon's own sentence, or one about the connection.
pub(crate) fn explain(status: Status) -> anyhow::Error {
    match status.code() {
        Code::Unknown | Code::Internal | Code::Cancelled => {
            anyhow!("the daemon went away before it had answered ({})", status.message())
        }
        Code::Unimplemented => {
            anyhow!("the server does not know this request: it is no profilerd, or an older one")
        }
        _ => anyhow!("{}", status.message()),
    }
}
