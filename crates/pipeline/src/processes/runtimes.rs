//! The runtimes in one program, from when their binaries are mapped.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use profiler_common::runtime::Vm;
use profiler_model::inspection::{Failure, Reply, Request};
use profiler_model::runtime::{Attach, Attached, Instance, LoadedBuild, Registry, Walker};
use profiler_model::time::SECOND;
use profiler_model::{BinaryId, Function, RuntimeId};

use super::space::AddressSpace;
use crate::binaries::{Binary, Job};

const LONGEST_REST_NS: u64 = 10 * SECOND;

/// Forks share it.
pub(crate) struct Attachment {
    pub(crate) instance: Rc<Instance>,
    pub(crate) attached: RefCell<Box<dyn Attached>>,
    pub(crate) unknown: Arc<Function>,
}

impl Attachment {
    pub(crate) fn vm(&self) -> Option<&Vm> {
        if let Walker::Vm(vm) = &self.instance.walker { Some(vm) } else { None }
    }

    pub(crate) fn instance_for_worker(&self) -> Box<Instance> {
        Box::new((*self.instance).clone())
    }
}

#[derive(Clone)]
struct Found {
    runtime: RuntimeId,
    /// Each with its bias.
    binaries: Vec<(BinaryId, u64)>,
    builds: Vec<LoadedBuild>,
    /// The one that a problem is reported for.
    binary: Rc<Binary>,
    state: State,
}

#[derive(Clone)]
enum State {
    Absent,
    /// A worker is to look at its memory. The times are zero until one has.
    Starting {
        first_ns: u64,
        next_ns: u64,
    },
    Attached(Rc<Attachment>),
}

#[derive(Clone, Default)]
pub(crate) struct Runtimes {
    found: Vec<Found>,
    /// The one that a worker is attaching to.
    asking: Option<RuntimeId>,
}

impl Runtimes {
    pub(super) fn for_child(&self) -> Self {
        Self { asking: None, ..self.clone() }
    }

    fn attachments(&self) -> impl Iterator<Item = &Rc<Attachment>> {
        self.found.iter().filter_map(|found| {
            if let State::Attached(attachment) = &found.state { Some(attachment) } else { None }
        })
    }

    pub(crate) fn vm(&self) -> Option<&Rc<Attachment>> {
        self.attachments().find(|attachment| attachment.vm().is_some())
    }

    pub(crate) fn interpreter(&self) -> Option<&Rc<Attachment>> {
        self.attachments().find(|attachment| matches!(attachment.instance.walker, Walker::Interpreter(..)))
    }

    pub(crate) fn instances(&self) -> impl Iterator<Item = &Rc<Instance>> {
        let is_context = |found: &&Rc<Attachment>| matches!(found.instance.walker, Walker::ThreadContext(_));
        let thread_context = self.attachments().find(is_context);
        self.vm()
            .into_iter()
            .chain(self.interpreter())
            .chain(thread_context)
            .map(|attachment| &attachment.instance)
    }

    pub(crate) fn is_starting(&self) -> bool {
        self.found.iter().any(|found| matches!(found.state, State::Starting { .. }))
    }

    /// Whether a VM may have started long ago, and no worker has looked yet.
    pub(crate) fn awaits_first_look(&self) -> bool {
        self.found.iter().any(|found| matches!(found.state, State::Starting { first_ns: 0, .. }))
    }

    /// Attaches anew each runtime whose binaries have changed.
    pub(super) fn update(&mut self, space: &AddressSpace, registry: &Registry) {
        let mut all: Vec<Found> = Vec::new();
        for region in &space.regions {
            let Some(binary) = region.likely_binary() else { continue };
            for build in binary.facts.get().iter().flat_map(|facts| &facts.builds) {
                let Some(bias) = (if build.landmark == 0 { Some(0) } else { region.bias(build.landmark) })
                else {
                    continue;
                };
                let runtime = build.runtime;
                let index = all.iter().position(|found| found.runtime == runtime).unwrap_or_else(|| {
                    all.push(Found {
                        runtime,
                        binaries: Vec::new(),
                        builds: Vec::new(),
                        binary: binary.clone(),
                        state: State::Absent,
                    });
                    all.len() - 1
                });
                if !all[index].binaries.contains(&(binary.id(), bias)) {
                    all[index].binaries.push((binary.id(), bias));
                    all[index].builds.push(LoadedBuild { build: build.clone(), bias });
                }
            }
        }
        for found in &mut all {
            match self
                .found
                .iter()
                .find(|old| (old.runtime, &old.binaries) == (found.runtime, &found.binaries))
            {
                Some(old) => found.state = old.state.clone(),
                None => {
                    let attach = registry
                        .get(usize::from(found.runtime.0))
                        .map(|runtime| runtime.attach(&found.builds));
                    found.take(attach.unwrap_or(Attach::Nothing), registry);
                }
            }
        }
        self.found = all;
    }

    /// What to ask a worker about a VM that is starting, if that is due.
    pub(super) fn attach_request(&mut self, now_ns: u64) -> Option<Request> {
        let is_due =
            |found: &&Found| matches!(found.state, State::Starting { next_ns, .. } if next_ns <= now_ns);
        let found = self.found.iter().find(is_due).filter(|_| self.asking.is_none())?;
        self.asking = Some(found.runtime);
        Some(Request::Attach { runtime: found.runtime, builds: found.builds.clone() })
    }

    pub(super) fn attached(&mut self, reply: Result<Reply, Failure>, registry: &Registry, now_ns: u64) {
        let runtime = self.asking.take();
        let Some(found) = self.found.iter_mut().find(|found| Some(found.runtime) == runtime) else { return };
        let State::Starting { first_ns, .. } = found.state else { return };
        let first_ns = if first_ns == 0 { now_ns } else { first_ns };
        let rest_ns = match reply {
            // One that is loaded and never started is tried ever more seldom.
            Ok(Reply::Attach(Attach::Starting)) => ((now_ns - first_ns) / 16).min(LONGEST_REST_NS),
            Ok(Reply::Attach(attach)) => return found.take(attach, registry),
            _ => SECOND,
        };
        found.state = State::Starting { first_ns, next_ns: now_ns + rest_ns };
    }

    pub(super) fn refuse_vm(&mut self, cause: &str) {
        for found in &mut self.found {
            if matches!(&found.state, State::Attached(attachment) if attachment.vm().is_some()) {
                found.binary.report(Job::Attach, cause);
                found.state = State::Absent;
            }
        }
    }
}

impl Found {
    fn take(&mut self, attach: Attach, registry: &Registry) {
        self.state = match attach {
            Attach::Nothing => State::Absent,
            Attach::Starting => State::Starting { first_ns: 0, next_ns: 0 },
            Attach::Refused(cause) => {
                self.binary.report(Job::Attach, &cause);
                State::Absent
            }
            Attach::Done(instance) => {
                let attached =
                    registry.get(usize::from(self.runtime.0)).and_then(|runtime| runtime.open(&instance));
                attached.map_or(State::Absent, |attached| {
                    let unknown = attached.unknown_function().into();
                    State::Attached(Rc::new(Attachment {
                        instance: instance.into(),
                        attached: attached.into(),
                        unknown,
                    }))
                })
            }
        };
    }
}
