//! Judges what a series of steps leaves behind.

use hashbrown::HashMap;
use tightfit::explain::{Floors, Growth, Pattern, Repeats, Scope, is_still_rising};

use super::lives::Life;
use super::steps::Steps;
use super::{Key, group};

/// Blocks that are replaced by larger ones must grow this often to be a trend, as they also do so by
/// chance.
const REGROWN_RISES: u64 = 12;
/// How many starts of a steady rise are looked into.
const TRIES: usize = 4;

/// A rise of the floor, and the blocks that it consists of.
pub struct Rise {
    pub growth: Growth,
    pub kept: Vec<u32>,
    /// How long its steps take.
    pub pace: usize,
    /// Whether nothing but whole steps could look like it.
    pub is_sure: bool,
}

pub struct Judge<'a> {
    steps: &'a Steps<'a>,
    peak: u64,
    /// For each step, the least that is live at its end or at a later step's.
    bytes: Vec<u64>,
    blocks: Vec<u32>,
}

fn floors<T: Ord + Copy>(mut levels: Vec<T>) -> Vec<T> {
    (1..levels.len()).rev().for_each(|at| levels[at - 1] = levels[at - 1].min(levels[at]));
    levels
}

fn total(blocks: &[Life]) -> u64 {
    blocks.iter().map(|life| life.size).sum()
}

impl<'a> Judge<'a> {
    pub fn new(steps: &'a Steps<'a>, peak: u64) -> Self {
        let bytes = floors(steps.ends.iter().map(|end| end.bytes).collect());
        let blocks = floors(steps.ends.iter().map(|end| end.blocks).collect());
        Self { steps, peak, bytes, blocks }
    }

    fn last(&self) -> usize {
        self.bytes.len() - 1
    }

    /// The steps after `first` that raise the floor, less those that add next to nothing.
    fn rises(&self, first: usize) -> impl Iterator<Item = usize> {
        let gain = |step: usize| self.bytes[step] - self.bytes[step - 1];
        let all = (first + 1..=self.last()).filter(move |step| gain(*step) > 0);
        let mean = self.gain(first) / all.clone().count().max(1) as u64;
        all.filter(move |step| gain(*step) > mean / 8)
    }

    fn gain(&self, first: usize) -> u64 {
        self.bytes[self.last()] - self.bytes[first]
    }

    /// The blocks of the steps after `first` that are never freed.
    fn survivors(&self, first: usize) -> Vec<Life> {
        let steps = self.steps;
        steps.lives.survivors(steps.end(first)..steps.end(self.last()), steps.time.end).collect()
    }

    /// Whether the job has risen about as far before, for about as long, and come back down.
    fn has_precedent(&self, gain: u64, length: usize) -> bool {
        let (mut above, mut height) = (0, 0);
        self.steps.ends.iter().zip(&self.blocks).zip(&self.bytes).any(|((end, blocks), bytes)| {
            (above, height) = match end.blocks > *blocks {
                true => (above + 1, (end.bytes - bytes).max(height)),
                false => (0, 0),
            };
            above > 0 && 2 * above >= length && height >= gain / 2
        })
    }

    fn rise(&self, first: usize, gain: u64, pattern: Pattern, kept: &[Life]) -> Rise {
        let (to, rises) = (self.bytes[self.last()], self.rises(first).count() as u64);
        let time = self.steps.end(self.last()) - self.steps.end(first);
        Rise {
            growth: Growth { from: to - gain, to, rises, bursts: 0, pattern },
            kept: kept.iter().map(|life| life.block).collect(),
            pace: time / (self.last() - first),
            is_sure: false,
        }
    }

    fn repeats(&self, first: usize, kept: &[Life]) -> Repeats {
        let groups = group(self.steps.lives.trace, kept.iter().map(|life| life.block).collect());
        Repeats {
            is_uniform: groups.top.first().is_some_and(|top| top.bytes >= groups.bytes / 10 * 9),
            rises: self.rises(first).count() as u64,
            kept: self.gain(first),
            kept_blocks: u64::from(self.blocks[self.last()] - self.blocks[first]),
            scope: self.steps.main_scope(kept.iter().copied()),
            ..self.steps.repeats(first)
        }
    }

    /// More and more blocks, which step after step leaves behind.
    fn accumulation(&self, first: usize, mut kept: Vec<Life>) -> Option<Rise> {
        let (steps, last, gain) = (self.steps, self.last(), self.gain(first));
        let counts = Floors { last: last as u64, at: |step| self.blocks[step as usize].into() };
        let late = steps.end(first + (last - first) * 2 / 3);
        let old = total(&kept[..kept.partition_point(|life| life.born < late)]);
        if counts.thirds(first as u64).contains(&0) || old < gain / 4 {
            return None;
        }
        // For each key: in how many steps it kept a block, the latest of them, and its first block.
        let key = |life: &Life| Key::of(steps.lives.trace, life.block);
        let mut keys: HashMap<Key, (u64, usize, usize)> = HashMap::new();
        let mut step = first;
        for life in &kept {
            step += (step..last).take_while(|step| steps.end(*step) <= life.born).count();
            let (times, latest, _) = keys.entry(key(life)).or_insert((0, first, life.born));
            *times += u64::from(std::mem::replace(latest, step) != step);
        }
        let recurs =
            |life: &Life| matches!(keys[&key(life)], (Growth::MIN_RISES.., _, born) if born < late);
        let recurring = kept.iter().filter(|life| recurs(life)).map(|life| life.size).sum::<u64>();
        if recurring > gain / 2 {
            kept.retain(recurs);
        } else if self.rises(first).count() as u64 >= 2 * Growth::MIN_RISES {
            kept.retain(|life| life.born < steps.end(last - 1));
        } else {
            return None;
        }
        let (repeats, gain) = (self.repeats(first, &kept), gain.min(total(&kept)));
        let pattern = match (repeats.are_steps(), Growth::matters(gain, self.peak)) {
            (true, true) => Pattern::Leak,
            (true, false) => Pattern::Slight,
            (false, true) => Pattern::OnePass,
            (false, false) => return None,
        };
        Some(Rise { is_sure: repeats.are_surely_steps(), ..self.rise(first, gain, pattern, &kept) })
    }

    /// As many blocks as before, but larger. One that is made anew in each step, with that step's
    /// result added, is a leak. Many are a cache, and if the step's own work grows more, a batch.
    fn regrowth(&self, first: usize, mut kept: Vec<Life>) -> Option<Rise> {
        let (steps, lives, gain) = (self.steps, self.steps.lives, self.gain(first));
        let (last, rises) = (self.last(), self.rises(first).count() as u64);
        let is_trend = rises >= REGROWN_RISES || (rises >= 4 && rises == last as u64);
        if !is_trend || !Growth::matters(gain, self.peak) {
            return None;
        }
        let (start, end) = (steps.end(first), steps.end(last));
        if steps.time.end > end {
            kept = lives.survivors(start..end, end).collect();
        }
        let mut replaced: HashMap<u64, u32> = HashMap::new();
        for life in lives.survivors(0..start, start).filter(|life| life.dies < end) {
            *replaced.entry(life.size).or_default() += 1;
        }
        kept.retain(|life| {
            replaced.get_mut(&life.size).filter(|n| **n > 0).map(|n| *n -= 1).is_none()
        });
        let top = |time| lives.levels(time).map(|level| level.bytes).max().unwrap_or(0);
        let tenth = (last - first).div_ceil(10);
        let lift =
            top(steps.end(last - tenth)..end).saturating_sub(top(start..steps.end(first + tenth)));
        let is_one = kept.iter().any(|life| life.size >= gain / 3 * 2)
            && kept.iter().filter(|life| life.size >= gain / 3).count() == 1;
        let repeats = Repeats { unwinding: 0, is_uniform: true, ..self.repeats(first, &kept) };
        let is_leak = is_one
            && rises >= REGROWN_RISES
            && lift / 3 < gain
            && repeats.scope != Scope::Buildup
            && repeats.are_steps();
        let pattern = if is_leak { Pattern::Leak } else { Pattern::Lengthening };
        Some(self.rise(first, gain, pattern, &kept))
    }

    /// A rise that lasts to the last step.
    fn steady(&self) -> Option<Rise> {
        let last = self.last();
        let floors = Floors { last: last as u64, at: |step| self.bytes[step as usize] };
        let mut longest = usize::MAX;
        let is_shorter = |start: &usize| {
            let is_shorter = last - start <= longest;
            longest = if is_shorter { (last - start) * 2 / 3 } else { longest };
            is_shorter
        };
        let mut starts = floors.steady_starts().map(|start| start as usize).filter(is_shorter);
        starts.by_ref().take(TRIES).find_map(|start| {
            if !is_still_rising(self.rises(start).map(|step| step as u64), last as u64)
                || self.has_precedent(self.gain(start), last - start)
            {
                return None;
            }
            let found = self.accumulation(start, self.survivors(start));
            found.or_else(|| self.regrowth(start, self.survivors(start)))
        })
    }

    /// Any other rise in the later half of the steps.
    fn irregular(&self) -> Option<Rise> {
        let first = self.bytes.len() / 2;
        let kept = self.survivors(first);
        let gain = self.gain(first).min(total(&kept));
        let is_rise = self.blocks[self.last()] > self.blocks[first]
            && Growth::matters(gain, self.peak)
            && !self.has_precedent(gain, self.last() + 1 - self.rises(first).next()?);
        is_rise.then(|| self.rise(first, gain, Pattern::Irregular, &kept))
    }

    /// Three steps make only two rises, but a line that keeps a block in each of them shows a third.
    fn in_each_of_three(&self) -> Option<Rise> {
        let (steps, trace) = (self.steps, self.steps.lives.trace);
        let [first, second, third] = self.blocks[..] else { return None };
        let survivors = || steps.lives.survivors(steps.time.start..steps.end(2), steps.time.end);
        let mut seen: HashMap<Key, u8> = HashMap::new();
        for life in survivors().filter(|life| trace.site_of(life.block as usize).is_some()) {
            let step = steps.ends.partition_point(|end| end.time as usize <= life.born);
            *seen.entry(Key::of(trace, life.block)).or_default() |= 1 << step;
        }
        let is_in_each = |life: &Life| seen.get(&Key::of(trace, life.block)) == Some(&0b111);
        let kept: Vec<Life> = survivors().filter(is_in_each).collect();
        let later = total(&kept[kept.partition_point(|life| life.born < steps.end(0))..]);
        let is_leak = first < second
            && second < third
            && (1..3).all(|step| self.bytes[step] - self.bytes[step - 1] > later / 4)
            && Growth::matters(later, self.peak)
            && self.repeats(0, &kept).are_surely_steps();
        // The first step may make the model at the same line.
        let gain = total(&kept).min(later / 2 * 3);
        let mut rise =
            is_leak.then(|| self.rise(0, gain.min(self.bytes[2]), Pattern::Leak, &kept))?;
        rise.growth.rises = Growth::MIN_RISES;
        Some(rise)
    }

    /// The first step is left out, as it makes what the others reuse.
    pub fn verdict(&self) -> Option<Rise> {
        if self.bytes.len() < 3 {
            return None;
        }
        match self.steady().or_else(|| self.in_each_of_three()) {
            Some(rise) if rise.growth.pattern != Pattern::Slight => Some(rise),
            slight => self.irregular().or(slight),
        }
    }
}
