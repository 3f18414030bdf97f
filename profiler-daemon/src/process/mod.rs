//! The processes being profiled, followed through fork, exec, mmap and exit.

mod event;
mod machine;
mod memory;
mod name;
mod publish;
mod scan;
mod space;
mod threads;

use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use profiler_common::maps::{EVERYTHING_KEY, MAX_PROCESS_MAPPINGS, SessionKey, choice_key};

pub(crate) use self::event::{Event, Mapped};
pub(crate) use self::machine::Attachment;
pub(crate) use self::memory::{PageCopies, ProcessMemory, read_with_patience};
pub(crate) use self::name::ProcessName;
use self::publish::Publisher;
pub(crate) use self::space::{AddressSpace, Region};
pub(crate) use self::threads::RollCall;
use crate::binary::{Binaries, Binary};
use crate::bpf::ProcessMaps;
use crate::symbolize::GeneratedCode;

const FEW_REGIONS: usize = 1024;
const MAX_REGIONS: usize = MAX_PROCESS_MAPPINGS as usize;

/// Which processes a session samples.
#[derive(Clone, Debug)]
pub enum Targets {
    Everything,
    /// These and their descendants, present and future.
    Trees(Vec<u32>),
    FutureChildrenOf(u32),
}

pub(crate) struct Process {
    pub(crate) name: ProcessName,
    pub(crate) space: Rc<AddressSpace>,
    pub(crate) generated: Rc<GeneratedCode>,
    pub(crate) machine: Rc<Attachment>,
    /// The sessions that sample it by choice, and those that sample only its children.
    chosen_by: Vec<SessionKey>,
    children_chosen_by: Vec<SessionKey>,
    /// Set once it has been seen dead. It stays until the samples before that time are in.
    dead_ns: Option<u64>,
    rescan_at_regions: usize,
    leader_has_exited: bool,
    /// It runs on without its first thread, which is the one that probes are tied to.
    pub(crate) outlives_leader: bool,
}

impl Process {
    pub(crate) fn new(pid: u32, name: ProcessName) -> Self {
        Self {
            name,
            space: Rc::default(),
            generated: Rc::new(GeneratedCode::new(pid)),
            machine: Rc::default(),
            chosen_by: Vec::new(),
            children_chosen_by: Vec::new(),
            dead_ns: None,
            rescan_at_regions: FEW_REGIONS,
            leader_has_exited: false,
            outlives_leader: false,
        }
    }

    fn sessions(&self) -> impl Iterator<Item = SessionKey> {
        self.chosen_by.iter().chain(&self.children_chosen_by).copied()
    }
}

pub(crate) struct Processes {
    all: HashMap<u32, Process>,
    sampling_everything: Vec<SessionKey>,
    /// Those whose view in the kernel is out of date.
    changed: HashSet<u32>,
    /// Those that have lost a thread since they were last seen alive.
    exiting: HashSet<u32>,
    /// Some have been seen dead, and are not yet forgotten.
    has_dead: bool,
    /// Events are being lost.
    is_blind: bool,
    publisher: Publisher,
    pub(crate) binaries: Binaries,
}

impl Processes {
    pub(crate) fn new(maps: ProcessMaps, binaries: Binaries) -> Self {
        Self {
            all: HashMap::default(),
            sampling_everything: Vec::new(),
            changed: HashSet::default(),
            exiting: HashSet::default(),
            has_dead: false,
            is_blind: false,
            publisher: Publisher::new(maps),
            binaries,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.all.len()
    }

    /// The error is a pid that does not exist.
    pub(crate) fn choose(&mut self, session: SessionKey, targets: &Targets, now_ns: u64) -> Result<(), u32> {
        let leader =
            |pid: &u32| scan::leader(*pid).filter(|pid| scan::life(*pid) != scan::Life::Dead).ok_or(*pid);
        match targets {
            Targets::Everything => {
                self.sampling_everything.push(session);
                self.publisher.maps.chosen.insert(EVERYTHING_KEY, 0);
                for pid in scan::pids() {
                    self.adopt(pid, now_ns);
                }
            }
            Targets::FutureChildrenOf(pid) => {
                let pid = leader(pid)?;
                self.publisher.maps.chosen.insert(choice_key(pid, session.slot()), session.children_only());
                self.adopt(pid, now_ns).children_chosen_by.push(session);
            }
            Targets::Trees(pids) => {
                let mut generation: HashSet<u32> = pids.iter().map(leader).collect::<Result<_, _>>()?;
                // A generation is marked before its children are listed, so that no fork falls between.
                while !generation.is_empty() {
                    generation.retain(|pid| self.mark_chosen(*pid, session, now_ns));
                    let is_child =
                        |pid: &u32| scan::parent(*pid).is_some_and(|parent| generation.contains(&parent));
                    generation = scan::pids().filter(is_child).collect();
                }
            }
        }
        Ok(())
    }

    /// False if it was chosen already.
    fn mark_chosen(&mut self, pid: u32, session: SessionKey, now_ns: u64) -> bool {
        self.publisher.maps.chosen.insert(choice_key(pid, session.slot()), session.0);
        let chosen_by = &mut self.adopt(pid, now_ns).chosen_by;
        !chosen_by.contains(&session) && {
            chosen_by.push(session);
            true
        }
    }

    pub(crate) fn release(&mut self, session: SessionKey) {
        self.sampling_everything.retain(|other| *other != session);
        for (pid, process) in
            self.all.iter_mut().filter(|(_, process)| process.sessions().any(|other| other == session))
        {
            self.publisher.maps.chosen.remove(choice_key(*pid, session.slot()));
            process.chosen_by.retain(|other| *other != session);
            process.children_chosen_by.retain(|other| *other != session);
        }
        if self.sampling_everything.is_empty() {
            self.publisher.maps.chosen.remove(EVERYTHING_KEY);
            self.forget(|process| process.sessions().next().is_none());
        }
    }

    /// Whether `scope` samples every one of the targets that exists.
    pub(crate) fn covers(&self, scope: SessionKey, targets: &Targets) -> bool {
        let is_chosen =
            |pid: u32| self.all.get(&pid).is_some_and(|process| process.chosen_by.contains(&scope));
        let covers = |pid: &u32| scan::leader(*pid).is_none_or(is_chosen);
        scope.samples_everything()
            || match targets {
                Targets::Everything => false,
                Targets::Trees(pids) => pids.iter().all(covers),
                Targets::FutureChildrenOf(pid) => covers(pid),
            }
    }

    /// Whether a process that the session chose, or whose children it chose, may still run.
    pub(crate) fn any_alive(&self, session: SessionKey) -> bool {
        session.samples_everything() || self.of(session).any(|process| process.dead_ns.is_none())
    }

    /// Starts loading the tables of what a session chose. True once there is nothing to wait for.
    pub(crate) fn prepare(&self, session: SessionKey) -> bool {
        let binaries = self.of(session).flat_map(|process| process.space.binaries());
        binaries
            .filter(|binary| !self.binaries.tables.prepare(binary) || binary.facts.get().is_none())
            .count()
            == 0
    }

    /// The living processes that a session chose.
    pub(crate) fn chosen_by(&self, session: SessionKey) -> impl Iterator<Item = (u32, &Process)> {
        let chosen = self
            .all
            .iter()
            .filter(move |(_, process)| process.dead_ns.is_none() && process.chosen_by.contains(&session));
        chosen.map(|(pid, process)| (*pid, process))
    }

    /// Those that sample a process.
    pub(crate) fn sessions_of(&self, pid: u32) -> Vec<SessionKey> {
        self.all
            .get(&pid)
            .iter()
            .flat_map(|process| &process.chosen_by)
            .chain(&self.sampling_everything)
            .copied()
            .collect()
    }

    fn of(&self, session: SessionKey) -> impl Iterator<Item = &Process> {
        self.all.values().filter(move |process| process.sessions().any(|other| other == session))
    }

    /// The process in which the kernel took a sample, even if its events were missed. `None` if what
    /// we know of it, or could read now, may be about another program.
    pub(crate) fn sampled(
        &mut self,
        pid: u32,
        session: SessionKey,
        has_view: bool,
        now_ns: u64,
    ) -> Option<&Process> {
        if self.is_blind {
            return self.all.get(&pid).filter(|_| has_view);
        }
        if !has_view || self.all.get(&pid).is_some_and(|process| process.machine.is_starting()) {
            self.changed.insert(pid);
        }
        if !session.samples_everything() && !self.all.contains_key(&pid) {
            self.mark_chosen(pid, session, now_ns);
        }
        Some(self.adopt(pid, now_ns))
    }

    fn adopt(&mut self, pid: u32, now_ns: u64) -> &mut Process {
        if !self.all.contains_key(&pid) {
            self.insert(pid, ProcessName::new("[unknown]".into()), Rc::default(), Vec::new());
            self.rescan(pid, now_ns);
        }
        self.all.get_mut(&pid).expect("just inserted")
    }

    fn insert(&mut self, pid: u32, name: ProcessName, space: Rc<AddressSpace>, chosen_by: Vec<SessionKey>) {
        let process = Process { space, chosen_by, ..Process::new(pid, name) };
        if let Some(old) = self.all.insert(pid, process) {
            self.publisher.retire(old.space);
        }
        self.changed.insert(pid);
    }

    fn rescan(&mut self, pid: u32, now_ns: u64) {
        self.exiting.insert(pid);
        let (Some(scanned), Some(process)) = (scan::process(pid), self.all.get_mut(&pid)) else { return };
        (process.name, process.dead_ns) = (ProcessName::new(scanned.name), None);
        if scanned.mappings.is_empty() {
            return;
        }
        process.outlives_leader |= scanned.tid != pid;
        let mappings = scanned.mappings.into_iter().take(MAX_REGIONS);
        let regions: Vec<Region> =
            mappings.map(|mapped| self.region(pid, scanned.tid, mapped, now_ns)).collect();
        self.all
            .entry(pid)
            .and_modify(|process| process.rescan_at_regions = FEW_REGIONS.max(2 * regions.len()));
        self.replace_space(pid, |_| AddressSpace::of(regions));
    }

    pub(crate) fn apply(&mut self, event: Event, time_ns: u64) {
        match event {
            Event::Fork { parent, child } => self.fork(parent, child, time_ns),
            Event::Exec { pid, name } => {
                self.replace_space(pid, |_| AddressSpace::default());
                self.all.entry(pid).and_modify(|process| {
                    process.name = ProcessName::new(name);
                    process.generated = Rc::new(GeneratedCode::new(pid));
                    process.machine = Rc::default();
                    process.outlives_leader |= process.leader_has_exited;
                });
            }
            Event::Rename { pid, name } => {
                self.all.entry(pid).and_modify(|process| process.name = process.name.renamed(name));
            }
            Event::Map { pid, tid, mapped } if self.all.contains_key(&pid) => {
                self.map(pid, tid, mapped, time_ns)
            }
            Event::ThreadExit { pid, is_leader } if self.all.contains_key(&pid) => {
                self.all.entry(pid).and_modify(|process| process.leader_has_exited |= is_leader);
                self.exiting.insert(pid);
            }
            Event::Blind => self.is_blind = true,
            Event::Recovered => {
                tracing::warn!("process events may have been lost; reading /proc again");
                self.is_blind = false;
                for pid in self.all.keys().copied().collect::<Vec<_>>() {
                    self.rescan(pid, time_ns);
                }
                // Those that came and went unseen.
                let gone =
                    self.publisher.maps.starts.keys().into_iter().filter(|pid| !self.all.contains_key(pid));
                gone.filter(|pid| scan::life(*pid) == scan::Life::Dead)
                    .for_each(|pid| self.publisher.withdraw(pid));
            }
            Event::Map { .. } | Event::ThreadExit { .. } | Event::Throttled => {}
        }
    }

    fn fork(&mut self, parent: u32, child: u32, time_ns: u64) {
        match self.all.get(&parent) {
            _ if child == 0 => {}
            Some(parent) => {
                let sessions: Vec<SessionKey> = parent.sessions().collect();
                self.insert(child, parent.name.clone(), parent.space.clone(), sessions.clone());
                // The kernel has done this, but burying the pid's last owner may have undone it.
                for session in sessions {
                    self.publisher.maps.chosen.insert(choice_key(child, session.slot()), session.0);
                }
            }
            None => {
                if let Some(previous_owner) = self.all.remove(&child) {
                    self.publisher.retire(previous_owner.space);
                }
                if !self.sampling_everything.is_empty() {
                    self.adopt(child, time_ns);
                }
            }
        }
    }

    fn map(&mut self, pid: u32, tid: u32, mapped: Mapped, time_ns: u64) {
        let region = self.region(pid, tid, mapped, time_ns);
        self.replace_space(pid, |space| space.with(region, time_ns));
        // perf reports no unmapping, so what has gone would pile up, and keep its files open.
        if self.all.get(&pid).is_some_and(|process| process.space.regions.len() > process.rescan_at_regions) {
            self.rescan(pid, time_ns);
        }
    }

    fn region(&mut self, pid: u32, tid: u32, mapped: Mapped, time_ns: u64) -> Region {
        let binary = self.binaries.open(tid, &mapped, time_ns);
        // A chosen process will be sampled soon, so its tables are not left until a sample asks.
        if let Some(binary) = &binary
            && self.all.get(&pid).is_some_and(|process| !process.chosen_by.is_empty())
        {
            self.binaries.tables.prepare(binary);
        }
        Region { range: mapped.range, file_offset: mapped.file_offset, binary, replaced_ns: 0 }
    }

    fn replace_space(&mut self, pid: u32, new: impl FnOnce(&AddressSpace) -> AddressSpace) {
        if let Some(process) = self.all.get_mut(&pid) {
            let new = Rc::new(new(&process.space));
            self.publisher.retire(std::mem::replace(&mut process.space, new));
            self.changed.insert(pid);
        }
    }

    /// Has the views republished that a newly inspected binary changes.
    pub(crate) fn inspected(&mut self, binary: &Rc<Binary>) {
        if binary.is_of_a_runtime() || binary.python_launcher().is_some() {
            let maps_it = |process: &Process| process.space.binaries().any(|other| Rc::ptr_eq(other, binary));
            self.changed.extend(self.all.iter().filter(|(_, process)| maps_it(process)).map(|(pid, _)| *pid));
        }
    }

    /// Every event up to `now_ns` must have been applied.
    pub(crate) fn publish(&mut self, now_ns: u64) {
        self.changed.retain(|pid| {
            let Some(process) = self.all.get(pid) else { return false };
            let is_published = self.publisher.publish(*pid, process, now_ns);
            if process.name.lacks_program()
                && let Some(launcher) = process.space.binaries().find_map(|binary| binary.python_launcher())
            {
                process.name.learn_python_program(*pid, launcher);
            }
            !is_published
        });
        self.publisher.free_retired(now_ns);
    }

    pub(crate) fn has_unpublished(&self) -> bool {
        !self.changed.is_empty()
    }

    pub(crate) fn has_dying(&self) -> bool {
        self.has_dead || !self.exiting.is_empty()
    }

    /// Looks for deaths, and forgets the dead whose samples are in. As for `publish`.
    pub(crate) fn bury(&mut self, now_ns: u64) {
        if self.has_dead {
            self.forget(|process| process.dead_ns.is_some_and(|dead_ns| dead_ns < now_ns));
            self.has_dead = self.all.values().any(|process| process.dead_ns.is_some());
        }
        self.exiting.retain(|pid| {
            let Some(process) = self.all.get_mut(pid) else { return false };
            let state = scan::life(*pid);
            if state == scan::Life::Dead {
                process.dead_ns = Some(crate::clock::monotonic_ns());
                self.has_dead = true;
            }
            state == scan::Life::Dying
        });
    }

    fn forget(&mut self, is_done: impl Fn(&Process) -> bool) {
        for (pid, process) in self.all.extract_if(|_, process| is_done(process)) {
            self.publisher.withdraw(pid);
            self.publisher.retire(process.space);
        }
    }
}
