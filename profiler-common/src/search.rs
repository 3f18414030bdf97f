//! A binary search that the verifier accepts.

/// The last of `count` sorted entries from `first` whose key is at most `target`, or else `first`.
#[inline(always)]
pub(crate) fn last_at_most<const HALVINGS: u32>(
    mut first: u32,
    mut count: u32,
    target: u64,
    key: impl Fn(u32) -> Option<u64>,
) -> u32 {
    for _ in 0..HALVINGS {
        let half = count / 2;
        if half == 0 {
            break;
        }
        let Some(key) = key(first.wrapping_add(half)) else { break };
        // All ones if the key is too great. A branch here would double the verifier's paths each round.
        let beyond = (target.wrapping_sub(key) as i64 >> 63) as u32;
        first = first.wrapping_add(half & !core::hint::black_box(beyond));
        count -= half;
    }
    first
}
