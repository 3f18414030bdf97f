//! The globs of `--match`.

use wildmatch::WildMatch;

use crate::function::{Function, Kind};

/// Ends the name of the function through which Python calls a compiled one.
pub const WRAPPER: &str = " (wrapper)";

/// Which functions are counted.
pub struct Matcher(Vec<WildMatch>);

fn is_managed(function: &Function) -> bool {
    function.kind().is_counted_by_default() && !function.plumbing
}

impl Matcher {
    pub fn new(globs: &[String]) -> Self {
        Self(globs.iter().map(|glob| WildMatch::new(glob)).collect())
    }

    /// Whether a glob matches. A wrapper also goes by its body's name, and a C++ function by its
    /// name without parameters.
    pub fn names(&self, module: &str, name: &str) -> bool {
        let (marked, name) = (name, crate::mark::unmarked(name));
        let short = name.strip_suffix(WRAPPER).or(name.split('(').next()).unwrap_or(name);
        // `m.*` means the functions of the Python module, and not all the C in `m.cpython-311.so`.
        let is_extension = module.contains(".cpython-") || module.ends_with(".abi3.so");
        let matches = |glob: &WildMatch, name: &str| {
            let sees_file = !is_extension || glob.pattern().contains(".so");
            (glob.matches(name) && (sees_file || !name.starts_with(module)))
                || (sees_file && glob.matches(&format!("{module}.{name}")))
        };
        self.0.iter().any(|glob| matches(glob, name) || matches(glob, short) || matches(glob, marked))
    }

    pub fn counts(&self, function: &Function) -> bool {
        if self.0.is_empty() {
            return is_managed(function);
        }
        (is_managed(function) || function.kind() == Kind::Native)
            && self.names(&function.module, &function.name)
    }
}
