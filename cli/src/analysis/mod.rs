//! Gathers from a trace the figures that a verdict rests on. It runs no allocator.

mod history;
mod layout;
mod lives;
mod rise;
mod shortage;
mod steps;
mod walk;

pub use history::History;
pub use layout::{Layout, Piece};
pub use shortage::{Incident, Stuck, capacity, margin};
use tightfit::explain::{Evidence, Groups};
pub use walk::{Step, Walk};

use crate::trace::{SiteId, Trace};

/// How many groups a report keeps.
const GROUPS: usize = 100;
/// Below this, no sum of sizes overflows.
const MAX_PEAK: u64 = 1 << 60;

/// What the blocks of a group have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Key {
    Site(SiteId),
    Size(u64),
}

impl Key {
    pub fn of(trace: &Trace, block: u32) -> Self {
        let block = block as usize;
        let line = |site| Self::Site(trace.site(site).first);
        trace.site_of(block).map_or(Self::Size(trace.ops[block].size), line)
    }
}

pub fn group(trace: &Trace, mut blocks: Vec<u32>) -> Groups<Key> {
    blocks.sort_unstable_by_key(|block| Key::of(trace, *block));
    let sized = |block: u32| (Key::of(trace, block), trace.ops[block as usize].size);
    Groups::of(blocks.into_iter().map(sized), GROUPS)
}

/// Refuses a trace that the rest of this module could not add up.
pub fn check(trace: &Trace) -> Result<(), String> {
    if trace.peak_requested() > MAX_PEAK {
        return Err("the live blocks add up to more than 1 EiB, so some size is wrong".into());
    }
    Ok(())
}

/// The first moment of the history at which the most was requested.
pub struct Peak<'a> {
    pub walk: Walk<'a>,
    pub groups: Groups<Key>,
    /// The most that the original allocator ever reserved.
    pub most_reserved: Option<u64>,
    /// In holes that share a segment with a block, if the file has segments.
    pub trapped: Option<u64>,
}

impl<'a> Peak<'a> {
    pub fn of(trace: &'a Trace) -> Self {
        let mut walk = Walk::at(trace, trace.early);
        let (mut best, mut most_reserved) = ((walk.requested, walk.position()), walk.reserved());
        while walk.next().is_some() {
            most_reserved = most_reserved.max(walk.reserved());
            if walk.requested > best.0 {
                best = (walk.requested, walk.position());
            }
        }
        drop(walk);
        let walk = Walk::at(trace, best.1);
        let trapped = walk.segments.is_some().then(|| Layout::of(&walk).holes().1);
        Self { groups: group(trace, walk.blocks().collect()), walk, most_reserved, trapped }
    }

    pub fn evidence(&self, incident: Option<&Incident>, history: &History) -> Evidence {
        let (walk, holes) = (&self.walk, self.trapped.unwrap_or(0));
        // No allocator may lend out what a private pool keeps.
        let (private, private_holes) = match &walk.segments {
            Some(segments) if segments.private_bytes() > 0 => Layout::of(walk).private(None),
            _ => (0, 0),
        };
        // An expandable segment can give back the pages of its holes.
        let trapped =
            if walk.trace.is_expandable { 0 } else { holes.saturating_sub(private_holes) };
        let used = walk.requested.saturating_add(trapped).saturating_add(private);
        Evidence {
            shortage: incident.map(|incident| incident.shortage),
            growth: history.growth.as_ref().map(|(growth, _)| *growth),
            steps: Some(history.steps),
            live: walk.live(),
            pending: walk.pending,
            trapped,
            idle: self.trapped.and(self.most_reserved).unwrap_or(0).saturating_sub(used),
        }
    }
}
