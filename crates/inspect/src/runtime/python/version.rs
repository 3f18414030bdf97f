//! Which release of CPython a binary is.

use std::fmt;

use crate::arch;
use crate::binary::{Elf, bytes_at};
use profiler_model::bytes::until_nul;

const FINAL: u8 = 0xf0;
/// The upper half of the last byte, by the letters that stand for it.
const LEVELS: [(&str, u8); 3] = [("a", 0xa0), ("b", 0xb0), ("rc", 0xc0)];
/// `Py_GetVersion` is shorter than this.
const GET_VERSION_BYTES: u64 = 128;

/// The bytes of `PY_VERSION_HEX`: major, minor, micro, and the level with its serial. Zeros before 3.8.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version([u8; 4]);

impl Version {
    /// It precedes every release of 3.`minor`.
    pub(super) fn first_of(minor: u8) -> Self {
        Self([3, minor, 0, 0])
    }

    pub(super) fn of(elf: &Elf, export: impl Fn(&str) -> Option<u64>) -> Option<Self> {
        if let Some(address) = export("Py_Version") {
            let number = u32::from_le_bytes(bytes_at(elf, address, 4)?.try_into().ok()?);
            return Some(Self(number.to_be_bytes()));
        }
        // Older versions do not export their number. Each is known by a function that it introduced.
        let introduced = [("Py_NewRef", 10), ("PyFrame_GetCode", 9), ("PyConfig_InitPythonConfig", 8)];
        let Some((_, minor)) = introduced.into_iter().find(|(name, _)| export(name).is_some()) else {
            return Some(Self([0; 4]));
        };
        // Only the text tells an alpha or a beta, which may even be of the next series.
        let stated = export("Py_GetVersion").and_then(|function| Self::formatted_by(elf, function));
        Some(stated.unwrap_or(Self([3, minor, 0, FINAL])))
    }

    /// The first version among the texts whose addresses the function loads.
    fn formatted_by(elf: &Elf, function: u64) -> Option<Self> {
        arch::loaded_addresses(bytes_at(elf, function, GET_VERSION_BYTES)?, function)
            .filter_map(|address| str::from_utf8(until_nul(bytes_at(elf, address, 16)?)).ok())
            .find_map(Self::parse)
    }

    /// A build from between two releases has the earlier one's text and a plus.
    fn parse(text: &str) -> Option<Self> {
        let (minor, rest) = text.strip_prefix("3.")?.trim_end_matches('+').split_once('.')?;
        let prerelease = LEVELS.iter().find_map(|(letters, level)| Some((rest.split_once(letters)?, level)));
        let (micro, last) = match prerelease {
            Some(((micro, serial), level)) => {
                (micro, level | serial.parse().ok().filter(|serial: &u8| *serial < 16)?)
            }
            None => (rest, FINAL),
        };
        Some(Self([3, minor.parse().ok()?, micro.parse().ok()?, last]))
    }

    /// Major, minor and micro.
    pub(super) fn release(self) -> [u8; 3] {
        [self.0[0], self.0[1], self.0[2]]
    }

    /// CPython changes its structures, and the table of their offsets, until the first release candidate.
    pub(super) fn is_alpha_or_beta(self) -> bool {
        matches!(self.0[3] >> 4, 0xa | 0xb)
    }
}

/// A final release is called by its series.
impl fmt::Display for Version {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let [major, minor, micro, last] = self.0;
        match LEVELS.iter().find(|(_, level)| *level == last & 0xf0) {
            Some((letters, _)) => write!(out, "{major}.{minor}.{micro}{letters}{}", last & 0xf),
            None if major == 0 => write!(out, "before 3.8"),
            None => write!(out, "{major}.{minor}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::process::Command;

    use proptest::prelude::*;
    use xtask::shell::output;
    use xtask::tools::{PYTHONS, python_home};

    use super::*;
    use crate::binary::with_elf;
    use crate::runtime::python::build;
    use profiler_testing::seeded;

    #[test]
    fn each_build_is_the_version_that_it_says() {
        for program in PYTHONS.map(|version| python_home(version).join("bin/python3")) {
            let said = output(Command::new(&program).args(["-c", "import sys; print(sys.hexversion)"]));
            let build =
                with_elf(&File::open(&program).unwrap(), |elf| Ok(build::read(elf))).unwrap().interpreter;
            assert_eq!(build.unwrap().version, Version(said.unwrap().parse::<u32>().unwrap().to_be_bytes()));
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_prerelease_is_shown_as_it_was_written(text in r"3\.[1-9][0-9]?\.[0-9](a|b|rc)[0-9]\+?") {
            let version = Version::parse(&text).unwrap();
            prop_assert_eq!(version.to_string(), text.trim_end_matches('+'));
            prop_assert_eq!(version.is_alpha_or_beta(), !text.contains("rc"));
        }

        #[test]
        fn any_other_text_is_refused_or_is_a_python_3(text in r"3\.[0-9.abrc+\PC]{0,12}") {
            prop_assert!(Version::parse(&text).is_none_or(|version| version.release()[0] == 3));
        }
    }
}
