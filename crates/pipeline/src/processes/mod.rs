//! The processes being profiled, and what the kernel is told of them.

mod choice;
mod lifecycle;
mod process;
mod program;
mod runtimes;
mod space;

use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use profiler_common::maps::SessionKey;
use profiler_model::inspection::{Failure, Reply};
use profiler_model::{Pid, ProgramId};

pub(crate) use self::process::Process;
pub(crate) use self::program::Program;
pub(crate) use self::runtimes::{Attachment, Registry};
pub(crate) use self::space::{AddressSpace, Region};
use crate::protocol::SpaceId;
use crate::round::Round;

pub(crate) struct Processes {
    all: HashMap<Pid, Process>,
    sessions: Vec<SessionKey>,
    /// Those whose view in the kernel is out of date.
    changed: HashSet<Pid>,
    /// Those whose view was published before all their files were opened and inspected.
    unsettled: HashSet<Pid>,
    /// Those with a file or a script's name that is to be asked for again.
    retrying: HashSet<Pid>,
    /// Those that have lost a thread since they were last seen alive.
    exiting: HashSet<Pid>,
    next_exit_check_ns: u64,
    /// Some have been seen dead, and are not yet forgotten.
    has_dead: bool,
    /// Events are being lost.
    is_blind: bool,
    last_program: ProgramId,
    last_space: SpaceId,
    registry: Registry,
}

impl Processes {
    pub(crate) fn new(registry: Registry) -> Self {
        let (all, sessions, changed, unsettled, retrying, exiting, last_program) = Default::default();
        Self {
            all,
            sessions,
            changed,
            unsettled,
            retrying,
            exiting,
            next_exit_check_ns: 0,
            has_dead: false,
            is_blind: false,
            last_program,
            last_space: SpaceId(0),
            registry,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.all.len()
    }

    pub(crate) fn get(&self, pid: Pid) -> Option<&Process> {
        self.all.get(&pid)
    }

    pub(crate) fn new_program(&mut self, pid: Pid) -> Rc<Program> {
        self.last_program.0 += 1;
        Rc::new(Program::new(self.last_program, pid, self.registry.clone()))
    }

    /// The process in which the kernel took a sample, even if its events were missed. `None` if what we know of it, or
    /// could read now, may be about another program.
    pub(crate) fn sampled(
        &mut self,
        pid: Pid,
        key: SessionKey,
        has_view: bool,
        round: &mut Round,
    ) -> Option<&Process> {
        if self.is_blind {
            return self.all.get(&pid).filter(|_| has_view);
        }
        if !self.all.contains_key(&pid) && self.sessions.contains(&key) {
            self.choose(pid, key, round);
        }
        let process = self.all.get(&pid)?;
        if !has_view {
            self.changed.insert(pid);
        }
        process.ask_about_vm(round);
        Some(process)
    }

    /// The kernel has ignored its view, or has none.
    pub(crate) fn publish_again(&mut self, pid: Pid) {
        self.changed.insert(pid);
    }

    /// Call it when files have been opened or inspected.
    pub(crate) fn note_progress(&mut self) {
        self.unsettled.retain(|pid| {
            let Some(process) = self.all.get(pid) else { return false };
            let unsettled = process.program.space().unsettled();
            let is_same =
                process.published.as_ref().is_some_and(|published| published.unsettled == unsettled);
            self.changed.extend((!is_same).then_some(*pid));
            is_same
        });
    }

    pub(crate) fn vm_attached(
        &mut self,
        (pid, id): (Pid, ProgramId),
        reply: Result<Reply, Failure>,
        now_ns: u64,
    ) {
        if let Some(process) = self.all.get(&pid).filter(|process| process.program.id == id) {
            process.program.runtimes.borrow_mut().attached(reply, &self.registry, now_ns);
            self.changed.extend((!process.program.runtimes().is_starting()).then_some(pid));
        }
    }

    pub(crate) fn refuse_vm(&mut self, pid: Pid) {
        if let Some(process) = self.all.get(&pid) {
            let cause = "too many processes run virtual machines, so some show native stacks only";
            process.program.runtimes.borrow_mut().refuse_vm(cause);
        }
    }

    pub(crate) fn script_named(
        &mut self,
        (pid, id): (Pid, ProgramId),
        reply: Result<Reply, Failure>,
        now_ns: u64,
    ) {
        let Some(process) = self.all.get_mut(&pid).filter(|process| process.program.id == id) else { return };
        if process.script.settle(reply.as_ref().err(), now_ns) {
            process.name.learn_script(if let Ok(Reply::Script(script)) = reply { script } else { None });
        } else {
            self.retrying.insert(pid);
        }
    }

    /// Every event until now must have been applied.
    pub(crate) fn publish(&mut self, round: &mut Round) {
        // A new view would vouch for mappings that may be another program's. Reading `/proc` brings one.
        if self.is_blind {
            return;
        }
        for pid in self.changed.drain() {
            let Some(process) = self.all.get_mut(&pid).filter(|process| !process.program.is_scanning())
            else {
                continue;
            };
            if process.publish(&mut self.last_space, round) {
                self.unsettled.insert(pid);
            }
            if process.program.space().has_unopened() {
                process.plan_rescan(round.now.ns);
                self.retrying.insert(pid);
            }
        }
    }

    pub(crate) fn tidy(&mut self, round: &mut Round) {
        self.check_exits(round);
        for pid in std::mem::take(&mut self.retrying) {
            let Some(process) = self.all.get_mut(&pid).filter(|process| !process.is_dead()) else { continue };
            process.ask_for_script(round);
            let lacks_script = process.script.is_failing() && !process.name.knows_script();
            let lacks_file = process.reopening.is_failing()
                && (process.program.lacks_scan.get() || process.program.space().has_unopened());
            if lacks_file && process.reopening.is_due(round.now.ns) {
                self.scan(pid, round);
            } else if lacks_script || lacks_file {
                self.retrying.insert(pid);
            }
        }
    }
}
