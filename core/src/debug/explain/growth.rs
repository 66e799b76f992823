//! Finds the stretch of a job in which memory rises and does not come back down.
//!
//! A job's *floor* at some point is the least that is live from there on. A sound job's floor rises
//! while it warms up, and is level from then on. A leak's is still rising at the end.

use core::iter;

/// What a rise of the floor looks like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// Whole steps each leave something behind.
    Leak,
    /// They do, but now and then it is all freed.
    Piles,
    /// They do, but it is under a hundredth of the peak.
    Slight,
    /// What repeats may be the layers of one pass, and not steps.
    OnePass,
    /// Blocks are replaced by larger ones, as a sequence or a batch gets longer.
    Lengthening,
    /// It rose late in the job, but not steadily.
    Irregular,
}

/// A rise of the floor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Growth {
    /// The floor before it.
    pub from: u64,
    /// The floor after it.
    pub to: u64,
    /// How many times it rose.
    pub rises: u64,
    /// How many times blocks like those that it consists of were freed together, steps later.
    pub bursts: u64,
    /// What it looks like.
    pub pattern: Pattern,
}

impl Growth {
    /// Of the table of the blocks that it consists of.
    pub const TITLE: &str = "Allocated in mid-job and kept";
    /// Fewer rises than this are no trend.
    pub const MIN_RISES: u64 = 3;

    /// By how much the floor rose.
    pub fn bytes(self) -> u64 {
        self.to - self.from
    }

    /// Whether so many bytes matter to a job with this peak.
    pub fn matters(bytes: u64, peak: u64) -> bool {
        bytes > 0 && bytes >= peak / 100
    }
}

/// A job's floor at each of the moments from 0 to `last`.
pub struct Floors<F> {
    /// The last moment.
    pub last: u64,
    /// Gives the floor at a moment, which never falls.
    pub at: F,
}

impl<F: Fn(u64) -> u64> Floors<F> {
    /// By how much the floor rises in each third of the time from `start` on.
    pub fn thirds(&self, start: u64) -> [u64; 3] {
        let floor = |third| (self.at)(start + (self.last - start) * third / 3);
        [0, 1, 2].map(|third| floor(third + 1) - floor(third))
    }

    /// The moments from which the floor rises steadily to the end, the earliest first: each third of
    /// that time has at least half of an even share.
    pub fn steady_starts(&self) -> impl Iterator<Item = u64> {
        let lengths = iter::successors(Some(self.last), |all| all.checked_sub(1 + all / 64));
        lengths.map(|length| self.last - length).filter(|start| {
            let thirds = self.thirds(*start);
            thirds.iter().all(|part| *part > thirds.iter().sum::<u64>() / 6)
        })
    }
}

/// Whether rises at these moments go on to `last`, or have levelled off before it.
pub fn is_still_rising(moments: impl Iterator<Item = u64>, last: u64) -> bool {
    let pauses = |(latest, longest): (Option<u64>, u64), now: u64| {
        (Some(now), longest.max(now - latest.unwrap_or(now)))
    };
    let (latest, longest) = moments.fold((None, 0), pauses);
    latest.is_some_and(|latest| last - latest <= 2 * longest + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn start(at: impl Fn(u64) -> u64) -> Option<u64> {
        Floors { last: 60, at }.steady_starts().next()
    }

    #[test]
    fn a_rise_is_steady_if_it_lasts_to_the_end() {
        assert_eq!(start(|now| now), Some(0));
        assert_eq!(start(|now| now / 20), Some(0));
        assert_eq!(start(|now| now.saturating_sub(45)), Some(42));
        assert_eq!(start(|now| now + if now > 4 { 1000 } else { 0 }), Some(5));
        assert_eq!(start(|now| now.min(30)), None);
        assert_eq!(start(|now| now / 25), None);
        assert!(is_still_rising([10, 20, 30].into_iter(), 50));
        assert!(!is_still_rising(1..50, 60));
    }
}
