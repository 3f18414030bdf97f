//! From a mapping to its binary. A file that is held already need only be known to be unchanged: a sample can vouch for
//! that, or else it is checked, once for all who have mapped it since.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use profiler_model::process::{Mapped, OpenedFile};
use profiler_model::{BinaryId, Pid, Tid};

use super::Binaries;
use super::binary::{Binary, MappedFile, describe_problem};
use crate::protocol::{Lookup, OpenId};
use crate::round::Round;

const MOST_UNOPENED: usize = 32;
/// For one process, whose lookups may hang while it goes on mapping files.
const MOST_OPENING: usize = 8192;

/// The mappings that are of one binary unless that has changed.
pub(super) struct Checks {
    binary: Rc<Binary>,
    device: u64,
    /// Those from before the check that is under way.
    asked: Vec<Rc<MappedFile>>,
    fresh: Vec<Rc<MappedFile>>,
}

impl MappedFile {
    fn open(&self, round: &mut Round) {
        let (id, (pid, tid), mapped) = (self.id, self.thread, self.mapped.clone());
        round.look_up(Lookup::Open { id, pid, tid, mapped, mapped_unix_ns: self.mapped_unix_ns });
    }

    /// What the kernel saw before the mapping was made says nothing of it.
    pub(crate) fn likely_at(&self, unix_ns: i64) -> Option<&Rc<Binary>> {
        self.likely.as_ref().filter(|_| self.mapped_unix_ns <= unix_ns)
    }

    /// It is its likely binary.
    pub(crate) fn confirm(&self, round: &mut Round) {
        self.likely.iter().for_each(|binary| binary.describe_if_due(round));
        self.opened.get_or_init(|| (round.now.ns, self.likely.clone()));
    }
}

impl Binaries {
    fn likely_behind(&self, mapped: &Mapped) -> Option<&Rc<Binary>> {
        self.by_identity.get(&mapped.identity()).and_then(|id| self.by_id.get(id))
    }

    /// Whether opening it can wait until it is needed. If so, its binary is kept.
    pub(crate) fn is_familiar(&self, mapped: &Mapped, now_ns: u64) -> bool {
        let binary = || self.likely_behind(mapped).inspect(|binary| binary.mapped_ns.set(now_ns));
        !mapped.has_binary()
            || binary().is_some_and(|binary| binary.file.key.is_some() && !binary.starts_vm.get())
    }

    /// The file that a thread had mapped at `time_ns`, if it is one. Nothing is done with it until it is wanted.
    pub(crate) fn file(
        &mut self,
        thread: (Pid, Tid),
        mapped: Mapped,
        time_ns: u64,
        round: &Round,
    ) -> Option<Rc<MappedFile>> {
        if !mapped.has_binary() {
            return None;
        }
        self.last_open.0 += 1;
        Some(Rc::new(MappedFile {
            id: self.last_open,
            likely: self.likely_behind(&mapped).cloned(),
            thread,
            mapped,
            mapped_unix_ns: round.now.to_unix_ns(time_ns),
            asked_ns: Cell::new(None),
            opened: OnceCell::new(),
        }))
    }

    /// Starts finding out which binary it is, unless that is known or under way.
    pub(crate) fn want(&mut self, file: &Rc<MappedFile>, round: &mut Round) {
        if !file.is_opening() || file.asked_ns.get().is_some() {
            return;
        }
        file.asked_ns.set(Some(round.now.ns));
        let opening = self.opening_by_process.entry(file.thread.0).or_default();
        if *opening >= MOST_OPENING {
            file.opened.get_or_init(|| (round.now.ns, None));
            return;
        }
        *opening += 1;
        self.opening.insert(file.id, file.clone());
        let can_be_checked =
            |binary: &Rc<Binary>| binary.file.is_pinned && binary.file.changed_unix_ns < file.mapped_unix_ns;
        let Some(binary) = file.likely.clone().filter(can_be_checked) else { return file.open(round) };
        let (id, device) = (binary.id(), file.mapped.device);
        let checks =
            self.checks.entry(id).or_insert(Checks { binary, device, asked: Vec::new(), fresh: Vec::new() });
        checks.fresh.push(file.clone());
    }

    /// Call it once a round has said which files it wants.
    pub(crate) fn ask_for_checks(&mut self, round: &mut Round) {
        let mut by_device = BTreeMap::<u64, Vec<_>>::new();
        for checks in self.checks.values_mut().filter(|checks| checks.asked.is_empty()) {
            checks.asked = std::mem::take(&mut checks.fresh);
            by_device.entry(checks.device).or_default().push(checks.binary.file.handle.clone());
        }
        by_device
            .into_iter()
            .for_each(|(device, handles)| round.look_up(Lookup::CheckFiles { device, handles }));
    }

    pub(crate) fn checked(&mut self, id: BinaryId, is_unchanged: bool, round: &mut Round) {
        let Some(mut checks) = self.checks.remove(&id) else { return };
        if !is_unchanged {
            self.by_identity.retain(|_, other| *other != id);
            return checks.asked.iter().chain(&checks.fresh).for_each(|file| file.open(round));
        }
        for file in checks.asked.drain(..) {
            self.take_opening(file.id);
            file.confirm(round);
        }
        self.checks.extend((!checks.fresh.is_empty()).then_some((id, checks)));
    }

    fn take_opening(&mut self, id: OpenId) -> Option<Rc<MappedFile>> {
        let file = self.opening.remove(&id)?;
        let (pid, _) = file.thread;
        match self.opening_by_process.get_mut(&pid) {
            Some(opening @ 2..) => *opening -= 1,
            _ => drop(self.opening_by_process.remove(&pid)),
        }
        Some(file)
    }

    pub(crate) fn opened(&mut self, id: OpenId, opened: Result<OpenedFile, String>, round: &mut Round) {
        let Some(file) = self.take_opening(id) else { return };
        let is_pinned = opened.as_ref().is_ok_and(|opened| opened.is_pinned);
        let binary = opened.and_then(|opened| self.register(opened, round));
        match &binary {
            // It may have been pinned for another mapping's numbers.
            Ok(binary) if binary.file.is_pinned && !is_pinned => {}
            Ok(binary) => drop(self.by_identity.insert(file.mapped.identity(), binary.id())),
            Err(error) => {
                let problem = describe_problem(&file.mapped.path, &format!("opening it failed: {error}"));
                self.unopened.retain(|other| *other != problem);
                self.unopened.push_front(problem);
                self.unopened.truncate(MOST_UNOPENED);
            }
        }
        file.opened.get_or_init(|| (round.now.ns, binary.ok()));
    }
}
