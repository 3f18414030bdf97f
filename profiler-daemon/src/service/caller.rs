//! Who sent a request.

use ring::digest::{SHA256, digest};
use tonic::transport::server::UdsConnectInfo;
use tonic::{Request, Status};

use super::Service;
use crate::engine::{Caller, Identity};

impl Service {
    /// A remote request has been admitted by now, so one without a certificate has the token.
    pub(super) fn caller<T>(&self, request: &Request<T>) -> Result<Caller, Status> {
        let Some(connection) = request.extensions().get::<UdsConnectInfo>() else {
            let fingerprint =
                request.peer_certs().and_then(|chain| Some(hex::encode(digest(&SHA256, chain.first()?))));
            let identity = fingerprint.map_or(Identity::Token, Identity::Certificate);
            return Ok(Caller { identity, pid: None, is_trusted: self.allows_remote_probes });
        };
        let peer = (connection.peer_cred)
            .ok_or_else(|| Status::permission_denied("a session needs a connection whose user is known"))?;
        Ok(Caller {
            identity: Identity::User(peer.uid()),
            pid: peer.pid().map(|pid| pid as u32),
            is_trusted: [0, rustix::process::geteuid().as_raw()].contains(&peer.uid()),
        })
    }
}
