//! numba's symbols, such as `_ZN8__main__4workB2v1B38c8tJ…Ex`: a Python name in C++'s mangling, a serial number and
//! the compiler's options as ABI tags, and then the types of one specialisation.

use profiler_model::{Function, Kind};

use crate::symbolize::JIT_MODULE;

const MAX_SYMBOL_BYTES: usize = 16 * 1024;

/// `None` if the symbol is not numba's.
pub(super) fn function(symbol: &str) -> Option<Function> {
    let symbol = &symbol[..symbol.floor_char_boundary(MAX_SYMBOL_BYTES)];
    // Its runtime, which counts references to arrays.
    if symbol.starts_with("NRT_") {
        return Some(Function { plumbing: true, ..Function::new(symbol, JIT_MODULE, Kind::Native) });
    }
    let wrapped = ["cfunc.", "__ufunc__.", "__gufunc__."].iter().find_map(|kind| symbol.strip_prefix(kind));
    let mut rest = wrapped.unwrap_or(symbol).strip_prefix("_ZN")?;
    let mut parts = Vec::new();
    while let Some(part) = take_identifier(&mut rest) {
        parts.push(unescaped(part));
    }
    let serial = take_identifier(&mut rest.strip_prefix('B')?)?;
    serial.strip_prefix('v')?.parse::<u64>().ok()?;

    // The wrapper that takes Python's arguments apart has a namespace of its own.
    let is_entry = parts.len() > 2 && parts[0] == "cpython";
    let parts = &parts[usize::from(is_entry)..];
    // Nothing marks where the module ends. A function has locals, and by custom a class has a capital.
    let starts_name = |index: &usize| {
        parts[*index].starts_with(char::is_uppercase)
            || parts.get(index + 1).is_none_or(|next| next == "<locals>")
    };
    let (module, name) = parts.split_at((1..parts.len()).find(starts_name)?);
    let (module, name) = (module.join("."), name.join("."));
    Some(if is_entry || wrapped.is_some() {
        Function { plumbing: true, ..Function::new(name + " (wrapper)", module, Kind::Numba) }
    } else {
        Function::new(name, module, Kind::Numba)
    })
}

fn take_identifier<'a>(text: &mut &'a str) -> Option<&'a str> {
    let rest = text.trim_start_matches(|c: char| c.is_ascii_digit());
    let identifier;
    (identifier, *text) = rest.split_at_checked(text[..text.len() - rest.len()].parse().ok()?)?;
    Some(identifier)
}

/// Any other byte is written as `_` and two hex digits, which a name may have by itself. So only these are undone: the
/// brackets of `<locals>` and its like, and a sequence that is valid UTF-8 beyond ASCII.
fn unescaped(part: &str) -> String {
    if let Some(inner) = part.strip_prefix("_3c").and_then(|rest| rest.strip_suffix("_3e")) {
        return format!("<{inner}>");
    }
    let (mut bytes, mut rest) = (Vec::new(), part.as_bytes());
    while let [first, tail @ ..] = rest {
        let digits = tail.get(..2).filter(|_| *first == b'_').and_then(|digits| str::from_utf8(digits).ok());
        let escaped =
            digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()).filter(|byte| *byte > 0x7f);
        bytes.push(escaped.unwrap_or(*first));
        rest = &tail[if escaped.is_some() { 2 } else { 0 }..];
    }
    String::from_utf8(bytes).unwrap_or_else(|_| part.into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn reads_each_kind_of_symbol() {
        for (symbol, expected) in [
            ("_ZN8__main__4workB2v1B4c8tJEx", ("__main__", "work", false)),
            ("_ZN7cpython8__main__4workB2v1B4c8tJEx", ("__main__", "work (wrapper)", true)),
            ("cfunc._ZN8__main__4workB2v1B4c8tJEx", ("__main__", "work (wrapper)", true)),
            ("_ZN3pkg3mod3Bag4sizeB3v12Ex", ("pkg.mod", "Bag.size", false)),
            ("_ZN3pkg3mod4make12_3clocals_3e7add_allB2v3Ex", ("pkg.mod", "make.<locals>.add_all", false)),
            ("_ZN1m15gr_c3_b6_c3_9feB2v3Ex", ("m", "größe", false)),
        ] {
            let function = function(symbol).unwrap();
            assert_eq!((&*function.module, &*function.name, function.plumbing), expected);
        }
        assert!(["main", "_ZN4demo4areaB5cxx11Ei"].iter().all(|symbol| function(symbol).is_none()));
    }

    proptest! {
        #![proptest_config(profiler_testing::seeded())]

        #[test]
        fn a_plain_name_comes_back(module in "[a-z_][a-z_0-9]{0,5}", name in "[a-z][a-z_]{0,9}") {
            let found = function(&format!("_ZN{}{module}{}{name}B2v7Ex", module.len(), name.len())).unwrap();
            prop_assert_eq!((found.module, found.name), (module, name));
        }

        #[test]
        fn any_text_is_refused_or_is_numbas(rest in "([0-9]{1,22}|1a|2_c|é|B2v1|7cpython|_3c){0,10}") {
            let found = function(&format!("_ZN{rest}"));
            prop_assert!(found.is_none_or(|found| found.kind() == Kind::Numba));
        }
    }
}
