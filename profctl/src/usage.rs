//! The error that makes profctl exit with 2.

/// A mistake in the command line that shows only later.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Usage(pub(crate) String);
