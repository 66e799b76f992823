//! What a job's history says about growth: in its steps, in a last stretch that is unlike them, and in
//! blocks that pile up between bursts of frees.

use hashbrown::HashSet;
use tightfit::explain::{Evidence, Groups, Growth, Pattern};

use super::lives::{Life, Lives};
use super::rise::{Judge, Rise};
use super::steps::Steps;
use super::{Key, group};
use crate::trace::Trace;

/// How often the stretch after the last step is cut into finer steps of its own.
const ZOOMS: usize = 3;
/// A burst frees at least this many old blocks.
const BURST: usize = 3;

#[derive(Default)]
pub struct History {
    /// How many whole steps there are.
    pub steps: u64,
    /// What was live between the last of them and the next.
    pub between_steps: Option<u64>,
    /// With the blocks that it consists of.
    pub growth: Option<(Growth, Groups<Key>)>,
}

struct Study<'a> {
    lives: &'a Lives<'a>,
    end: usize,
    peak: u64,
}

impl Study<'_> {
    fn keys(&self, rise: &Rise) -> HashSet<Key> {
        rise.kept.iter().map(|block| Key::of(self.lives.trace, *block)).collect()
    }

    /// How often blocks like those of `rise` were freed together, after surviving whole steps.
    fn bursts(&self, rise: &Rise) -> u64 {
        let (lives, keys) = (self.lives, self.keys(rise));
        let start = lives.history().start;
        let is_old = |life: &Life| {
            life.born >= start
                && life.dies - life.born >= 2 * rise.pace
                && keys.contains(&Key::of(lives.trace, life.block))
        };
        // Blocks of one step that go together are its results, and no pile.
        let is_pile = |burst| {
            let born = lives.during(burst).filter(is_old).map(|life| life.born);
            let (count, first, last) = born
                .fold((0, usize::MAX, 0), |(count, first, last), born| {
                    (count + 1, born.min(first), born.max(last))
                });
            count >= BURST && last - first >= rise.pace
        };
        lives.bursts(start..self.end).filter(|burst| is_pile(burst.clone())).count() as u64
    }

    /// The blocks of whole steps that the weightiest burst frees, if they are a tenth of the peak.
    fn pile(&self) -> Option<Rise> {
        let (lives, start) = (self.lives, self.lives.history().start);
        let freed = |burst| lives.during(burst).filter(|life| life.born >= start);
        let weight = |life: Life| u128::from(life.size) * (life.dies - life.born) as u128;
        let bursts = lives.bursts(start..self.end).filter(|burst| burst.len() >= BURST);
        let burst = bursts.max_by_key(|burst| freed(burst.clone()).map(weight).sum::<u128>())?;
        let (first, last) = (freed(burst.clone()).map(|life| life.born).min()?, burst.start);
        let mut rise = Judge::new(&Steps::of(lives, first..last), self.peak).verdict()?;
        let is_pile = rise.growth.pattern == Pattern::Leak && rise.is_sure;
        rise.growth.bursts = self.bursts(&rise);
        rise.growth.pattern = Pattern::Piles;
        (is_pile && rise.growth.bursts > 0 && rise.growth.bytes() >= self.peak / 10).then_some(rise)
    }

    /// The like of `pile` at the end, which is all that a failure there can be put down to.
    fn pile_at_end(&self, mut pile: Rise) -> Option<Rise> {
        let (lives, keys) = (self.lives, self.keys(&pile));
        let time =
            lives.history().start..self.end.saturating_sub(pile.pace).max(lives.history().start);
        let is_alike = |life: &Life| keys.contains(&Key::of(lives.trace, life.block));
        let kept: Vec<Life> = lives.survivors(time, self.end).filter(is_alike).collect();
        let bytes = kept.iter().map(|life| life.size).sum();
        pile.growth.to = pile.growth.from + bytes;
        pile.kept = kept.iter().map(|life| life.block).collect();
        Growth::matters(bytes, self.peak).then_some(pile)
    }
}

/// A rise after the last step, to a tenth above all that came before. Level steps say nothing of it.
fn overhang(steps: &Steps<'_>) -> Option<Rise> {
    let (lives, tail, from) = (steps.lives, steps.tail(), steps.ends.last()?.bytes);
    let before = lives.levels(0..tail.start).map(|level| level.bytes).max()?;
    let to = Some(lives.level_at(tail.end).bytes).filter(|to| *to > before + before / 10)?;
    let kept = lives.survivors(tail.clone(), tail.end).map(|life| life.block).collect();
    let growth = Growth { from, to, rises: 1, bursts: 0, pattern: Pattern::Irregular };
    Some(Rise { growth, kept, pace: tail.len(), is_sure: false })
}

/// Which of two findings to report.
fn rank(rise: &Rise) -> u8 {
    match rise.growth.pattern {
        Pattern::Leak => 4,
        Pattern::Piles => 3,
        Pattern::OnePass | Pattern::Lengthening => 2,
        Pattern::Irregular => 1,
        Pattern::Slight => 0,
    }
}

impl History {
    /// Up to the failure after so many operations, or else to the end.
    pub fn of(trace: &Trace, failure: Option<usize>) -> Self {
        let lives = &Lives::of(trace, failure.unwrap_or(trace.ops.len()));
        let mut time = lives.history();
        time.end = if failure.is_some() { time.end } else { lives.end_of_work() };
        let peak = lives.levels(0..time.end).map(|level| level.bytes).max().unwrap_or(0);
        let study = Study { lives, end: time.end, peak };
        let (mut history, mut found, mut is_unusual) = (Self::default(), Vec::new(), true);
        for zoom in 0..=ZOOMS {
            let steps = Steps::of(lives, time.clone());
            let whole = steps.whole();
            if whole > history.steps {
                history.steps = whole;
                history.between_steps = steps.ends.last().map(|end| end.bytes);
            }
            if let Some(mut rise) = Judge::new(&steps, peak).verdict() {
                if rise.growth.pattern == Pattern::Leak {
                    rise.growth.bursts = study.bursts(&rise);
                }
                // The job's own steps came back down, so this is only the latest pile.
                if zoom > 0 && rise.growth.bursts > 0 {
                    rise.growth.pattern = Pattern::Piles;
                }
                if is_unusual || rise.growth.pattern == Pattern::Leak || rise.is_sure {
                    found.push(rise);
                }
            }
            if failure.is_none() && whole >= Evidence::MIN_STEPS {
                found.extend(overhang(&steps));
            }
            // A job may go on to other work, such as an evaluation, with shallower steps.
            let mut lengths: Vec<usize> = steps.lengths().collect();
            let (longest, middle) = (lengths.iter().copied().max(), lengths.len() / 2);
            let Some(longest) = longest else { break };
            time = steps.tail();
            is_unusual &= whole < Evidence::MIN_STEPS || time.len() > 2 * longest;
            if time.len() <= 2 * *lengths.select_nth_unstable(middle).1 && whole > 1 {
                break;
            }
        }
        let mut rise = found.into_iter().rev().max_by_key(rank);
        if rise.as_ref().is_none_or(|rise| rise.growth.pattern != Pattern::Piles)
            && let Some(pile) = study.pile()
        {
            match rise.as_mut().filter(|rise| rise.growth.pattern == Pattern::Leak) {
                // The bursts were taken for its steps, and miss some blocks each time.
                Some(leak) if !study.keys(leak).is_disjoint(&study.keys(&pile)) => {
                    leak.growth.bursts = leak.growth.bursts.max(pile.growth.bursts);
                }
                Some(_) => {}
                None if failure.is_some() => rise = study.pile_at_end(pile).or(rise),
                None => rise = Some(pile),
            }
        }
        history.growth = rise.map(|rise| (rise.growth, group(trace, rise.kept)));
        history
    }
}
