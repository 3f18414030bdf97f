//! The operations of compiled code that a trace shows.

use object::{Object, ObjectSection};
use profiler_common::probe::ProbeKind;
use profiler_model::bytes::{Cursor, until_nul};
use profiler_model::inspection::Operation;
use profiler_model::{Function, Kind, Matcher, WRAPPER};

use super::{Planner, Site};
use crate::call::Call;
use crate::runtime::Extension;

/// Written by `tools/mypyc_trace.py`.
const RECORDS_SECTION: &str = ".profilerd_operations";
const RECORD_VERSION: u8 = 1;

#[derive(Debug, PartialEq)]
struct Record {
    address: u64,
    line: u32,
    /// Module, function, operation and detail.
    texts: [String; 4],
}

/// `None` if one is malformed or of another version.
fn records(bytes: &[u8]) -> Option<Vec<Record>> {
    let (mut bytes, mut records) = (Cursor(bytes), Vec::new());
    while let Some(version) = bytes.read::<u8>() {
        let (address, line) = (bytes.read().filter(|_| version == RECORD_VERSION)?, bytes.read()?);
        let mut text = || {
            bytes
                .take(until_nul(bytes.0).len() + 1)
                .map(|text| String::from_utf8_lossy(until_nul(text)).into_owned())
        };
        records.push(Record { address, line, texts: [text()?, text()?, text()?, text()?] });
    }
    Some(records)
}

impl Planner<'_, '_> {
    /// True if the binary has a record of each operation. Otherwise only its calls into C are known.
    pub(super) fn add_operations(&mut self) -> bool {
        let Some(section) = self.elf.section_by_name(RECORDS_SECTION) else {
            self.add_runtime_calls();
            return false;
        };
        let Some(records) = section.data().ok().and_then(records) else {
            self.plan.notes.push(
                "its records of operations are damaged, or from a newer mypyc_trace.py: build it again"
                    .into(),
            );
            self.add_runtime_calls();
            return false;
        };
        for Record { address, line, texts: [module, name, operation, detail] } in records {
            let function = Function::new(name, module, Kind::Mypyc);
            self.add_operation(address, function, line, Operation { name: operation, detail });
        }
        true
    }

    fn add_runtime_calls(&mut self) {
        let Some(extension) = Extension::read(self.elf) else { return };
        let is_runtime = |name: &str| {
            ["Py", "_Py", "CPy", "__Pyx_"].iter().any(|prefix| name.starts_with(prefix))
                && !name.starts_with("CPyDef_")
                && !name.starts_with("CPyPy_")
        };
        for (address, callee) in extension.named_calls().filter(|(_, callee)| is_runtime(callee)) {
            let innermost =
                self.calls_at(address).into_iter().rfind(|call| Matcher::new(&[]).counts(&call.function));
            if let Some(call) = innermost.filter(|call| !call.function.name.ends_with(WRAPPER)) {
                self.add_operation(
                    address,
                    call.function,
                    call.line,
                    Operation {
                        name: "CallC".into(),
                        detail: callee.split(".part.").next().unwrap_or(callee).into(),
                    },
                );
            }
        }
    }

    fn add_operation(&mut self, address: u64, function: Function, line: u32, operation: Operation) {
        if self.matcher.counts(&function) {
            let site = Site::compiled(address, ProbeKind::Operation, &[Call::new(function, line)]);
            self.sites.push(Site { operation: Some(operation), ..site });
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(profiler_testing::seeded())]

        #[test]
        fn reads_whole_records_of_its_version_only(address: u64, line: u32, texts in prop::array::uniform4("[^\\x00]{0,9}")) {
            let mut bytes = [&[RECORD_VERSION][..], &address.to_le_bytes(), &line.to_le_bytes(), texts.join("\0").as_bytes(), &[0]].concat();
            prop_assert_eq!(records(&bytes[..bytes.len() - 1]), None);
            prop_assert_eq!(records(&bytes), Some(vec![Record { address, line, texts }]));
            bytes[0] += 1;
            prop_assert_eq!(records(&bytes), None);
        }
    }
}
