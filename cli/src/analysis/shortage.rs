//! Chooses the failure to explain, and works out how much memory there was.

use tightfit::explain::{Groups, Shortage};
use tightfit::{ByteSize, OutOfMemory, mib};

use super::{Key, Layout, Step, Walk, group};
use crate::trace::{Mark, Owner, Refusal, SiteId, Trace};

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

/// A free block that was large enough for a request, and could not serve it.
pub struct Foreign {
    size: u64,
    owner: Owner,
    asker: Owner,
}

impl Foreign {
    /// Says whose it is.
    pub fn remark(&self, trace: &Trace) -> String {
        let why = match self.owner.pool {
            Some(pool) if self.owner.pool != self.asker.pool => format!(
                "belongs to the private pool {}, which serves only its own graphs or allocations",
                trace.pool_name(pool)
            ),
            None if self.asker.pool.is_some() => {
                "belongs to the ordinary pool, and the request to a private pool".into()
            }
            _ if self.owner.stream != self.asker.stream => {
                "belongs to another stream, and PyTorch keeps each stream's segments apart".into()
            }
            _ => "lies in a segment for requests of another size: PyTorch keeps those up to 1 MiB \
                  apart, and those above max_split_size_mb"
                .into(),
        };
        format!("A free block of {} is large enough, but it {why}.", ByteSize(self.size))
    }

    pub fn advice(&self) -> String {
        let how = match () {
            () if self.owner.pool != self.asker.pool => "Allocate both from one pool",
            () if self.owner.stream != self.asker.stream => "Allocate both on one stream",
            () => "Free what shares that block's segment, or leave max_split_size_mb unset",
        };
        format!("{how}, which would put {} within the request's reach.", ByteSize(self.size))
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
    pub whose: Option<Foreign>,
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
            margin: margin(capacity, requested, None),
            live: walk.live(),
            pending: walk.pending,
            private: 0,
            largest_free_block: None,
            ruling: None,
        };
        let is_recorded = refusal.is_some();
        Self { shortage, position: walk.position(), done, place, site, is_recorded, whose: None }
    }

    pub fn of_tightfit(trace: &Trace, stuck: &Stuck) -> Self {
        let mut walk = Walk::new(trace);
        while walk.done < stuck.done && walk.next().is_some() {}
        let incident = Self::at(&walk, stuck.refusal, stuck.report.ceiling);
        let (mut shortage, place) = (Shortage::from(&stuck.report), stuck.place(trace));
        // The mock's streams are never busy, so only private pools hold memory back.
        shortage.private = std::mem::take(&mut shortage.pending);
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
                    recorded = Some((Self::recorded(&walk, refusal, limit, most_held), refusal));
                }
                _ => {}
            }
            walk.next();
        }
        let Some(((mut incident, device), refusal)) = recorded else { return crowded };
        if trace.segments.is_some() {
            incident.survey(trace, refusal);
        }
        // A limit that is more than the device had may make room.
        let Shortage { live, pending, private, requested, .. } = incident.shortage;
        let needed = (live + pending).saturating_add(private).saturating_add(requested);
        let has_room = limit.zip(device).is_some_and(|(limit, had)| limit > had && limit >= needed);
        if has_room { crowded } else { Some(incident) }
    }

    /// Looks at what was free when the request failed, and whose it was.
    fn survey(&mut self, trace: &Trace, refusal: Refusal) {
        let walk = Walk::at(trace, self.position);
        let layout = Layout::of(&walk);
        let asker = Owner { stream: refusal.stream, pool: refusal.pool };
        let mut largest = (0, Owner::default());
        layout.for_each_hole(|hole, owner| largest = largest.max((hole.size, owner)));
        let (size, owner) = largest;
        self.shortage.largest_free_block = Some(size);
        self.shortage.private = layout.private(refusal.pool).0;
        self.whose = (size > 0 && size >= refusal.size).then_some(Foreign { size, owner, asker });
    }

    /// The blocks that the program held.
    pub fn live(&self, trace: &Trace) -> Groups<Key> {
        let walk = Walk::at(trace, self.position);
        group(trace, walk.blocks().filter(|block| !walk.is_pending(*block)).collect())
    }

    /// With the size of the device, if the file records it.
    fn recorded(
        walk: &Walk<'_>,
        refusal: Refusal,
        limit: Option<u64>,
        most_held: u64,
    ) -> (Self, Option<u64>) {
        let held = walk.requested.max(walk.reserved().unwrap_or(0));
        let device = refusal.device_free.map(|free| held.saturating_add(free));
        // If the driver had room, the job ran into a cap of its own, which the file does not show.
        let needed = refusal.size.saturating_add(SEGMENT_ROUNDING);
        let known = limit.or(device.filter(|_| refusal.device_free < Some(needed)));
        let mut incident = Self::at(walk, Some(refusal), known.unwrap_or(most_held));
        let left_in_driver = refusal.device_free.filter(|_| limit.is_none());
        incident.shortage.is_capacity_known = known.is_some();
        incident.shortage.margin = known.map_or(0, |all| margin(all, refusal.size, left_in_driver));
        (incident, device)
    }
}

/// How much may be free in a memory that is full. The driver and the allocator round up, so a real job
/// never gets the last bytes. Nor is it a hole if the driver had enough in one piece, and kept it.
pub fn margin(capacity: u64, requested: u64, left_in_driver: Option<u64>) -> u64 {
    (capacity / 100).saturating_add(left_in_driver.filter(|left| *left >= requested).unwrap_or(0))
}

/// The device's size, if it is given or recorded.
pub fn capacity(limit: Option<u64>, incident: Option<&Incident>) -> Option<u64> {
    let shortage = incident.map(|incident| incident.shortage);
    limit.or(shortage.filter(|shortage| shortage.is_capacity_known).map(|known| known.capacity))
}
