//! Which methods are running at an address in compiled code. HotSpot records that only at calls and safepoints.

use foldhash::HashSet;
use iced_x86::FlowControl;

use crate::binary::decode;

/// How many runs of straight code are followed, and how much of each at a time.
const MOST_RUNS: usize = 96;
pub(super) const RUN_BYTES: u32 = 128;

/// A `Method` and an index in its bytecode, if that is known.
pub(super) type Scope = (u64, Option<u16>);

/// The first offsets with a record that control can reach from `start`, and whether it can also leave the method
/// first. The nearest record in the code will not do: it is often that of a cold path.
pub(super) fn reachable(
    start: u32,
    code: impl Fn(u32) -> Option<Vec<u8>>,
    next_record: impl Fn(u32) -> Option<u32>,
) -> (Vec<u32>, bool) {
    let (mut pending, mut seen) = (std::collections::VecDeque::from([start]), HashSet::default());
    let (mut records, mut leaves) = (Vec::new(), false);
    while let Some(run) = pending.pop_front().filter(|_| seen.len() < MOST_RUNS) {
        let Some(bytes) = seen.insert(run).then(|| code(run)).flatten() else { continue };
        let record = next_record(run);
        for instruction in decode(&bytes, run.into()) {
            let at = instruction.ip() as u32;
            if let Some(record) = record.filter(|record| *record <= at) {
                records.push(record);
                break;
            }
            if at.wrapping_sub(run) > RUN_BYTES - 16 {
                pending.push_front(at);
                break;
            }
            let flow = instruction.flow_control();
            if matches!(flow, FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch) {
                pending.extend(u32::try_from(instruction.near_branch_target()));
            }
            leaves |= flow == FlowControl::Return;
            if !matches!(
                flow,
                FlowControl::Next
                    | FlowControl::Call
                    | FlowControl::IndirectCall
                    | FlowControl::ConditionalBranch
            ) {
                break;
            }
        }
    }
    (records, leaves)
}

/// What two lists of scopes, outermost first, agree on.
pub(super) fn shared(mut ours: Vec<Scope>, theirs: Vec<Scope>) -> Vec<Scope> {
    let same = ours.iter().zip(&theirs).take_while(|(ours, theirs)| ours == theirs).count();
    let has_same_method =
        ours.get(same).zip(theirs.get(same)).is_some_and(|(ours, theirs)| ours.0 == theirs.0);
    ours.truncate(same + usize::from(has_same_method));
    ours.iter_mut().skip(same).for_each(|(_, index)| *index = None);
    ours
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loop_goes_by_the_records_that_it_leads_to() {
        // loop: nop; jne loop; jmp poll; cold: nop; poll: nop; ret
        let code = [0x90, 0x75, 0xfd, 0xeb, 1, 0x90, 0x90, 0xc3];
        let from = |start| {
            reachable(
                start,
                |at| Some(code.get(at as usize..)?.into()),
                |at| [5, 6].into_iter().find(|record| *record >= at),
            )
        };
        assert_eq!([0, 5, 7].map(from), [(vec![6], false), (vec![5], false), (vec![], true)]);
    }

    #[test]
    fn scopes_that_disagree_give_their_common_caller() {
        let inlined = |index, method| vec![(1, Some(3)), (2, Some(index)), (method, Some(0))];
        assert_eq!(shared(inlined(5, 7), inlined(9, 8)), [(1, Some(3)), (2, None)]);
        assert_eq!(shared(inlined(5, 7), inlined(5, 7)), inlined(5, 7));
    }
}
