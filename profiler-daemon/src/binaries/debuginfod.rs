//! Debug files from debuginfod servers. None is asked unless the operator names it.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use ureq::tls::{RootCerts, TlsConfig};

/// For all the files in use. Each is unlinked, and goes with the last binary that it belongs to.
const BUDGET_BYTES: u64 = 2 << 30;
const LONGEST_BUILD_ID: usize = 64;
/// How long a server that did not answer is left alone.
const REST: Duration = Duration::from_secs(60);

pub(crate) struct Debuginfod {
    /// Each with when it may next be asked.
    servers: Vec<(String, Mutex<Instant>)>,
    folder: PathBuf,
    held: Mutex<HashMap<String, Weak<File>>>,
}

impl Debuginfod {
    pub(crate) fn new(urls: &[String], folder: PathBuf) -> Self {
        let servers = urls.iter().map(|url| (url.trim_end_matches('/').into(), Mutex::new(Instant::now())));
        Self { servers: servers.collect(), folder, held: Mutex::default() }
    }

    pub(super) fn fetch(&self, build_id: &[u8]) -> Option<Arc<File>> {
        let id: String = build_id.iter().take(LONGEST_BUILD_ID).map(|byte| format!("{byte:02x}")).collect();
        let mut held = self.held.lock().ok()?;
        held.retain(|_, file| file.strong_count() > 0);
        if let Some(file) = held.get(&id).and_then(Weak::upgrade) {
            return Some(file);
        }
        let used: u64 = held.values().filter_map(|file| Some(file.upgrade()?.metadata().ok()?.len())).sum();
        drop(held);
        let file = self.servers.iter().find_map(|(url, next)| {
            next.lock().ok().filter(|next| **next <= Instant::now()).map(drop)?;
            match self.download(&format!("{url}/buildid/{id}/debuginfo"), BUDGET_BYTES.saturating_sub(used)) {
                Ok(file) => return Some(Arc::new(file)),
                Err(ureq::Error::StatusCode(404)) => {}
                Err(error) => {
                    tracing::warn!("cannot fetch the debug file {id}: {error}");
                    *next.lock().ok()? = Instant::now() + REST;
                }
            }
            None
        })?;
        self.held.lock().ok()?.insert(id, Arc::downgrade(&file));
        Some(file)
    }

    fn download(&self, url: &str, most_bytes: u64) -> Result<File, ureq::Error> {
        let request = ureq::get(url)
            .config()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .timeout_connect(Some(Duration::from_secs(3)))
            .timeout_global(Some(Duration::from_secs(120)));
        let mut body = request.build().call()?.into_body().into_reader().take(most_bytes + 1);
        let mut file = tempfile::tempfile_in(&self.folder)?;
        if io::copy(&mut body, &mut file)? > most_bytes {
            return Err(ureq::Error::BodyExceedsLimit(most_bytes));
        }
        // So that the worker can open it again, rather than copy it. It has no name to be found by.
        file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
        Ok(file)
    }
}
