//! Folding the template and generic arguments of C++ and Rust names.

use std::borrow::Cow;

use profiler_proto::v1::Kind;

/// The operators that have an angle bracket, the longest first.
const OPERATORS: [&str; 11] = ["<=>", "<<=", ">>=", "->*", "<<", ">>", "<=", ">=", "->", "<", ">"];

/// `std::vector<…>::push_back(int&&)`. A name whose brackets do not pair is left whole.
pub fn fold(name: &str, kind: Kind) -> Cow<'_, str> {
    let may_have_arguments = matches!(kind, Kind::Native | Kind::Kernel | Kind::Unspecified);
    (may_have_arguments && name.contains('<')).then(|| folded(name)).flatten().map_or(name.into(), Cow::Owned)
}

fn is_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

fn ends_with_operator(text: &str) -> bool {
    text.strip_suffix("operator").is_some_and(|before| !before.ends_with(is_word))
}

fn folded(name: &str) -> Option<String> {
    // The brackets that are open, and how many of them were when the arguments being folded began.
    let (mut out, mut open, mut folded_from) = (String::new(), Vec::new(), None);
    let (mut at, mut operator_end) = (0, None);
    while let Some(next) = name[at..].chars().next() {
        let (before, rest) = name.split_at(at);
        let operator = OPERATORS.iter().find(|each| rest.starts_with(**each) && ends_with_operator(before));
        let mut len = next.len_utf8();
        match next {
            _ if operator.is_some() => {
                len = operator?.len();
                operator_end = Some(at + len);
            }
            '-' if rest.starts_with("->") => len = 2,
            '<' => {
                // Rust's `<T as Trait>` and `<impl T>` begin a part of a path, as Python's `<lambda>` does.
                let has_owner = before.ends_with(|c| is_word(c) || c == ']')
                    || before.ends_with("operator()")
                    || operator_end == Some(before.trim_end().len())
                    || (before.ends_with("::") && !rest.starts_with("<impl "));
                if has_owner && folded_from.is_none() {
                    out.push_str("<…");
                    folded_from = Some(open.len());
                }
                open.push('<');
            }
            '(' => open.push('('),
            // Inside parentheses an angle bracket may be a comparison.
            ')' => while open.pop()? != '(' {},
            '>' if open.last()? == &'<' => _ = open.pop(),
            _ => {}
        }
        folded_from = folded_from.filter(|depth| open.len() > *depth);
        if folded_from.is_none() {
            out.push_str(&rest[..len]);
        }
        at += len;
    }
    open.is_empty().then_some(out)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_methods_own_name_is_left() {
        for (name, expected) in [
            ("std::vector<int, std::allocator<int> >::push_back(int&&)", "std::vector<…>::push_back(int&&)"),
            ("sort<It<int>>(It<int>, bool (*)(A<int>))", "sort<…>(It<…>, bool (*)(A<…>))"),
            ("Key<int>::operator<(Key<int> const&)", "Key<…>::operator<(Key<…> const&)"),
            ("operator< <int>(A<int>)", "operator< <…>(A<…>)"),
            ("std::operator<<<char>(S<char>&)", "std::operator<<<…>(S<…>&)"),
            ("Ptr<T>::operator->() const", "Ptr<…>::operator->() const"),
            ("A<T>::operator>>=(int)", "A<…>::operator>>=(int)"),
            ("A<T>::operator<=>(A<T>)", "A<…>::operator<=>(A<…>)"),
            ("F::operator()<int>(int)", "F::operator()<…>(int)"),
            ("cooperator<int>::f()", "cooperator<…>::f()"),
            ("If<((1)>(2)), B<(a < b)>>::f()", "If<…>::f()"),
            ("Call<&A::operator>, int>::f()", "Call<…>::f()"),
            (
                "<alloc::vec::Vec<T, A> as core::ops::Drop>::drop",
                "<alloc::vec::Vec<…> as core::ops::Drop>::drop",
            ),
            ("<T as Into<U>>::into", "<T as Into<…>>::into"),
            ("core::slice::<impl [T]>::sort::<fn(u8) -> u8>", "core::slice::<impl [T]>::sort::<…>"),
        ] {
            assert_eq!(fold(name, Kind::Native), expected);
        }
        for name in ["<module>", "f.<locals>.<lambda>", "a<b", "a>b<c", "f<int)"] {
            assert_eq!(fold(name, Kind::Unspecified), name);
        }
        assert_eq!(fold("f<x>", Kind::Python), "f<x>");
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn folding_keeps_the_last_name_and_is_done_once(path in "([<>()é ,]|::|->|operator|impl ){0,14}") {
            let once = fold(&format!("{path}::last"), Kind::Native).into_owned();
            prop_assert!(once.ends_with("::last"));
            prop_assert_eq!(fold(&once, Kind::Native), &*once);
        }
    }
}
