#[cfg(target_arch = "x86_64")]
mod x86_64;

use proptest::collection::btree_set;
use proptest::prelude::*;

use super::*;

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn the_search_for_a_row_agrees_with_a_scan(starts in btree_set(0..500u32, 1..70), first in 0..5u32, targets in prop::collection::vec(0..5010u64, 1..9), hint in 0..80u32) {
        let rows: Vec<Row> = starts.iter().map(|start| Row { file_offset: start * 10, rule: bytemuck::cast(start + 1) }).collect();
        let mut hints = bytemuck::zeroed_box::<RowHints>();
        // As another table may have left them.
        bytemuck::cast_slice_mut(bytemuck::bytes_of_mut(&mut *hints)).fill(hint);
        for target in targets.repeat(2) {
            let found = Table::new(first, rows.len() as u32).rule(target, &mut hints, |index| Some(rows[(index - first) as usize]));
            let scanned = rows.iter().rfind(|row| u64::from(row.file_offset) <= target);
            prop_assert_eq!(found, scanned.map_or(Rule::NO_INFO, |row| row.rule));
        }
    }
}
