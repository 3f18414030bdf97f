//! From the kernel's record of a sample to one whole stack of sites.

use std::rc::Rc;

use profiler_common::record::PythonEntry;
use profiler_common::runtime::VmFrame;
use profiler_common::walk::WalkEnd;
use profiler_model::record::{RawSample, outcome};
use profiler_model::runtime::{Place, Role, WalkedFrame};

use super::blocker::{Blocker, Patience, Read};
use super::native::Unwinder;
use super::reads;
use super::resolve::{LastStack, Resolver};
use super::sample::Sample;
use crate::code::CodeCatalog;
use crate::processes::{AddressSpace, Region};
use crate::protocol::UnwindRules;
use crate::round::Round;
use crate::sites::{Site, Sites};

/// A thread's next stack mostly has the root of its last. So many last stacks are kept, by thread id.
pub(crate) const LAST_STACKS: usize = 16;

pub(crate) struct Stack<'a> {
    /// From the root, which is a marker if it is incomplete.
    pub(crate) sites: &'a [Rc<Site>],
    pub(crate) end: WalkEnd,
    /// Whether its innermost interpreted frame has a name.
    pub(crate) has_named_code: bool,
}

/// It keeps its lists from one sample to the next, and so allocates nothing for a stack that it has met.
pub(crate) struct Assembler {
    unwinder: Unwinder,
    /// From the leaf.
    frames: Vec<WalkedFrame>,
    last: [LastStack; LAST_STACKS],
    with_leaf: Vec<Rc<Site>>,
}

impl Assembler {
    pub(crate) fn new(rules: Box<dyn UnwindRules>) -> Self {
        Self {
            unwinder: Unwinder::new(rules),
            frames: Vec::new(),
            last: Default::default(),
            with_leaf: Vec::new(),
        }
    }

    /// Lets go of the processes and sites that it keeps for the next samples.
    pub(crate) fn sweep(&mut self) {
        self.last.iter_mut().for_each(LastStack::clear);
    }

    /// The error says what the sample is to wait for, which it does only if it `may_wait`.
    pub(crate) fn assemble(
        &mut self,
        sample: &mut Sample,
        may_wait: bool,
        (sites, codes): (&mut Sites, &mut CodeCatalog),
        round: &mut Round,
    ) -> Result<Stack<'_>, Blocker> {
        let patience = Patience { may_wait, now_ns: round.now.ns };
        if sample.needs_scan() {
            patience.wait_for(Blocker::Scan(sample.program.clone()))?;
            sample.raw.drop_user_stack(WalkEnd::EventsLost);
        }
        let (vm, interpreter) = {
            let runtimes = sample.program.runtimes();
            (runtimes.vm().cloned(), runtimes.interpreter().cloned())
        };
        // The kernel's own view has found one, in a file that is being opened.
        if interpreter.is_none() && !sample.raw.interpreted().is_empty() {
            patience.wait_for(Blocker::Attach(sample.program.clone()))?;
        }
        // First, while the code objects are still as the sample found them.
        if reads::unread_code(&sample.raw).next().is_some() {
            if interpreter.is_some() {
                patience.wait_for(Blocker::Read(Read::Code, sample.program.clone()))?;
            }
            reads::give_up_on_code(&mut sample.raw);
        }
        let space = sample.space();
        let mut end = self.native_frames(sample, &space, patience, round)?;
        drop_compiled_builtins(&mut sample.raw, &space);
        let innermost = self.frames.first().map(|frame| frame.place);
        let is_taken = end != WalkEnd::StackNotTaken;
        for attachment in vm.iter().filter(|_| is_taken).chain(&interpreter) {
            end = attachment.attached.borrow_mut().merge(&sample.raw, &mut self.frames, end);
        }

        let resolver = Resolver { sample, space: &space, vm: vm.as_ref(), interpreter: interpreter.as_ref() };
        let last = &mut self.last[sample.thread.tid.0 as usize % LAST_STACKS];
        let resolved = last.resolve(&self.frames, end, &resolver, (sites, codes));
        let site_of = |index: usize| self.frames.len() - index - usize::from(end == WalkEnd::Root);
        let code = || self.frames.iter().position(|frame| matches!(frame.place, Place::Code(..)));
        let has_named_code =
            sample.raw.header.probe != 0 && code().is_some_and(|index| !resolved[site_of(index)].is_unknown);
        let Some((leaf, Place::Native(address))) = sample.leaf.clone().zip(innermost) else {
            return Ok(Stack { sites: resolved, end, has_named_code });
        };
        // A function that is inlined in an evaluator lies above that evaluator's frames.
        resolved.clone_into(&mut self.with_leaf);
        if let Some(index) = self
            .frames
            .iter()
            .position(|frame| [Place::Native(address), Place::Evaluator(address)].contains(&frame.place))
        {
            self.with_leaf.remove(site_of(index));
            self.with_leaf.push(leaf);
        }
        Ok(Stack { sites: &self.with_leaf, end, has_named_code })
    }

    /// Fills `self.frames`, and says how they end.
    fn native_frames(
        &mut self,
        sample: &mut Sample,
        space: &AddressSpace,
        patience: Patience,
        round: &mut Round,
    ) -> Result<WalkEnd, Blocker> {
        self.frames.clear();
        // The kernel's own frames first: if it walked through code that has been replaced, there is nothing to finish.
        if let Some(end) = self.classify(sample, space, sample.raw.header.view_ns, patience)? {
            return Ok(end);
        }
        if outcome(sample.raw.header.native_outcome) == WalkEnd::NeedsTable {
            let finished = self.unwinder.finish(sample, patience, round);
            // Whatever it has added was walked with the sample's own mappings.
            sample.raw.header.view_ns = u64::MAX;
            finished?;
            if let Some(end) = self.classify(sample, space, u64::MAX, patience)? {
                return Ok(end);
            }
        }
        Ok(outcome(sample.raw.header.native_outcome))
    }

    /// Adds the native frames that `self.frames` lacks. Gives an end if their callers cannot be trusted.
    fn classify(
        &mut self,
        sample: &Sample,
        space: &AddressSpace,
        view_ns: u64,
        patience: Patience,
    ) -> Result<Option<WalkEnd>, Blocker> {
        // Most frames lie in their callee's region, and have its role.
        let mut alike = (0..0, Role::Other);
        for frame in &sample.raw.native()[self.frames.len()..] {
            let (address, sp) = (frame.address, frame.sp);
            if alike.0.contains(&address) {
                self.frames.push(WalkedFrame { place: Place::Native(address), sp, role: alike.1 });
                continue;
            }
            if let Some(frame) = VmFrame::among_native([address, sp]) {
                let sp = self.frames.last().map_or(0, |callee| callee.sp);
                self.frames.push(WalkedFrame { place: Place::Vm(frame), sp, role: Role::Other });
                continue;
            }
            let region = space.find(address);
            let (role, cut) = match region {
                Some(region) => role_in(region, address, view_ns, patience)?,
                None => (Role::Generated, None),
            };
            if let Some(region) = region.filter(|region| has_one_role(region)) {
                alike = (region.range.clone(), role);
            }
            self.frames.push(WalkedFrame { place: Place::Native(address), sp, role });
            if let Some(cut) = cut {
                let own_end = outcome(sample.raw.header.native_outcome);
                let is_last =
                    self.frames.len() == sample.raw.native().len() && own_end == WalkEnd::CopyExhausted;
                return Ok(Some(if is_last { own_end } else { cut }));
            }
        }
        Ok(None)
    }
}

/// To Python, some functions of Cython's and mypyc's are builtins. Their native frames have those names already.
fn drop_compiled_builtins(raw: &mut RawSample, space: &AddressSpace) {
    let is_compiled = |entry: &PythonEntry| {
        let facts = || space.find(entry.position)?.binary()?.facts.get();
        entry.is_builtin() && facts().is_some_and(|facts| facts.is_compiled_module && facts.builds.is_empty())
    };
    let mut end = raw.interpreted().len();
    while let Some(index) = raw.interpreted()[..end].iter().rposition(is_compiled) {
        raw.remove_interpreted(index..index + 1);
        end = index;
    }
}

fn has_one_role(region: &Region) -> bool {
    let facts = region.binary().and_then(|binary| binary.facts.get());
    facts.is_none_or(|facts| facts.builds.iter().all(|build| build.has_one_role()))
}

/// Also gives an end, if the stack must be cut at this frame.
fn role_in(
    region: &Region,
    address: u64,
    view_ns: u64,
    patience: Patience,
) -> Result<(Role, Option<WalkEnd>), Blocker> {
    if let Some(file) = region.file.as_ref().filter(|file| file.is_opening()) {
        patience.wait_for(Blocker::Open(file.clone()))?;
        return Ok((Role::Other, Some(WalkEnd::NeedsTable)));
    }
    let replaced = region.has_changed_since(view_ns).then_some(WalkEnd::CodeReplaced);
    let Some(binary) = region.binary() else { return Ok((Role::Generated, replaced)) };
    binary.sampled_ns.set(patience.now_ns);
    match binary.facts.get() {
        Some(facts) if facts.is_generated => Ok((Role::Generated, replaced)),
        Some(facts) => Ok((facts.role_at(region.offset_of(address)), replaced)),
        // It may be an interpreter, whose callers would be charged with the time of the frames that are missing.
        None => patience
            .wait_for(Blocker::Facts(binary.clone()))
            .map(|()| (Role::Other, Some(WalkEnd::InterpreterNotKnown))),
    }
}
