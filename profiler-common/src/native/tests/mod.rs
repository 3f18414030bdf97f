#[cfg(target_arch = "x86_64")]
mod x86_64;

use proptest::collection::btree_set;
use proptest::prelude::*;

use super::*;

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn the_search_for_a_row_agrees_with_a_scan(starts in btree_set(0..500u32, 1..70), first in 0..5u32, targets in prop::collection::vec(0..5010u64, 1..9)) {
        let rows: Vec<Row> = starts.iter().map(|start| Row { file_offset: start * 10, rule: bytemuck::cast(start + 1) }).collect();
        for target in targets {
            let found = Table::new(first, rows.len() as u32).rule(target, |index| Some(rows[(index - first) as usize]));
            let scanned = rows.iter().rfind(|row| u64::from(row.file_offset) <= target);
            prop_assert_eq!(found, scanned.map_or(Rule::NO_INFO, |row| row.rule));
        }
    }

    #[test]
    fn a_found_rule_serves_only_its_own_slot_and_offset(slot in 1..crate::maps::MAX_TABLES, offset: u32, bit in 0..46u32) {
        let found = FoundRule::new(slot, offset, Rule::ROOT);
        prop_assert!(found.is_for(slot, offset) && found.slot() == slot);
        let flipped = (u64::from(slot) << 32 | u64::from(offset)) ^ 1 << bit;
        let (other_slot, other_offset) = ((flipped >> 32) as u32, flipped as u32);
        let shares_entry = FoundRule::index(slot, offset) == FoundRule::index(other_slot, other_offset);
        prop_assert!(!(shares_entry && found.is_for(other_slot, other_offset)));
    }
}
