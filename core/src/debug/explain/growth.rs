//! Tells memory that grows like a leak from memory that rises and falls.
//!
//! A job's *floor* at some point is the least that is live from there on. A steady job's floor rises
//! while it warms up and in its last step, and is flat between. A leak's rises all the way.

/// A job is cut into this many parts by its allocations. The first and the last are left out.
const PARTS: u64 = 6;
/// Fewer allocations than this show no trend.
const MIN_ALLOCATIONS: u64 = 2 * PARTS;
/// More allocations than a forward pass usually makes.
const LONG_STEP: u64 = 10_000;

/// A steady rise of the floor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Growth {
    /// The floor after the first sixth of the allocations.
    pub from: u64,
    /// The floor before the last sixth.
    pub to: u64,
    /// Whether it may well be a single forward pass, whose layers look like steps: it is short, and
    /// keeps most of its blocks.
    pub may_be_one_step: bool,
}

impl Growth {
    /// Of the table of the blocks that it consists of.
    pub const TITLE: &str = "Allocated in mid-job and kept";

    /// After how many of a job's allocations each floor is taken.
    pub fn points(allocations: u64) -> [u64; 5] {
        [1, 2, 3, 4, 5].map(|part| allocations * part / PARTS)
    }

    /// Judges the floors at the [points](Self::points). `survivors` is how many of the blocks from
    /// between the first and the last point are live at the end.
    pub fn of(allocations: u64, floors: [u64; 5], survivors: u64, peak: u64) -> Option<Self> {
        let ([first, .., last], [from, .., to]) = (Self::points(allocations), floors);
        let rise = to.saturating_sub(from);
        // Each part has at least a quarter of its even share.
        let is_steady = floors.windows(2).all(|pair| pair[1].saturating_sub(pair[0]) > rise / 16);
        // A job that frees next to nothing is still loading its data.
        let is_working = survivors * 8 <= (last - first) * 7;
        let may_be_one_step = allocations < LONG_STEP && survivors > (last - first) / 2 + 1;
        (allocations >= MIN_ALLOCATIONS && is_steady && is_working && rise >= peak / 100)
            .then_some(Self { from, to, may_be_one_step })
    }

    /// By how much the floor rose.
    pub fn bytes(self) -> u64 {
        self.to - self.from
    }
}
