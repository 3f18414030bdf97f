//! The text of the source files that a profile names.
//!
//! A target can give its code any path. So a file is shown only if it lies in that target's own root,
//! and the target's user could read it. Each sample says which those were, in [`FileAccess`].

mod rights;
mod root;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use profiler_report::label::{self, FileAccess};
use profiler_report::{Coverage, Profile};

use self::rights::Reader;
use self::root::Root;

const MAX_SOURCE_BYTES: u64 = 16 << 20;
const OWN_COPY: &str = "--source-root DIR shows your own copy";

#[derive(Default)]
pub(crate) struct SourceText {
    /// A folder that the viewer vouches for, which stands for every target's root.
    pub(crate) root: Option<PathBuf>,
    /// The owners of the files that the profile came from, who could have written anything in them.
    pub(crate) authors: Vec<u32>,
}

/// Processes with one user and one root. The kernel reuses a root's numbers, so their cgroup counts too.
type Origin<'a> = [Option<&'a String>; 2];

impl SourceText {
    /// The error says why there is no text.
    pub(crate) fn read(&self, profile: &Profile, path: &str) -> Result<String, String> {
        let text = match &self.root {
            Some(root) => {
                Root::at(root).and_then(|root| read(root.open(path.as_ref(), &[])?, &profile.coverage))
            }
            None => self.read_as_targets(profile, path),
        };
        text.map_err(|error| format!("{path}: {error:#}"))
    }

    /// A listing adds up every process that names the file, so each of them must be able to read that text.
    fn read_as_targets(&self, profile: &Profile, path: &str) -> Result<String> {
        let origins = origins(profile, path);
        let read = |([access, _], pids): (&Origin, _)| {
            let access = access.and_then(|label| FileAccess::parse(label));
            let access =
                access.with_context(|| format!("the profile does not say who ran it; {OWN_COPY}"))?;
            self.read_as(&access, pids, path.as_ref(), &profile.coverage)
        };
        let texts: Vec<Result<String>> = origins.iter().map(read).collect();
        let readable = origins.values().zip(&texts).find(|(_, text)| text.is_ok());
        let advice = readable.and_then(|(pids, _)| pids.first()).map_or(String::new(), |pid| {
            format!(" (several users or containers name it: choose one with --pid, such as {pid})")
        });
        let text = texts.into_iter().collect::<Result<BTreeSet<_>>>().and_then(|mut texts| {
            ensure!(texts.len() <= 1, "processes have different files at that path");
            texts.pop_first().context("no sample names it")
        });
        text.map_err(|error| anyhow::anyhow!("{error:#}{advice}"))
    }

    fn read_as(
        &self,
        access: &FileAccess,
        pids: &BTreeSet<u32>,
        path: &Path,
        coverage: &Coverage,
    ) -> Result<String> {
        ensure!(
            access.boot_id == label::boot_id(),
            "it ran on another machine, or before this one restarted; {OWN_COPY}"
        );
        let (root, groups) = Root::of(access, pids, coverage)?;
        let target = Reader { uid: access.uid, groups, role: "who ran it" };
        let authors = self.authors.iter().map(|uid| Reader {
            uid: *uid,
            groups: rights::groups_of(*uid),
            role: "who could have written the profile",
        });
        read(root.open(path, &Vec::from_iter([target].into_iter().chain(authors)))?, coverage)
    }
}

/// The pids of each origin that has a frame in the file.
fn origins<'a>(profile: &'a Profile, path: &str) -> BTreeMap<Origin<'a>, BTreeSet<u32>> {
    let mut names_it = vec![false; profile.stack_count()];
    for (stack, caller, frame) in profile.stacks() {
        let files = [profile.file_of(profile.frame(frame)), profile.function_of(frame).file];
        names_it[stack.index()] = names_it[caller.index()] || files.contains(&path);
    }
    let mut origins = BTreeMap::<_, BTreeSet<_>>::new();
    for (thread, ..) in profile.samples().filter(|(_, stack, _)| names_it[stack.index()]) {
        let thread = profile.thread(thread);
        let origin = [label::FILE_ACCESS, label::CGROUP].map(|key| thread.labels.get(key));
        origins.entry(origin).or_default().insert(thread.pid);
    }
    origins
}

/// `handle` is not yet open for reading: opening a FIFO blocks, and opening a device may act on it.
fn read(handle: File, coverage: &Coverage) -> Result<String> {
    let metadata = handle.metadata()?;
    ensure!(metadata.is_file() && metadata.len() <= MAX_SOURCE_BYTES, "it is not a file of at most 16 MiB");
    let ended = UNIX_EPOCH + Duration::from_nanos(coverage.end_unix_ns as u64);
    ensure!(
        coverage.end_unix_ns == 0 || metadata.modified()? <= ended,
        "it has changed since the profile was taken"
    );
    let mut bytes = Vec::new();
    root::reopen(&handle)?.take(metadata.len()).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').into())
}
