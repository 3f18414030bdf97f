//! The TOML file. Its keys are the options' names, and its values become their defaults, so that a
//! variable or a flag beats them and one piece of code checks all three.

use std::collections::BTreeMap;
use std::error::Error;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{ArgAction, Command};
use toml::{Spanned, Value};

const DEFAULT_PATH: &str = "/etc/profilerd/profilerd.toml";
const MAX_BYTES: u64 = 1 << 20;
const NOT_IN_FILE: [&str; 6] = ["config", "private", "manual", "completions", "help", "version"];

pub(crate) fn apply(command: Command) -> Result<Command> {
    let given = command.clone().ignore_errors(true).get_matches();
    let is_private = matches!(given.try_get_one("private"), Ok(Some(true)));
    let default = || Some(PathBuf::from(DEFAULT_PATH)).filter(|path| !is_private && path.exists());
    let Some(path) = given.get_one::<PathBuf>("config").cloned().or_else(default) else { return Ok(command) };
    let text = read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    with_defaults(command, &text).map_err(|error| anyhow!("{}, {error:#}", path.display()))
}

fn read(path: &Path) -> Result<String> {
    let text = std::io::read_to_string(std::fs::File::open(path)?.take(MAX_BYTES + 1))?;
    ensure!(text.len() as u64 <= MAX_BYTES, "it is larger than 1 MiB");
    Ok(text)
}

fn with_defaults(mut command: Command, text: &str) -> Result<Command> {
    let line = |offset: usize| 1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
    let entries: BTreeMap<Spanned<String>, Value> = toml::from_str(text).map_err(|error| {
        let line = line(error.span().map_or(0, |span| span.start));
        let key = text
            .lines()
            .nth(line - 1)
            .and_then(|line| line.split_once('='))
            .map_or("", |(key, _)| key.trim());
        anyhow!("line {line}{}{key}: {}", if key.is_empty() { "" } else { ", " }, error.message())
    })?;
    for (key, value) in entries {
        let place = || format!("line {}, {}", line(key.span().start), key.get_ref());
        command = with_default(command, &key.get_ref().replace('_', "-"), value).with_context(place)?;
    }
    Ok(command)
}

fn with_default(command: Command, name: &str, value: Value) -> Result<Command> {
    let option = command
        .get_arguments()
        .find(|option| option.get_long() == Some(name) && !NOT_IN_FILE.contains(&name));
    let option = option.context("there is no such key: `profilerd --help` lists them")?.clone();
    let scalar = |value| match value {
        Value::String(text) => Ok(text),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Boolean(truth) => Ok(truth.to_string()),
        other => bail!("it cannot be a {}", other.type_str()),
    };
    let values: Vec<String> = match (option.get_action(), value) {
        (ArgAction::Append, Value::Array(values)) => values.into_iter().map(scalar).collect::<Result<_>>()?,
        (ArgAction::Append, Value::Table(pairs)) if name == "label" => pairs
            .into_iter()
            .map(|(key, value)| Ok(format!("{key}={}", scalar(value)?)))
            .collect::<Result<_>>()?,
        (_, Value::Array(_) | Value::Table(_)) => bail!("it takes one value"),
        (_, value) => vec![scalar(value)?],
    };
    let checker =
        option.clone().env(None).action(ArgAction::Set).value_parser(option.get_value_parser().clone());
    let checker = if option.get_action().takes_values() {
        checker
    } else {
        checker.value_parser(clap::value_parser!(bool))
    };
    for value in &values {
        if let Err(error) =
            Command::new("").arg(checker.clone()).try_get_matches_from(["", &format!("--{name}={value}")])
        {
            let choices: Vec<_> =
                checker.get_possible_values().iter().map(|choice| choice.get_name().to_owned()).collect();
            bail!(
                "{}",
                error.source().map_or_else(
                    || format!("it must be one of: {}", choices.join(", ")),
                    ToString::to_string
                )
            );
        }
    }
    Ok(command.mut_arg(option.get_id(), |option| option.default_values(values)))
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, FromArgMatches};
    use profiler_daemon::Config;

    use super::*;
    use crate::arguments::Arguments;

    fn config(text: &str, flags: &[&str]) -> Result<Config> {
        let given = with_defaults(Arguments::command(), text)?
            .try_get_matches_from([&["profilerd"], flags].concat())?;
        Ok(Arguments::from_arg_matches(&given)?.into())
    }

    #[test]
    fn a_flag_beats_the_file_however_that_was_saved() {
        let text = "frequency = 19\nmax_disk = \"2MiB\"\ncgroup = [\"/a\", \"/b\"]\nallow-remote-probes = true\n[label]\nzone = \"é\"\n";
        for text in [text.into(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
            let config = config(&text, &["--frequency=23"]).unwrap();
            assert_eq!(
                (config.frequency_hz, config.limits.disk_bytes, config.cgroups.len()),
                (23, 2 << 20, 2)
            );
            assert_eq!(config.labels["zone"], "é");
        }
    }

    #[test]
    fn an_error_names_its_key_and_line() {
        for (line, words) in [
            ("frequncy = 3", "line 2, frequncy: there is no such key"),
            ("frequency = 0", "line 2, frequency: 0 is not in"),
            ("frequency = [1]", "line 2, frequency: it takes one value"),
            ("retention = 7d", "line 2, retention: "),
            ("retention = 7", "line 2, retention: it is not a length of time"),
            ("max-memory = '63MiB'", "line 2, max-memory: it is not between 64MiB and"),
            ("log-format = 'xml'", "line 2, log-format: it must be one of: text, json, journal"),
            ("allow-remote-probes = 'no'", "line 2, allow-remote-probes: it must be one of: true, false"),
            ("label = { pod = 'x' }", "line 2, label: that key has a meaning"),
        ] {
            let error = format!("{:#}", config(&format!("# first\n{line}\n"), &[]).err().unwrap());
            assert!(error.starts_with(words), "{error}");
        }
    }

    #[test]
    fn the_example_holds_the_defaults() {
        let example = include_str!("../../../../deploy/profilerd.toml");
        let (all, none) = (
            config(&example.replace("\n#", "\n").replace("\n ", "\n# "), &[]).unwrap(),
            config(example, &[]).unwrap(),
        );
        assert_eq!(
            (all.frequency_hz, all.memory_bytes, all.limits.disk_bytes, all.limits.retention_ns),
            (none.frequency_hz, none.memory_bytes, none.limits.disk_bytes, none.limits.retention_ns)
        );
    }
}
