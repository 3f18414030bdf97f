//! What a Python command runs. Its other arguments may be secrets, and are never kept.

/// The script, or `-m` and the module, from the contents of `/proc/PID/cmdline`.
pub(crate) fn program(command_line: &[u8]) -> Option<String> {
    let mut arguments = command_line.split(|byte| *byte == 0).skip(1).map(String::from_utf8_lossy);
    let program = loop {
        let argument = arguments.next()?;
        let Some(flags) = argument.strip_prefix('-') else { break argument.into_owned() };
        let valued = flags.find(['c', 'm', 'W', 'X']).map(|at| flags[at..].split_at(1));
        match (flags, valued) {
            ("", _) => return None,
            ("-", _) => break arguments.next()?.into_owned(),
            ("-check-hash-based-pycs", _) => drop(arguments.next()),
            _ if flags.starts_with('-') => return None,
            (_, Some(("c", _))) => return None,
            (_, Some(("m", ""))) => break format!("-m {}", arguments.next()?),
            (_, Some(("m", module))) => break format!("-m {module}"),
            (_, Some((_, ""))) => drop(arguments.next()),
            _ => {}
        }
    };
    Some(program).filter(|program| !program.is_empty() && program != "-")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn of(command: &str) -> Option<String> {
        program((command.replace(' ', "\0") + "\0").as_bytes())
    }

    #[test]
    fn finds_the_script_or_module() {
        for (command, expected) in [
            ("python srv/app.py", Some("srv/app.py")),
            ("python -uW ignore -Xdev --check-hash-based-pycs never app.py", Some("app.py")),
            ("python -Im http.server", Some("-m http.server")),
            ("python -mpip", Some("-m pip")),
            ("python -- -odd.py", Some("-odd.py")),
            ("python -Bc code", None),
            ("python - argument", None),
            ("python", None),
        ] {
            assert_eq!(of(command).as_deref(), expected, "{command}");
        }
    }

    proptest! {
        #![proptest_config(profiler_testing::seeded())]

        #[test]
        fn no_other_argument_comes_out(
            options in "(-[uOI] |-u?[WX] ?secret ){0,4}",
            program in "app.py|-m ?app|-[uI]?c ?secret|-",
            rest in "( secret| -m secret| --secret){0,3}",
        ) {
            let found = of(&format!("python {options}{program}{rest}"));
            prop_assert!(found.is_none_or(|found| found.contains("app") && !found.contains("secret")));
        }
    }
}
