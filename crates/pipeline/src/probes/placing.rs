//! Keeping a session's probes in its processes, as those fork and map files.

use foldhash::{HashMap, HashSet};
use profiler_common::maps::SessionKey;
use profiler_model::inspection::{Failure, Plan, ProbeSpec, Reply, Request};
use profiler_model::time::{MILLISECOND, SECOND};
use profiler_model::{BinaryId, Caller, Matcher, Pid, ProgramId};

use super::attachments::{Attachments, Occasion};
use super::watching::{Turn, Watcher};
use crate::processes::{Process, Processes};
use crate::protocol::{Answer, Command, Lookup, Permission, ProbeCommand, RequestId, Ticket};
use crate::retry::unexpected;
use crate::round::Round;
use crate::sites::Sites;

const NO_LEADER: &str = "a process went on without its first thread, and its calls since then are missing";
const UNOPENED: &str = "a file that a process runs could not be opened, and its calls are missing";
const NO_ROOM: &str = "the session has no memory left for its probes: choose fewer with --match";
const CHECK_PERMISSION_EVERY_NS: u64 = 10 * MILLISECOND;
const CHECK_COUNTING_EVERY_NS: u64 = 100 * MILLISECOND;
/// How long a held process waits for its memory to be read.
const SLOWEST_READ_NS: u64 = 2 * SECOND;
/// How long a stalled worker is given to plan a binary's probes.
const PLAN_PATIENCE_NS: u64 = 30 * SECOND;

/// A question about a process that is asked again and again.
#[derive(Default)]
struct Poll {
    is_asking: bool,
    asked_ns: u64,
    /// When the last one that has been answered was asked.
    answered_ns: u64,
}

impl Poll {
    /// True if the caller is to ask now, because the last question was before `since_ns`.
    fn begin(&mut self, since_ns: u64, now_ns: u64) -> bool {
        let is_due = !self.is_asking && self.asked_ns < since_ns;
        if is_due {
            (self.is_asking, self.asked_ns) = (true, now_ns);
        }
        is_due
    }

    fn answer(&mut self) {
        (self.is_asking, self.answered_ns) = (false, self.asked_ns);
    }
}

#[derive(Default)]
struct Checks {
    permission: Option<Permission>,
    permission_poll: Poll,
    /// Whether a JIT is on.
    counting_poll: Poll,
}

/// A process that its client has stopped until it has its probes.
struct Hold {
    pid: Pid,
    request: RequestId,
    since_ns: u64,
}

pub(super) struct Placer {
    key: SessionKey,
    caller: Caller,
    pub(super) spec: ProbeSpec,
    pub(super) attachments: Attachments,
    pub(super) watcher: Watcher,
    checks: HashMap<Pid, Checks>,
    holds: Vec<Hold>,
    began_ns: u64,
    /// Some probes may be in.
    has_begun: bool,
    /// For more plans.
    pub(super) has_room: bool,
    /// A process has loaded a library without being held.
    pub(super) has_missed_hold: bool,
}

impl Placer {
    pub(super) fn new(key: SessionKey, caller: Caller, spec: ProbeSpec, began_ns: u64) -> Self {
        let (attachments, checks, holds) = Default::default();
        Self {
            watcher: Watcher::new(key, caller.clone(), spec.clone()),
            key,
            caller,
            spec,
            attachments,
            checks,
            holds,
            began_ns,
            has_begun: false,
            has_room: true,
            has_missed_hold: false,
        }
    }

    pub(super) fn hold(&mut self, pid: Pid, request: RequestId, now_ns: u64) {
        self.holds.push(Hold { pid, request, since_ns: now_ns });
    }

    pub(super) fn take_holds(&mut self) -> impl Iterator<Item = RequestId> {
        self.holds.drain(..).map(|hold| hold.request)
    }

    pub(super) fn ask_for_plans(&mut self, round: &mut Round) {
        for (id, planned) in self.attachments.plans.iter_mut().filter(|(_, planned)| !planned.is_made()) {
            if planned.retry.begin(round.now.ns) {
                let request =
                    Request::PlanProbes { module: planned.binary.module(), spec: self.spec.clone() };
                round.inspect(Ticket::Plan(self.key, *id), planned.binary.subject(), request);
            }
        }
    }

    pub(super) fn planned(&mut self, binary: BinaryId, reply: Result<Reply, Failure>, now_ns: u64) {
        let Some(planned) = self.attachments.plans.get_mut(&binary) else { return };
        let plan =
            reply.and_then(|reply| if let Reply::Plan(plan) = reply { Ok(plan) } else { Err(unexpected()) });
        if planned.retry.settle(plan.as_ref().err(), now_ns)
            || !planned.retry.is_worth_waiting(now_ns, PLAN_PATIENCE_NS)
        {
            let plan = plan.and_then(|plan| {
                if self.has_room { Ok(plan) } else { Err(Failure::Unavailable(NO_ROOM.into())) }
            });
            let plan = plan.unwrap_or_else(|failure| Plan {
                notes: vec![format!("it cannot be probed: {failure}")],
                ..Plan::default()
            });
            self.attachments.take_plan(
                binary,
                plan,
                self.spec.trace.then(|| Matcher::new(&self.spec.matches)).as_ref(),
            );
        }
    }

    pub(super) fn permission_checked(&mut self, pid: Pid, permission: Permission) {
        if let Some(checks) = self.checks.get_mut(&pid) {
            checks.permission_poll.answer();
            checks.permission = Some(permission);
        }
        if permission == Permission::Allowed {
            self.attachments.retry_skipped(pid);
        } else if permission == Permission::Denied {
            self.attachments.doubts.add_about_all(&format!("process {pid} is not yours, and is not counted"));
        }
    }

    pub(super) fn counting_checked(&mut self, pid: Pid, reply: Result<Reply, Failure>) {
        self.checks.entry(pid).and_modify(|checks| checks.counting_poll.answer());
        let Ok(Reply::Uncounted(languages)) = reply else { return };
        for (language, reason) in languages {
            self.attachments.doubts.add_about_kind(language, &reason);
            self.attachments.doubts.note(&reason);
        }
    }

    /// Its probes may take a moment to go, and their hits are not the caller's to see.
    pub(super) fn is_denied(&self, pid: Pid) -> bool {
        self.checks.get(&pid).is_some_and(|checks| checks.permission == Some(Permission::Denied))
    }

    /// `None` while that is being looked up.
    fn may_probe(&mut self, pid: Pid, round: &mut Round) -> Option<bool> {
        if self.caller.uid().is_none_or(|uid| uid == 0) {
            return Some(true);
        }
        let (checks, now_ns) = (self.checks.entry(pid).or_default(), round.now.ns);
        if checks.permission_poll.begin(now_ns.saturating_sub(CHECK_PERMISSION_EVERY_NS), now_ns) {
            round.look_up(Lookup::CheckPermission(self.key, pid, self.caller.clone()));
        }
        checks.permission.map(|permission| permission == Permission::Allowed)
    }

    /// True once its runtimes have been looked at since `since_ns`, or that has taken too long.
    fn check_counting(&mut self, process: &Process, since_ns: u64, round: &mut Round) -> bool {
        let (program, now_ns) = (&process.program, round.now.ns);
        let (poll, runtimes) =
            (&mut self.checks.entry(program.pid).or_default().counting_poll, program.runtimes());
        if runtimes.instances().next().is_none() {
            return true;
        }
        if poll.begin(since_ns.max(now_ns.saturating_sub(CHECK_COUNTING_EVERY_NS)), now_ns) {
            let instances = runtimes.instances().map(|instance| (**instance).clone()).collect();
            let ticket = Ticket::CheckCounting(self.key, program.pid);
            round.inspect(ticket, program.memory(program.pid.leader()), Request::CheckCounting { instances });
        }
        since_ns <= poll.answered_ns || poll.asked_ns + SLOWEST_READ_NS < now_ns
    }

    /// Probes what the session's processes have mapped, and lets go of those held that have all theirs. True if
    /// nothing is left to do. Until counting begins, `newest` is the last program that it waits for.
    pub(super) fn advance(
        &mut self,
        newest: Option<ProgramId>,
        processes: &Processes,
        sites: &Sites,
        round: &mut Round,
    ) -> bool {
        let is_running = newest.is_none();
        for process in processes.chosen_by(self.key) {
            let pid = process.program.pid;
            if !self.is_denied(pid) {
                process
                    .program
                    .space()
                    .binaries()
                    .for_each(|binary| self.attachments.expect(pid, binary, round.now.ns));
            }
        }
        self.ask_for_plans(round);
        // Of a tree that keeps forking, some process is always unready.
        let newest = newest.unwrap_or(processes.last_program());
        // Probes cost the target from the moment that they are in, and the budget runs only from the start.
        if !is_running
            && !self.has_begun
            && (!processes.prepare(self.key, newest, round) || self.attachments.is_planning())
        {
            return false;
        }
        self.has_begun = true;
        let (mut alive, mut unfinished) = (HashSet::default(), Vec::new());
        for process in processes.chosen_by(self.key) {
            let pid = process.program.pid;
            let may_probe = self.may_probe(pid, round);
            alive.extend((may_probe != Some(false)).then_some(pid));
            let is_finished = may_probe
                .is_some_and(|may_probe| !may_probe || self.attach(process, is_running, sites, round));
            unfinished.extend((!is_finished && process.program.id <= newest).then_some(pid));
        }
        self.checks.retain(|pid, _| processes.get(*pid).is_some());
        self.watcher.keep_only(|pid| alive.contains(&pid));
        for pid in self.attachments.keep_only(is_running, |pid| alive.contains(&pid)) {
            round.send(Command::Probes(self.key, ProbeCommand::Detach(pid)));
        }
        for hold in self.holds.extract_if(.., |hold| !unfinished.contains(&hold.pid)) {
            round.answer(hold.request, Answer::Done);
        }
        unfinished.is_empty()
    }

    /// True if nothing is left to do for it.
    fn attach(&mut self, process: &Process, is_running: bool, sites: &Sites, round: &mut Round) -> bool {
        let pid = process.program.pid;
        if process.outlives_leader {
            self.attachments.doubts.add_about_all(NO_LEADER);
        }
        let held_ns = self.holds.iter().find(|hold| hold.pid == pid).map(|hold| hold.since_ns);
        let occasion = match (is_running, self.spec.held && !self.has_missed_hold) {
            (false, _) => Occasion::InTime,
            (true, true) if held_ns.is_some() => Occasion::InTime,
            (true, true) => Occasion::Held,
            (true, false) => Occasion::Late,
        };
        let is_prepared = process.program.prepare(round);
        if is_prepared && is_running && !process.leader_has_exited && process.program.lacks_files() {
            self.attachments.doubts.add_about_all(UNOPENED);
        }
        let is_checked = self.check_counting(process, held_ns.unwrap_or(self.began_ns), round);
        let mut is_finished = is_prepared;
        for binary in process.program.space().binaries() {
            is_finished &= self.attachments.attach((self.key, &self.caller), pid, binary, occasion, round);
        }
        let turn = Turn { program: &process.program, occasion, held_ns, attachments: &mut self.attachments };
        // It may be about to exit, and the names in a VM would go with it.
        is_finished
            && self.watcher.advance(turn, round)
            && is_checked
            && !held_ns.is_some_and(|held_ns| {
                sites.is_reading(process.program.id) && round.now.ns < held_ns + SLOWEST_READ_NS
            })
    }
}
