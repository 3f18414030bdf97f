//! From a symbol to the name in the source.

/// Suffixes of the copies and pieces that compilers make of a function. `.part` is left on: that
/// piece is called by the rest, and must be told from a recursion.
const CLONE_SUFFIXES: [&str; 7] =
    [".cold", ".warm", ".isra", ".constprop", ".lto_priv", ".llvm", ".localalias"];
const MAX_NAME_BYTES: usize = 16 * 1024;

/// A symbol demangled, and without the suffixes of its version and its copies.
pub fn source_name(symbol: &str) -> String {
    // Go's `main.coldStart` has no suffix.
    let find = |suffix: &str| {
        symbol.match_indices(suffix).map(|(at, _)| at).find(|at| {
            let rest = &symbol[at + suffix.len()..];
            rest.is_empty() || rest.starts_with('.')
        })
    };
    let clone = CLONE_SUFFIXES.into_iter().filter_map(find).min();
    let symbol = symbol[..clone.unwrap_or(symbol.len())].split('@').next().unwrap_or_default();
    // glibc's private alias of a function, which its DWARF prefers.
    let symbol = symbol.strip_prefix("__GI_").unwrap_or(symbol);
    let mut name = demangled(symbol).unwrap_or_else(|| symbol.into());
    name.truncate(name.floor_char_boundary(MAX_NAME_BYTES));
    name
}

/// Only prefixed names: C++'s rules would also read the C function `f` as the type `float`.
fn demangled(symbol: &str) -> Option<String> {
    if !symbol.starts_with("_Z") && !symbol.starts_with("_R") {
        return None;
    }
    let is_rust = symbol.starts_with("_R") || symbol.contains("17h");
    match rustc_demangle::try_demangle(symbol) {
        Ok(rust) if is_rust => Some(format!("{rust:#}")),
        _ => {
            let options = cpp_demangle::DemangleOptions::new().no_return_type();
            cpp_demangle::Symbol::new(symbol)
                .ok()?
                .demangle_with_options(&options)
                .ok()
                // What an empty parameter pack leaves behind.
                .map(|name| name.replace(", >", ">"))
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn gives_source_names() {
        for (symbol, name) in [
            ("f", "f"),
            ("memcpy@@GLIBC_2.14", "memcpy"),
            ("parse.constprop.0.isra.0", "parse"),
            ("parse.cold", "parse"),
            ("main.coldStart", "main.coldStart"),
            ("parse.part.0", "parse.part.0"),
            ("_ZN4demo5Shape4areaEi.cold", "demo::Shape::area(int)"),
            ("_ZN4core3fmt5write17h0123456789abcdefE.llvm.1234567890123456", "core::fmt::write"),
            ("_RNvCs1234_4demo4spin", "demo::spin"),
        ] {
            assert_eq!(source_name(symbol), name);
        }
    }

    proptest! {
        #![proptest_config(profiler_testing::seeded())]

        #[test]
        fn a_c_name_is_left_alone(name in "[a-z][a-zA-Z0-9_]{0,12}") {
            prop_assert_eq!(source_name(&format!("{name}.cold.1")), name.clone());
            prop_assert_eq!(source_name(&name), name);
        }
    }
}
