//! Telling apart functions that have the same name, file and line, as two lambdas may.
//!
//! Such a function's name is stored with a mark, such as `<lambda> #09af3c`, which is a hash of its code and so is the same
//! in every process. An answer keeps a mark only if it has two functions that need it.

const SEPARATOR: &str = " #";
const DIGITS: usize = 6;

pub fn marked(name: &str, hash: u32) -> String {
    format!("{name}{SEPARATOR}{:0DIGITS$x}", hash >> (32 - 4 * DIGITS))
}

pub fn unmarked(name: &str) -> &str {
    let is_mark = |end: &[u8]| {
        end.strip_prefix(SEPARATOR.as_bytes()).is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit))
    };
    let start = name.len().saturating_sub(SEPARATOR.len() + DIGITS);
    if start > 0 && is_mark(&name.as_bytes()[start..]) { &name[..start] } else { name }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(profiler_testing::seeded())]

        #[test]
        fn only_a_mark_comes_off(name in "[é<a# ]{1,12}g", hash: u32) {
            let marked = marked(&name, hash);
            prop_assert_eq!([unmarked(&marked), unmarked(&name)], [&name, &name]);
        }
    }
}
