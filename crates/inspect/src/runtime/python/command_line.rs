//! What a Python command runs. Its other arguments may be secrets, and are never kept.

use profiler_model::inspection::Script;

/// How the code begins with which `multiprocessing` starts its workers and helpers.
const MULTIPROCESSING: [&str; 3] = [
    "from multiprocessing.spawn import spawn_main;",
    "from multiprocessing.forkserver import main;",
    "from multiprocessing.resource_tracker import main;",
];

/// The script, or `-m` and the module, from the contents of `/proc/PID/cmdline`.
pub(crate) fn script(command_line: &[u8]) -> Script {
    program(command_line).unwrap_or(Script::Unnamed)
}

fn is_multiprocessing(code: &str) -> bool {
    MULTIPROCESSING.iter().any(|start| code.trim_start_matches("import sys; ").starts_with(start))
}

fn program(command_line: &[u8]) -> Option<Script> {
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
            (_, Some(("c", ""))) => {
                return is_multiprocessing(&arguments.next()?).then_some(Script::OfParent);
            }
            (_, Some(("c", _))) => return None,
            (_, Some(("m", ""))) => break format!("-m {}", arguments.next()?),
            (_, Some(("m", module))) => break format!("-m {module}"),
            (_, Some((_, ""))) => drop(arguments.next()),
            _ => {}
        }
    };
    Some(program).filter(|program| !program.is_empty() && program != "-").map(Script::Named)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn of(command: &str) -> Option<String> {
        match script((command.replace(' ', "\0") + "\0").as_bytes()) {
            Script::Named(name) => Some(name),
            Script::Unnamed | Script::OfParent => None,
        }
    }

    #[test]
    fn a_worker_of_multiprocessing_has_its_parents_script() {
        let of_code = |code: &str| script(format!("python\0-B\0-c\0{code}\0secret\0").as_bytes());
        assert_eq!(
            of_code("from multiprocessing.spawn import spawn_main; spawn_main(fd=7)"),
            Script::OfParent
        );
        assert_eq!(
            of_code("import sys; from multiprocessing.forkserver import main; main(3)"),
            Script::OfParent
        );
        assert_eq!(of_code("from multiprocessing import Pool; Pool()"), Script::Unnamed);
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
