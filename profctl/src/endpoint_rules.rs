//! A user's own rules for finding endpoints.

use std::fs::File;
use std::io::Read;

use clap::Args;
use profiler_report::text::printable;
use profiler_report::{Endpoints, MOST_RULES_BYTES};

#[derive(Args, Clone, Default)]
pub(crate) struct EndpointRules {
    /// Find request handlers by this file's rules too
    #[arg(long = "endpoint-rules", env = "PROFCTL_ENDPOINT_RULES", value_name = "FILE", value_parser = read, help_heading = "Filters")]
    text: Option<String>,
}

fn read(path: &str) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(MOST_RULES_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.map_err(|error| format!("it cannot be read: {error}"))?;
    if bytes.contains(&0) {
        return Err("it is not text in UTF-8".into());
    }
    let text = String::from_utf8_lossy(&bytes).into_owned();
    Endpoints::new(&text).map(|_| text).map_err(|cause| printable(&cause).into())
}

impl EndpointRules {
    pub(crate) fn text(&self) -> String {
        self.text.clone().unwrap_or_default()
    }

    pub(crate) fn endpoints(&self) -> Endpoints {
        Endpoints::new(&self.text()).expect("they were checked as they were read")
    }
}
