//! Finds growth in a runtime, which keeps no history but the ids of its live blocks.
//!
//! Ids count allocations, so a block has been live since its id, and a gap between two ids is work
//! that was done and freed.

use core::cmp::Reverse;
use core::ops::RangeInclusive;

use super::{Floors, Growth, Pattern, Repeats, is_still_rising};
use crate::base::report::Allocation;
use crate::pool::Stats;

/// How many running sums of the live blocks are kept.
const SUMS: usize = 128;

/// With the ids of the blocks that it consists of.
type Found = (Growth, RangeInclusive<u64>);

/// Among `blocks`, which are in order of id.
pub fn growth(blocks: &[Allocation], stats: &Stats) -> Option<Found> {
    let last = stats.allocations.max(blocks.last()?.id);
    // The step that is under way may hide what the others left.
    let found = [last, last - last / 16].map(|last| until(last, blocks, stats));
    let is_leak = |found: &&Found| found.0.pattern == Pattern::Leak;
    found.iter().flatten().find(is_leak).or(found[0].as_ref()).cloned()
}

/// As if the job had stopped at the allocation `last`.
fn until(last: u64, all: &[Allocation], stats: &Stats) -> Option<Found> {
    let blocks = &all[..all.partition_point(|block| block.id <= last)];
    let split = |id| blocks.split_at(blocks.partition_point(|block| block.id <= id));
    let bytes = |blocks: &[Allocation]| blocks.iter().map(|b| b.requested_size).sum::<u64>();
    // The host may be short of memory too, so only some sums are kept.
    let stride = blocks.len().div_ceil(SUMS).max(1);
    let mut sums = [0; SUMS + 1];
    for (index, chunk) in blocks.chunks(stride).enumerate() {
        sums[index + 1] = sums[index] + bytes(chunk);
    }
    let floor = |id| {
        let before = split(id).0;
        sums[before.len() / stride] + bytes(&before[before.len() / stride * stride..])
    };
    // The longest early run of blocks was loaded, and not left behind.
    let runs_of = |blocks| <[Allocation]>::chunk_by(blocks, |a, b| a.id + 1 == b.id);
    let early = runs_of(blocks).take_while(|run| run[0].id <= last / 2);
    let loaded = early.min_by_key(|run| Reverse(run.len())).map_or(0, |run| run[run.len() - 1].id);
    let floors = Floors { last: last - loaded, at: |moment| floor(loaded + moment) };
    let start = loaded + floors.steady_starts().next()?;
    let (older, kept) = split(start);
    let runs = || runs_of(kept);
    let (rises, to) = (runs().count() as u64, floor(last));
    let largest = runs().map(bytes).max()?;
    // The peak shows what a repeat works in, unless it had more blocks than one of them makes.
    let extra = stats.peak_live_allocations.saturating_sub(all.len() as u64);
    let is_own_peak = extra.saturating_mul(rises) <= last - start;
    let under_way = runs_of(all).next_back().filter(|run| run[0].id > last).map_or(0, bytes);
    let above = stats.peak_requested.saturating_sub(bytes(all)) + under_way;
    let work = if is_own_peak { above } else { 0 };
    let repeats = Repeats {
        falls: rises,
        piled: if is_own_peak { extra * rises } else { 0 },
        rises,
        allocations: last - start,
        freed: work.saturating_mul(rises),
        kept: largest.saturating_mul(rises),
        is_uniform: runs().filter(|run| bytes(run) >= largest / 4).count() as u64 > rises / 2,
        older: older.len() as u64,
        ..Repeats::default()
    };
    let is_trend = rises >= 2 * Growth::MIN_RISES
        && is_still_rising(kept.iter().map(|block| block.id), last)
        && Growth::matters(bytes(kept), stats.peak_requested);
    // A late rise may be the step that is under way, below the peak of an earlier one.
    let is_leak = repeats.are_surely_steps() || (repeats.are_steps() && start <= last / 2);
    let pattern = if is_leak { Pattern::Leak } else { Pattern::OnePass };
    let growth = Growth { from: floor(start), to, rises, bursts: 0, pattern };
    is_trend.then_some((growth, start + 1..=last))
}
