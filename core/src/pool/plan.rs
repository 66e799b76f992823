//! Decides, under the lock, the next step towards serving a request that missed the warm path.

use alloc::sync::Arc;

use super::blocks::Owner;
use super::grow::Growth;
use super::stitch::Stitch;
use super::{Config, State};
use crate::base::addr::round_up;
use crate::base::error::{OutOfMemory, Result};
use crate::heap::{ChunkId, LaneId};
use crate::order::timeline::Timeline;

pub(crate) struct Request<'a> {
    pub bytes: u64,
    pub align: u64,
    /// The pool's.
    pub quantum: u64,
    pub owner: Owner,
    pub lane: LaneId,
    pub timeline: &'a Arc<Timeline>,
    /// A graph keeps its addresses for good and runs at any time, so a private pool takes only clean
    /// memory, at its home address.
    pub private: bool,
    pub layer: Option<&'a dyn Layer>,
}

/// What stands between the user and the pool, and may have freed blocks that it has not passed on.
pub(crate) trait Layer {
    /// Passes on what it can, waiting if it must. Returns whether there was any.
    fn relieve(&self) -> Result<bool>;

    /// Puts the figures in the user's terms.
    fn restate(&self, report: &mut OutOfMemory);
}

impl Request<'_> {
    pub(super) fn size(&self) -> u64 {
        round_up(self.bytes, self.quantum)
    }

    pub(super) fn identity(&self) -> (LaneId, u64, Owner) {
        (self.lane, self.bytes, self.owner)
    }
}

/// What is still open to a request. A refusal from the device narrows it.
pub(super) struct Means {
    /// The most that may be reserved.
    pub ceiling: u64,
    /// The most that the device is known to give. Below `ceiling` only after a refusal.
    pub proven: u64,
    pub may_stitch: bool,
    /// The alignment expected of a new region: a granule at first, as drivers give, and after that
    /// only what the contract promises.
    pub region_align: u64,
}

pub(super) enum Step {
    Done(u64),
    /// Another thread has the turn, and may be about to change the answer.
    Busy,
    /// These two come with the turn.
    Grow(Growth),
    Stitch(Stitch),
    /// Nothing more can be done with the memory that is within reach.
    Stuck,
}

impl State {
    pub(super) fn plan(&mut self, request: &Request<'_>, config: &Config, means: &Means) -> Step {
        let (size, align, lane) = (request.size(), request.align, request.lane);
        // A smaller chunk gives little to a page or a run, and there may be millions of them.
        let least = if config.paged { config.granule() / 2 } else { size / 8 };
        let fit = self.take_aligned(lane, size, align).or_else(|| {
            self.find_holes(lane, least, align);
            self.take_from_holes(size)
        });
        if let Some(id) = fit {
            return Step::Done(self.admit(id, ChunkId::NONE, request.identity()));
        }

        let stats = &self.stats;
        let peak = self.high_water.max(stats.in_use + stats.pending + size);
        let ceiling = means.ceiling.min(self.ceiling);
        let budget = config.choices.slack.unwrap_or_default().budget(peak).min(ceiling);
        let site = self.best_site(config, lane, size, (align, means.region_align));
        let must_move =
            means.may_stitch && !self.is_visited && stats.reserved + site.missing > budget;
        if must_move && let Some(addr) = self.reuse_view(request) {
            return Step::Done(addr);
        }
        if self.busy {
            return Step::Busy;
        }

        // If the free pages are too few, growth adds the rest, and the next step joins them all.
        let missing = if must_move { self.choose_pieces(size) } else { site.missing };
        let missing = round_up(missing, config.granule()).min(site.missing);
        if missing > ceiling.saturating_sub(self.stats.reserved) {
            return Step::Stuck;
        }
        self.busy = true;
        match missing {
            0 => Step::Stitch(self.begin_stitch()),
            _ => Step::Grow(self.begin_growth(config, site, missing, ceiling)),
        }
    }
}
