//! Merging Scheme frames into the native stack. Each call from C, by `scm_call_n`, puts a boot frame on the
//! VM's stack, so the runs between those pair off with its native frames.

use profiler_common::runtime::VmFrame;
use profiler_common::runtime::guile::SAVED;
use profiler_common::walk::WalkEnd;
use profiler_model::record::{RawSample, outcome};
use profiler_model::runtime::{Attached, Place, Role, WalkedFrame};
use profiler_model::{Function, Kind};

use super::Library;
use crate::runtime::merge::{address, append, rewrite};

/// An instruction of bytecode.
pub(super) const BYTECODE: u64 = 0;
/// An address in the JIT's code. If that has called a helper, the detail is the position that it last saved.
pub(super) const COMPILED: u64 = 1;

/// The longest call instruction.
const CALL_BYTES: u64 = 12;

impl Attached for Library {
    fn merge(&mut self, sample: &RawSample, frames: &mut Vec<WalkedFrame>, end: WalkEnd) -> WalkEnd {
        if end == WalkEnd::StackNotTaken {
            return end;
        }
        let own = (sample.vm(), outcome(sample.header.vm_outcome));
        rewrite(frames, |native, out| self.splice(own, (native, end), out))
    }

    fn unknown_function(&self) -> Function {
        Function::new("[unknown Scheme procedure]", "", Kind::Scheme)
    }
}

fn is_generated(frame: &WalkedFrame) -> bool {
    frame.role == Role::Generated
}

impl Library {
    fn is_engine(&self, frame: &WalkedFrame) -> bool {
        self.engines.iter().any(|engine| engine.code.contains(&address(frame)))
    }

    /// Where the running procedure is. `innermost` are the native frames above the last call from C.
    fn leaf(&self, own: &[[u64; 2]], innermost: &[WalkedFrame]) -> Option<VmFrame> {
        let [position, other] = *own.first()?;
        let at = |position| Some(VmFrame::new(BYTECODE, position, 0));
        if position & SAVED == 0 {
            // An engine that is leaving has given the register back.
            if innermost
                .iter()
                .find(|frame| self.is_engine(frame))
                .is_some_and(|frame| self.leaving.contains(&address(frame)))
            {
                return at(other);
            }
            // A call pushes its frame before it leaves, which would look like a recursion.
            let is_calling =
                own.get(1).is_some_and(|[_, caller]| caller.wrapping_sub(position) <= CALL_BYTES);
            return at(position).filter(|_| !is_calling);
        }
        match innermost.iter().position(|frame| is_generated(frame) || self.is_engine(frame)) {
            Some(0) if is_generated(&innermost[0]) => Some(VmFrame::new(COMPILED, address(&innermost[0]), 0)),
            Some(index) if is_generated(&innermost[index]) => {
                Some(VmFrame::new(COMPILED, address(&innermost[index]).wrapping_add(1), position & !SAVED))
            }
            Some(index) if self.entering.contains(&address(&innermost[index]).wrapping_add(1)) => at(other),
            // A call from C has made its callee's frame, and has yet to look up its code.
            _ if own.get(1).is_some_and(|[_, caller]| {
                *caller == position & !SAVED && self.boot_code.contains(caller)
            }) =>
            {
                None
            }
            _ => at(position & !SAVED),
        }
    }

    /// `own` is what the sample has of the VM's stack. `frames` is empty.
    fn splice(
        &self,
        (own, own_end): (&[[u64; 2]], WalkEnd),
        (native, native_end): (&[WalkedFrame], WalkEnd),
        frames: &mut Vec<WalkedFrame>,
    ) -> WalkEnd {
        let is_call = |frame: &WalkedFrame| self.call_from_c.contains(&address(frame));
        let innermost = &native[..native.iter().position(is_call).unwrap_or(native.len())];
        let mut give_up = |why| {
            // Native callers below the missing frames would be charged with their time.
            frames.extend(innermost);
            why
        };
        if innermost.len() < native.len() && !matches!(own_end, WalkEnd::Root | WalkEnd::Truncated) {
            return give_up(own_end);
        }

        let is_boot = |frame: &VmFrame| self.boot_code.contains(&frame.parts().1);
        let callers = own.iter().skip(1).map(|[_, position]| *position).filter(|position| *position != 0);
        // A return address lies just after its call.
        let callers = callers.map(|at| {
            VmFrame::new(BYTECODE, at.wrapping_sub(u64::from(!self.boot_code.contains(&at)) * 4), 0)
        });
        let leaf = self.leaf(own, innermost).filter(|leaf| leaf.parts().1 != 0);
        let scheme: Vec<VmFrame> = leaf.into_iter().chain(callers).collect();
        let (boots, calls) = (
            scheme.iter().filter(|frame| is_boot(frame)).count(),
            native.iter().filter(|frame| is_call(frame)).count(),
        );
        // The innermost call may not have its boot frame yet, or have it no longer.
        let unpaired = match (native_end, own_end) {
            (WalkEnd::Root, WalkEnd::Root) if boots > calls || calls > boots + 1 => {
                return give_up(WalkEnd::InterpreterInTransition);
            }
            (WalkEnd::Root, WalkEnd::Root) => calls - boots,
            _ => 0,
        };

        let mut runs = scheme.split_inclusive(is_boot);
        for (index, segment) in native.split_inclusive(is_call).enumerate() {
            let run = if index < unpaired { None } else { runs.next() };
            let is_cut =
                own_end == WalkEnd::Truncated && run.and_then(<[_]>::last).is_none_or(|last| !is_boot(last));
            // Below the last call from C there is only the position that the thread had saved before it.
            let run = run
                .filter(|_| segment.last().is_some_and(is_call) || native_end != WalkEnd::Root)
                .unwrap_or_default();
            let compiled = segment.iter().position(is_generated).filter(|_| !run.is_empty());
            let host = compiled
                .or(segment.iter().position(|frame| self.is_engine(frame) || is_call(frame)))
                .unwrap_or(segment.len());
            frames.extend(&segment[..host]);
            append(frames, run.iter().filter(|frame| !is_boot(frame)).copied().map(Place::Vm));
            if is_cut {
                return WalkEnd::Truncated;
            }
            frames.extend(&segment[host + usize::from(compiled.is_some())..]);
        }
        if native_end != WalkEnd::Root {
            append(frames, runs.flatten().filter(|frame| !is_boot(frame)).copied().map(Place::Vm));
        }
        if own_end == WalkEnd::Truncated { own_end } else { native_end }
    }
}

#[cfg(test)]
mod tests {
    use WalkEnd::{InterpreterInTransition, InterpreterNotKnown, NoUnwindInfo, Root, Truncated};

    use super::*;
    use crate::runtime::guile::Engine;

    const ENGINE: u64 = 150;
    const CALL: u64 = 250;
    const JIT: u64 = 900;
    const BOOT: u64 = 5000;

    /// Scheme frames come out as their addresses, which are over 1000, or are the JIT's.
    fn spliced(native: &[u64], native_end: WalkEnd, own: &[u64], own_end: WalkEnd) -> (Vec<u64>, WalkEnd) {
        let library = Library {
            engines: vec![Engine { code: 100..200, register: 0, handlers: 0 }],
            call_from_c: 200..300,
            boot_code: vec![BOOT],
            entering: vec![161],
            ..Library::default()
        };
        let own: Vec<[u64; 2]> =
            own.iter().zip(0..).map(|(at, index)| [*at, if index == 0 { 7000 } else { *at }]).collect();
        let role = |at| if at == JIT { Role::Generated } else { Role::Other };
        let native: Vec<_> = native
            .iter()
            .map(|at| WalkedFrame { place: Place::Native(*at), sp: 0, role: role(*at) })
            .collect();
        let mut frames = Vec::new();
        let end = library.splice((&own, own_end), (&native, native_end), &mut frames);
        let shown = |frame: &WalkedFrame| {
            if let Place::Vm(frame) = frame.place { frame.parts().1 } else { address(frame) }
        };
        (frames.iter().map(shown).collect(), end)
    }

    #[test]
    fn each_run_goes_above_its_engine_or_in_place_of_its_compiled_code() {
        let (native, own) = ([ENGINE, CALL, 1, JIT, ENGINE, CALL, 2], [1100, BOOT, 1204, 1304, BOOT, 0]);
        assert_eq!(
            spliced(&native, Root, &own, Root),
            (vec![1100, ENGINE, CALL, 1, 1200, 1300, ENGINE, CALL, 2], Root)
        );
    }

    #[test]
    fn the_leaf_is_never_a_stale_position() {
        let leaf =
            |native: &[u64], first| spliced(&[native, &[CALL]].concat(), Root, &[first, 1204, BOOT], Root).0;
        assert_eq!(leaf(&[JIT, ENGINE], SAVED | 1100), [JIT, 1200, ENGINE, CALL]);
        assert_eq!(leaf(&[1, 160], SAVED | 1100), [1, 7000, 1200, 160, CALL]);
        assert_eq!(leaf(&[1, ENGINE], SAVED | 1100), [1, 1100, 1200, ENGINE, CALL]);
        assert_eq!(leaf(&[ENGINE], 1196), [1200, ENGINE, CALL]);
    }

    #[test]
    fn a_call_from_c_that_has_no_frame_yet_takes_none() {
        let (native, own) = ([CALL, 1, ENGINE, CALL], [SAVED | 1100, BOOT, 0]);
        assert_eq!(spliced(&native, Root, &own, Root), (vec![CALL, 1, 1100, ENGINE, CALL], Root));
    }

    #[test]
    fn missing_frames_are_marked_and_charged_to_no_caller() {
        let native = [1, ENGINE, CALL, 2];
        assert_eq!(spliced(&native, Root, &[], InterpreterNotKnown), (vec![1, ENGINE], InterpreterNotKnown));
        assert_eq!(
            spliced(&native, Root, &[1100, BOOT, BOOT], Root),
            (vec![1, ENGINE], InterpreterInTransition)
        );
        assert_eq!(spliced(&native, Root, &[1100, 1204], Truncated), (vec![1, 1100, 1200], Truncated));
        assert_eq!(
            spliced(&[1], NoUnwindInfo, &[SAVED | 1100, BOOT, 1204, BOOT], Root),
            (vec![1, 1100, 1200], NoUnwindInfo)
        );
    }
}
