//! Watchpoints on a machine or with a keeper that lets them down.

use profiler_common::probe::ProbeKind;
use profiler_common::runtime::python::Watched;
use profiler_common::watch::WatchCounters;
use profiler_model::budget::DEFAULT_BYTES;
use profiler_model::inspection::{self, *};
use profiler_model::time::MILLISECOND;
use profiler_model::{FileOffset, Function, Kind, Pid, SampleTypes, SessionId};

use super::world::{World, probing, spec, user};
use crate::protocol::{
    Answer, AttachOutcome, Command, Doubts, Event, ProbeCommand, ProbeOrder, Request, Targets,
};

/// Counts the one function that matches in an interpreter.
struct Session {
    world: World,
    id: SessionId,
    /// The kinds of the uprobes that were attached.
    uprobes: Vec<ProbeKind>,
}

fn plan() -> Plan {
    let (kind, target) =
        (ProbeKind::Resume as u32, ProbeTarget::Runtime { language: Kind::Python, doubt: None });
    let sites = vec![PlannedSite { offset: FileOffset(8), kind, target, operation: None }];
    let watching = Watching {
        language: Kind::Python,
        new_code: vec![(FileOffset(16), 0)],
        readers: bytemuck::zeroed(),
        entries: Plan { sites, ..Plan::default() },
    };
    Plan { watching: Some(Ok(watching.into())), ..Plan::default() }
}

impl Session {
    fn start(search: &Result<(), Failure>, watching: &AttachOutcome) -> Self {
        let (mut world, mut uprobes) = (World::always_on(DEFAULT_BYTES, SampleTypes::CPU), Vec::new());
        world.spawn(2, "toy");
        world.hold(|command| matches!(command, Command::Inspect { .. } | Command::Probes(..)));
        let request = world.send(Request::Begin(spec(0, Targets::Trees(vec![Pid(2)]), probing(false))));
        for _ in 0..50 {
            world.round(MILLISECOND);
            for command in std::mem::take(&mut world.held) {
                if let Command::Probes(_, ProbeCommand::Attach { probes, .. }) = &command {
                    let kinds = [ProbeKind::NewCode, ProbeKind::Resume].into_iter();
                    uprobes.extend(kinds.filter(|kind| probes.iter().any(|(_, probe)| probe.is(*kind))));
                }
                match answer(&command, search, watching) {
                    Some(event) => world.pipeline.push(event),
                    None => world.execute(command),
                }
            }
        }
        let Answer::Started { id, .. } = world.await_answer(request) else { panic!("it was refused") };
        Self { world, id, uprobes }
    }

    fn order(&mut self, order: ProbeOrder) -> Answer {
        self.world.ask(Request::Probing(self.id, user(0), order))
    }

    /// The keeper takes two seconds over its audit, if it makes one.
    fn end(mut self, missed: Option<u64>) -> Doubts {
        let has_ended =
            |world: &World| world.answers.iter().any(|(_, it)| matches!(it, Answer::ProbesEnded(_)));
        self.order(ProbeOrder::Stop);
        self.world.pass(2);
        assert_eq!(has_ended(&self.world), self.uprobes.contains(&ProbeKind::Resume));
        if let Some(missed) = missed {
            let key = self.world.key;
            self.world.counters.slots[key.slot() as usize].watch =
                WatchCounters { runs: 0, missed, audited: key.0 };
        }
        self.world.pass(5);
        assert!(has_ended(&self.world));
        let Answer::Calls(calls) = self.order(ProbeOrder::Read) else { panic!("no counts") };
        calls.doubts
    }
}

fn answer(command: &Command, search: &Result<(), Failure>, watching: &AttachOutcome) -> Option<Event> {
    Some(match command {
        Command::Inspect { ticket, request, .. } => {
            let watchpoints =
                vec![Watchpoint { code: 64, address: 72, watched: Watched::FirstBytecode as u32 }];
            let found = Reply::FoundCode(FoundCode {
                is_loaded: true,
                has_started: true,
                watchpoints,
                search_from: None,
            });
            let reply = match request {
                inspection::Request::PlanProbes { .. } => Ok(Reply::Plan(plan())),
                inspection::Request::FindCode(_) => search.clone().map(|()| found),
                inspection::Request::CheckCounting { .. } => Ok(Reply::Uncounted(Vec::new())),
                _ => return None,
            };
            Event::Inspected(*ticket, reply)
        }
        &Command::Probes(key, ProbeCommand::Watch { pid, program, .. }) => {
            Event::Watched { key, pid, program, outcome: watching.clone() }
        }
        &Command::Probes(key, ProbeCommand::Unwatch(pid)) => {
            Event::Unwatched { key, pid, has_overlapped: false }
        }
        _ => return None,
    })
}

fn about_python(doubts: &Doubts) -> String {
    doubts.about(&Function::new("f", "", Kind::Python), false).concat()
}

#[test]
fn counts_are_exact_only_once_the_keeper_has_found_no_trap_missed() {
    let end = |missed| {
        let session = Session::start(&Ok(()), &AttachOutcome::Attached);
        assert_eq!(session.uprobes, [ProbeKind::NewCode]);
        about_python(&session.end(missed))
    };
    assert_eq!(end(Some(0)), "");
    assert!(end(Some(3)).starts_with("3 calls were lost"));
    assert!(end(None).contains("did not say whether the kernel skipped"));
}

#[test]
fn a_process_that_cannot_be_watched_has_uprobes_from_the_start_and_is_told_why() {
    let refused = AttachOutcome::Refused("there are no debug registers".into());
    for (search, reason) in [(Ok(()), "no debug registers"), (Err(Failure::Stalled), "could not be searched")]
    {
        let session = Session::start(&search, &refused);
        assert_eq!(session.uprobes, [ProbeKind::NewCode, ProbeKind::Resume]);
        let doubts = session.end(None);
        assert_eq!(about_python(&doubts), "");
        assert!(matches!(&doubts.remarks[..], [remark] if remark.contains(reason)), "{doubts:?}");
    }
}
