//! A code object's name, file or line table, as it lies in the process.

use profiler_common::record::CodePartHeader;
use serde::{Deserialize, Serialize};

use crate::bytes::pod;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CodePartBytes {
    #[serde(with = "pod")]
    pub header: CodePartHeader,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}
