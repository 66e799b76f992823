//! Chooses the failure to explain, and works out how much memory there was.

use tightfit::explain::Shortage;
use tightfit::{OutOfMemory, mib};

use super::{Layout, Step, Walk};
use crate::trace::{Mark, Refusal, SiteId, Trace};

/// PyTorch rounds a request up by at most this much before it asks the driver.
const SEGMENT_ROUNDING: u64 = mib(20);

/// Where tightfit itself ran out of memory.
pub struct Stuck {
    /// Operations before it.
    pub done: usize,
    /// From 1.
    pub pass: u32,
    /// The request, unless it is the next operation.
    pub refusal: Option<Refusal>,
    pub report: OutOfMemory,
}

impl Stuck {
    pub fn place(&self, trace: &Trace) -> String {
        let place =
            self.refusal.map_or_else(|| trace.moment_of(self.done), |r| trace.place(r.line));
        if self.pass > 1 { format!("{place}, pass {}", self.pass) } else { place }
    }
}

/// A request that failed, or that would fail under the limit.
pub struct Incident {
    pub shortage: Shortage,
    /// In steps of a walk, and in operations.
    pub position: usize,
    pub done: usize,
    pub place: String,
    pub site: Option<SiteId>,
    pub is_recorded: bool,
}

impl Incident {
    /// Of `refusal`, or else of the walk's next operation.
    fn at(walk: &Walk<'_>, refusal: Option<Refusal>, capacity: u64) -> Self {
        let (trace, done) = (walk.trace, walk.done);
        let (requested, place, site) = match refusal {
            Some(refusal) => (refusal.size, trace.place(refusal.line), refusal.site),
            None => (trace.ops[done].size, trace.moment_of(done), trace.site_of(done)),
        };
        let shortage = Shortage {
            requested,
            capacity,
            is_capacity_known: true,
            // The driver and the allocator round up, so a real job never gets the last bytes.
            margin: capacity / 100,
            live: walk.live(),
            pending: walk.pending,
            largest_free_block: None,
            ruling: None,
        };
        let is_recorded = refusal.is_some();
        Self { shortage, position: walk.position(), done, place, site, is_recorded }
    }

    pub fn of_tightfit(trace: &Trace, stuck: &Stuck) -> Self {
        let mut walk = Walk::new(trace);
        while walk.done < stuck.done && walk.next().is_some() {}
        let incident = Self::at(&walk, stuck.refusal, stuck.report.ceiling);
        let (shortage, place) = (Shortage::from(&stuck.report), stuck.place(trace));
        Self { shortage, place, is_recorded: false, ..incident }
    }

    /// The last failure of the file. Under a `limit`, the first request that passes it comes first.
    pub fn find(trace: &Trace, limit: Option<u64>) -> Option<Self> {
        let (mut walk, mut most_held) = (Walk::new(trace), 0);
        let (mut recorded, mut crowded) = (None, None);
        while let Some(step) = walk.peek() {
            most_held = walk.requested.max(walk.reserved().unwrap_or(0)).max(most_held);
            match (step, limit) {
                (Step::Op(op), Some(limit)) if !op.is_free => {
                    if walk.live() + op.size > limit {
                        return Some(Self::at(&walk, None, limit));
                    }
                    if walk.requested + op.size > limit && crowded.is_none() {
                        crowded = Some(Self::at(&walk, None, limit));
                    }
                }
                (Step::Mark(Mark::Refused(refusal)), _) => {
                    recorded = Self::recorded(&walk, refusal, limit, most_held);
                }
                _ => {}
            }
            walk.next();
        }
        let mut incident = recorded.or(crowded)?;
        if incident.is_recorded && trace.segments.is_some() {
            let (largest, _) = Layout::of(&Walk::at(trace, incident.position)).holes();
            incident.shortage.largest_free_block = Some(largest);
        }
        Some(incident)
    }

    /// `None` if the limit is more than the device had, and makes room.
    fn recorded(
        walk: &Walk<'_>,
        refusal: Refusal,
        limit: Option<u64>,
        most_held: u64,
    ) -> Option<Self> {
        let held = walk.requested.max(walk.reserved().unwrap_or(0));
        let device = refusal.device_free.map(|free| held.saturating_add(free));
        let has_room = |limit| walk.requested.saturating_add(refusal.size) <= limit;
        if limit.zip(device).is_some_and(|(limit, device)| limit > device && has_room(limit)) {
            return None;
        }
        // If the driver had room, the job ran into a cap of its own, which the file does not show.
        let needed = refusal.size.saturating_add(SEGMENT_ROUNDING);
        let known = limit.or(device.filter(|_| refusal.device_free < Some(needed)));
        let mut incident = Self::at(walk, Some(refusal), known.unwrap_or(most_held));
        if known.is_none() {
            (incident.shortage.is_capacity_known, incident.shortage.margin) = (false, 0);
        }
        Some(incident)
    }
}

/// The device's size, if it is given or recorded.
pub fn capacity(limit: Option<u64>, incident: Option<&Incident>) -> Option<u64> {
    let shortage = incident.map(|incident| incident.shortage);
    limit.or(shortage.filter(|shortage| shortage.is_capacity_known).map(|known| known.capacity))
}
