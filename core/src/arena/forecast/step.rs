//! One step of a job, as the large blocks that it makes in order.

use alloc::vec::Vec;
use core::cmp::Reverse;

use super::{MARGIN, with_margin};
use crate::base::addr::round_up;

/// A plan has at most this many blocks on the host, which bounds the time to make it.
const MOST_CHOSEN: usize = 1024;

#[derive(Clone, Copy)]
pub(super) struct Birth {
    pub size: u64,
    /// The bytes in use with it, and those on the host before it.
    pub level: u64,
    pub on_host: u64,
    /// How many blocks were made while it lived, itself included.
    pub life: Option<usize>,
}

impl Birth {
    /// Layers repeat their sizes too, but at levels that differ by at least a block.
    pub fn repeats_in(&self, later: &Self) -> bool {
        self.size == later.size && self.level.abs_diff(later.level) <= self.level / MARGIN / 4
    }
}

/// What a block is for, as far as sizes tell: its own, and those made just before and after it. Each
/// layer of a model has the same ones.
pub(super) type Role = [u64; 3];

pub(super) struct Step {
    /// From its lowest level on.
    births: Vec<Birth>,
    /// The bytes that must be on the host after each of them, beyond those that always are.
    excess: Vec<u64>,
    granule: u64,
}

/// For each distance, how many of the latest sizes are the same that much earlier: the Z-function.
fn repeats(log: &[Birth]) -> Vec<usize> {
    let size = |back: usize| log[log.len() - 1 - back].size;
    let (mut same, mut left, mut right) = (alloc::vec![0; log.len()], 0, 0);
    for distance in 1..log.len() {
        let mut count =
            if distance < right { same[distance - left].min(right - distance) } else { 0 };
        while distance + count < log.len() && size(count) == size(distance + count) {
            count += 1;
        }
        same[distance] = count;
        if distance + count > right {
            (left, right) = (distance, distance + count);
        }
    }
    same
}

impl Step {
    /// The step that the log ends with twice, and the place in it of the next block.
    pub fn find(log: &[Birth], room: u64, granule: u64) -> Option<(Self, usize)> {
        let (same, end) = (repeats(log), log.len());
        let is_step = |&len: &usize| {
            let mut pairs = log[end - 2 * len..].iter().zip(&log[end - len..]);
            same[len] >= len && pairs.all(|(earlier, later)| earlier.repeats_in(later))
        };
        // A loop within a step repeats too, so this takes the outermost, but no multiple of it.
        let outer = |inner: Option<usize>, len| match inner {
            Some(inner) if 2 * len <= inner + same[inner] && len % inner == 0 => Some(inner),
            _ => Some(len).filter(is_step).or(inner),
        };
        let len = (1..=end / 2).fold(None, outer)?;
        let lowest = (end - 2 * len..end - len).min_by_key(|&at| log[at].level - log[at].size)?;
        let births = Vec::from(&log[lowest..lowest + len]);
        let always = births.iter().map(|birth| birth.on_host).min()?;
        let excess = births.iter().map(|b| with_margin(b.level).saturating_sub(room + always));
        Some((Self { excess: excess.collect(), births, granule }, (end - lowest) % len))
    }

    pub fn births(&self) -> &[Birth] {
        &self.births
    }

    fn role(&self, at: usize) -> Role {
        let len = self.births.len();
        [at, at + len - 1, at + 1].map(|at| self.births[at % len].size)
    }

    /// The places of the blocks that are made during its life, if that ends within the step.
    fn life(&self, at: usize) -> core::ops::Range<usize> {
        let end = self.births[at].life.map(|life| at + life);
        at..end.filter(|&end| end <= self.births.len()).unwrap_or(at)
    }

    fn peak(excess: &[u64]) -> Option<usize> {
        (0..excess.len()).max_by_key(|&at| excess[at]).filter(|&at| excess[at] > 0)
    }

    /// The roles of the blocks that are live at the peak, from that with the most bytes down.
    pub fn roles(&self) -> Vec<Role> {
        let peak = Self::peak(&self.excess).unwrap_or(0);
        let live = (0..self.births.len()).filter(|&at| self.life(at).contains(&peak));
        let mut roles: Vec<Role> = live.map(|at| self.role(at)).collect();
        roles.sort_unstable();
        let mut groups: Vec<&[Role]> = roles.chunk_by(|a, b| a == b).collect();
        groups.sort_by_key(|same| Reverse(same[0][0] * same.len() as u64));
        groups.into_iter().map(|same| same[0]).collect()
    }

    /// How much of each block goes to the host, so that the rest fits. The `favoured` roles go first,
    /// in order, and among equals the block that lives longest.
    pub fn cover(&self, favoured: &[Role]) -> Vec<u64> {
        let rank = |at| favoured.iter().position(|role| *role == self.role(at));
        let mut order: Vec<usize> = (0..self.births.len()).collect();
        order.sort_by_cached_key(|&at| {
            (rank(at).unwrap_or(usize::MAX), Reverse(self.life(at).len()))
        });
        let zeros = || alloc::vec![0; self.births.len()];
        let (mut excess, mut on_host, mut load) = (self.excess.clone(), zeros(), zeros());
        let most = round_up(excess.iter().copied().fold(0, u64::max), self.granule);
        for _ in 0..MOST_CHOSEN {
            let Some(peak) = Self::peak(&excess) else { break };
            let Some(next) = order.iter().position(|&at| self.life(at).contains(&peak)) else {
                break;
            };
            let (at, life) = (order[next], self.life(order[next]));
            // A block for a lower peak may live through the highest too, and must not add to that.
            let room = most - load[life.clone()].iter().copied().fold(0, u64::max);
            let left = room.min(self.births[at].size - on_host[at]);
            let more = round_up(excess[peak], self.granule).min(left);
            on_host[at] += more;
            for at in life {
                (excess[at], load[at]) = (excess[at].saturating_sub(more), load[at] + more);
            }
            if more == left {
                order.remove(next);
            }
        }
        on_host
    }
}
