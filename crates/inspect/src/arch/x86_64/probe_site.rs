//! What a uprobe costs depends on its instruction: the kernel emulates a direct jump or call and the `push` of a register,
//! and takes a second trap to step over almost anything else.

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind};

use super::comparisons::Edge;
use super::flow_graph::FlowGraph;
use super::instructions::{branch_target, decode};

const LONGEST_INSTRUCTION: u64 = 15;
/// How many instructions are followed in a straight line.
const LONGEST_RUN: usize = 64;

pub(crate) fn is_emulated(code: &FlowGraph, site: u64) -> bool {
    code.at(site).is_some_and(|instruction| {
        let is_jump = instruction.is_jcc_short_or_near() || instruction.is_jmp_short_or_near();
        let is_push = instruction.mnemonic() == Mnemonic::Push && instruction.op0_kind() == OpKind::Register;
        is_jump || is_push || instruction.is_call_near()
    })
}

/// The instructions that are sure to run from `start` on, up to the first that calls or may go two ways.
fn straight_run(code: &FlowGraph, start: u64) -> impl Iterator<Item = u64> {
    let next = |instruction: &Instruction| match instruction.flow_control() {
        FlowControl::Next => Some(instruction.next_ip()),
        FlowControl::UnconditionalBranch => branch_target(instruction),
        _ => None,
    };
    std::iter::successors(Some(start), move |at| next(code.at(*at)?)).take(LONGEST_RUN)
}

/// Whether a thread at `start` is sure to jump to `function` or call it next.
pub(crate) fn leads_straight_to(code: &FlowGraph, start: u64, function: u64) -> bool {
    let calls =
        |at| code.at(at).is_some_and(|call| call.is_call_near() && branch_target(call) == Some(function));
    straight_run(code, start).any(|at| at == function || calls(at))
}

/// The first emulated instruction that runs exactly when the one at `start` does, or else `start`.
/// `code` has all that can jump there.
pub(crate) fn quickest(code: &FlowGraph, start: u64) -> u64 {
    let mut block = straight_run(code, start).take_while(|at| *at == start || !code.is_jumped_to(*at));
    block.find(|at| is_emulated(code, *at)).unwrap_or(start)
}

/// Sites of which a thread passes one each time that it takes one of the `edges`, and none otherwise. `None` if other ways lead there too.
pub(crate) fn on_edges(code: &FlowGraph, edges: &[Edge]) -> Option<Vec<u64>> {
    let is_start = |at: &u64| edges.iter().any(|edge| edge.to == *at);
    let mut starts: Vec<u64> = edges.iter().map(|edge| edge.to).collect();
    starts.sort_unstable();
    starts.dedup();
    // A compiler may copy a branch, and have the copy's edge join the other's.
    let (mut sites, mut joining) = (Vec::new(), Vec::new());
    for start in starts {
        let run: Vec<u64> = straight_run(code, start).collect();
        match run[1..].iter().position(is_start) {
            Some(last) => joining.extend(&run[..=last]),
            None => sites.push(start),
        }
    }
    let is_private = |to: &u64| {
        code.predecessors(*to)
            .into_iter()
            .all(|from| joining.contains(&from) || edges.contains(&Edge { from, to: *to }))
    };
    sites
        .iter()
        .chain(&joining)
        .all(is_private)
        .then(|| sites.iter().map(|site| quickest(code, *site)).collect())
}

/// Where a thread appears to be while the kernel handles a probe at `site`.
pub(crate) fn addresses_in_probe<'a>(
    read: impl Fn(u64, u64) -> Option<&'a [u8]>,
    site: u64,
) -> impl Iterator<Item = u64> {
    let after = read(site, LONGEST_INSTRUCTION)
        .and_then(|bytes| decode(bytes, site).next())
        .map(|instruction| [Some(instruction.next_ip()), branch_target(&instruction)]);
    [site, site + 1].into_iter().chain(after.into_iter().flatten().flatten())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::arch::comparisons::{where_field_differs, where_third_argument_is_set};

    const START: u64 = 0x100;

    fn graph(code: &[u8]) -> FlowGraph {
        FlowGraph::new(|_, _| Some(code), std::slice::from_ref(&(START..START + code.len() as u64)), &[])
    }

    /// As offsets in the code.
    fn where_set(code: &[&[u8]]) -> Option<Vec<u64>> {
        let code = graph(&code.concat());
        let sites = on_edges(&code, &where_third_argument_is_set(&code, START)?)?;
        Some(sites.into_iter().map(|site| site - START).collect())
    }

    const TEST_EDX: &[u8] = &[0x85, 0xd2];
    const TEST_EAX: &[u8] = &[0x85, 0xc0];
    const CLEAR_EAX: &[u8] = &[0x31, 0xc0];
    const RET: &[u8] = &[0xc3];
    const PUSH_RBX: &[u8] = &[0x53];
    const CALL: &[u8] = &[0xe8, 0, 1, 0, 0];
    const JE: u8 = 0x74;
    const JNE: u8 = 0x75;
    const JMP: u8 = 0xeb;

    #[test]
    fn a_site_moves_to_an_emulated_instruction_unless_a_jump_passes_it_by() {
        assert_eq!(quickest(&graph(&[CLEAR_EAX, CLEAR_EAX, PUSH_RBX].concat()), START), START + 4);
        assert_eq!(quickest(&graph(&[CLEAR_EAX, CLEAR_EAX, &[JE, 0xfc]].concat()), START), START);
        let push_constant = [0x6a, 0];
        assert_eq!(quickest(&graph(&[&push_constant, CALL].concat()), START), START + 2);
    }

    #[test]
    fn an_argument_is_followed_through_the_stack_and_a_call() {
        let (spill, compare) = ([0x89, 0x54, 0x24, 8], [0x83, 0x7c, 0x24, 8, 0]);
        let code = [&spill, CALL, TEST_EDX, &[JNE, 0], &compare, &[JNE, 1], RET, PUSH_RBX];
        assert_eq!(where_set(&code), Some(vec![21]));
    }

    #[test]
    fn a_copy_of_the_branch_that_joins_the_first_has_no_site_of_its_own() {
        assert_eq!(
            where_set(&[
                TEST_EAX,
                &[JE, 7],
                TEST_EDX,
                &[JNE, 1],
                RET,
                PUSH_RBX,
                RET,
                TEST_EDX,
                &[JE, 0xf9],
                CLEAR_EAX,
                &[JMP, 0xf6]
            ]),
            Some(vec![9])
        );
    }

    #[test]
    fn there_is_no_site_if_the_argument_is_computed_with_or_the_path_is_shared() {
        let add_edx_to_eax = [0x01, 0xd0];
        assert_eq!(where_set(&[&add_edx_to_eax, TEST_EDX, &[JNE, 1], RET, PUSH_RBX]), None);
        assert_eq!(where_set(&[TEST_EDX, &[JNE, 2], CLEAR_EAX, PUSH_RBX]), None);
    }

    proptest! {
        #![proptest_config(profiler_testing::seeded())]

        #[test]
        fn any_bytes_give_only_branches_as_comparisons_of_a_field(bytes in prop::collection::vec(any::<u8>(), 0..64)) {
            let load_field = [0x48, 0x8b, 0x47, 16];
            let code = graph(&[&load_field[..], &bytes].concat());
            for edge in where_field_differs(&code, 16) {
                prop_assert!(is_emulated(&code, edge.from));
            }
        }

        #[test]
        fn any_bytes_give_sites_that_their_edges_lead_to(bytes in prop::collection::vec(any::<u8>(), 0..64)) {
            let code = graph(&[TEST_EDX, &bytes].concat());
            if let Some(edges) = where_third_argument_is_set(&code, START) {
                for site in on_edges(&code, &edges).into_iter().flatten() {
                    prop_assert!(edges.iter().any(|edge| straight_run(&code, edge.to).any(|at| at == site)));
                }
            }
        }
    }
}
