//! Cython's C names, such as `__pyx_pw_3pkg_3mod_1K_5method`.

/// What a C function is to the source function that it belongs to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    /// `pw`: takes Python's arguments apart.
    Entry,
    /// `pf`: the body of a `def`. For a `cpdef`, it only calls the real one.
    Def,
    /// `f`: the body of a `cdef` or `cpdef`.
    Body,
    /// `gb`: a generator's body. Its symbol does not say whose.
    Generator,
    /// A `prange` loop or a `parallel` block, which the C compiler has moved out of the function.
    Parallel,
}

const PREFIXES: [(&str, Role); 4] = [
    ("__pyx_pw_", Role::Entry),
    ("__pyx_pf_", Role::Def),
    ("__pyx_f_", Role::Body),
    ("__pyx_gb_", Role::Generator),
];

/// `pkg.mod` as symbols spell it.
pub(super) fn mangled_scope(module: &str) -> String {
    module.split('.').map(|part| format!("{}{part}_", part.len())).collect()
}

/// Removes the marks of a fused function's specialisations, which all go by one name.
pub(super) fn without_fusion(name: &str) -> String {
    let mut parts = name.split("__pyx_fuse_");
    let mut plain = parts.next().unwrap_or_default().to_owned();
    for mut part in parts {
        while let Some(rest) = part.strip_prefix(|c: char| c.is_ascii_digit()) {
            part = rest
                .strip_prefix('_')
                .filter(|next| next.starts_with(|c: char| c.is_ascii_digit()))
                .unwrap_or(rest);
        }
        plain += part;
    }
    plain
}

/// The C function that a symbol belongs to, and whether it is a parallel piece of that. gcc and clang name those.
pub(super) fn c_function(symbol: &str) -> (&str, bool) {
    let symbol = symbol.split('(').next().unwrap_or_default();
    let piece = symbol.split_once("._omp_fn.").or_else(|| symbol.split_once(".omp_outlined"));
    piece.map_or((symbol, false), |(function, _)| (function, true))
}

/// A function's role and its dotted name within the module whose scope is `module`.
/// A counter before a name can look like a scope's length, so `exists` picks among the readings.
pub(super) fn parse(symbol: &str, module: &str, exists: impl Fn(&str) -> bool) -> Option<(Role, String)> {
    let (symbol, is_parallel) = c_function(symbol);
    let symbol = without_fusion(symbol);
    // A lambda's entry has its body's whole symbol for a name.
    let symbol = match symbol.split_once("__pyx_lambda_funcdef_") {
        Some((entry, body)) => format!("{entry}{}", &body[body.rfind("lambda")?..]),
        None => symbol,
    };
    let (rest, role) =
        PREFIXES.iter().find_map(|(prefix, role)| Some((symbol.strip_prefix(prefix)?, *role)))?;
    // The wrapper of a fused `cpdef` has its body's whole symbol for a name.
    let rest = rest.split_once("__pyx_f_").map_or(rest, |(_, body)| body);
    let mut rest = rest.strip_prefix(module).unwrap_or(rest);

    let (mut scope, mut readings) = (String::new(), Vec::new());
    loop {
        let name = rest.trim_start_matches(|c: char| c.is_ascii_digit());
        readings.push(format!("{scope}{name}"));
        let part = rest[..rest.len() - name.len()].parse().ok().and_then(|len| name.split_at_checked(len));
        match part.and_then(|(part, after)| Some((part, after.strip_prefix('_')?))) {
            Some((part, after)) if !part.is_empty() && !after.is_empty() => {
                scope = format!("{scope}{part}.");
                rest = after;
            }
            _ => break,
        }
    }
    // A wrapper always has a counter, so a reading that leaves it none is wrong.
    let has_counter = rest.starts_with(|c: char| c.is_ascii_digit());
    let found = readings.iter().rposition(|reading| exists(reading));
    let likeliest =
        readings.len() - 1 - usize::from(role == Role::Entry && !has_counter && readings.len() > 1);
    let role = if is_parallel && role != Role::Generator { Role::Parallel } else { role };
    Some((role, as_written(readings.swap_remove(found.unwrap_or(likeliest)))))
}

/// Undoes Python's mangling of private names, which only some of a method's C names have.
pub(super) fn as_written(dotted: String) -> String {
    let mut parts = dotted.rsplit('.');
    match (parts.next(), parts.next()) {
        (Some(name), Some(class)) => {
            match name.strip_prefix('_').and_then(|name| name.strip_prefix(class.trim_start_matches('_'))) {
                Some(private) if private.starts_with("__") => {
                    format!("{}{private}", &dotted[..dotted.len() - name.len()])
                }
                _ => dotted,
            }
        }
        _ => dotted,
    }
}

/// Whether it is of a function that was cimported from another and inlined here.
pub(super) fn is_foreign(symbol: &str, module: &str) -> bool {
    without_fusion(symbol).strip_prefix("__pyx_f_").is_some_and(|rest| !rest.starts_with(module))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn reads_each_kind_of_symbol() {
        for (symbol, role, name) in [
            ("__pyx_pw_1m_1f", Role::Entry, "f"),
            ("__pyx_pw_1m_3get_all", Role::Entry, "get_all"),
            ("__pyx_pf_1m_2do_it", Role::Def, "do_it"),
            ("__pyx_pf_1m_1K_4__getitem__", Role::Def, "K.__getitem__"),
            ("__pyx_f_1m_1K_c_method(int)", Role::Body, "K.c_method"),
            ("__pyx_pw_1m_5outer_1inner", Role::Entry, "outer.inner"),
            ("__pyx_fuse_0_1__pyx_pw_1m_27fused", Role::Entry, "fused"),
            ("__pyx_pw_1m_33__pyx_fuse_0__pyx_f_1m_fc", Role::Entry, "fc"),
            ("__pyx_pf_1m_32__pyx_fuse_0fc", Role::Def, "fc"),
            ("__pyx_pw_1m_30__pyx_lambda_funcdef_1m_lambda5", Role::Entry, "lambda5"),
            ("__pyx_pw_1m_1K_1_K__own", Role::Entry, "K.__own"),
            ("__pyx_pf_1m_2do_it._omp_fn.0", Role::Parallel, "do_it"),
            ("__pyx_f_1m_c.omp_outlined", Role::Parallel, "c"),
            ("__pyx_f_5other_helper", Role::Body, "other.helper"),
        ] {
            assert_eq!(parse(symbol, "1m_", |name| name == "do_it"), Some((role, name.into())), "{symbol}");
        }
        assert_eq!(parse("__Pyx_PyObject_Call", "1m_", |_| true), None);
    }

    proptest! {
        #![proptest_config(profiler_testing::seeded())]

        #[test]
        fn any_function_that_exists_is_found(
            scopes in prop::collection::vec("[a-c_][a-c_1-3]{0,3}", 0..3),
            counter in "[1-9]?",
            name in "[a-c_][a-c_1-3]{0,6}",
        ) {
            let scope: String = scopes.iter().map(|scope| mangled_scope(scope)).collect();
            let dotted = [&scopes[..], std::slice::from_ref(&name)].concat().join(".");
            let parsed = parse(&format!("__pyx_pf_1m_{scope}{counter}{name}"), "1m_", |name| name == dotted);
            prop_assert_eq!(parsed, Some((Role::Def, as_written(dotted))));
        }

        #[test]
        fn any_text_reads_as_something_shorter(rest in "(__pyx_f_|__pyx_fuse_|[0-9]{1,22}|_|é|a){0,12}") {
            let symbol = format!("__pyx_pw_{rest}");
            prop_assert!(parse(&symbol, "1a_", |_| false).is_some_and(|(_, name)| name.len() < symbol.len()));
        }
    }
}
