//! A text that may be learnt after the first samples that have it.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock};

/// It is equal only to its own clones.
#[derive(Clone, Debug, Default)]
pub struct LateText(Arc<OnceLock<String>>);

impl LateText {
    pub fn new(text: String) -> Self {
        Self(Arc::new(text.into()))
    }

    /// Does nothing if it is known.
    pub fn learn(&self, text: &str) {
        self.0.get_or_init(|| text.into());
    }

    pub fn get(&self) -> Option<&str> {
        self.0.get().map(String::as_str)
    }

    /// Whether it has clones.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl PartialEq for LateText {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for LateText {}

impl Hash for LateText {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}
