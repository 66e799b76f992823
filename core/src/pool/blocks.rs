//! The one table of live blocks. A block's record is its claim's chunk, registered in the heap under
//! its user's address: the stamp is its id, and the word the size that was asked for.
//!
//! Always true: the counts are those of the registered chunks.

use alloc::sync::Arc;
use alloc::vec::Vec;

use hashbrown::HashMap;

use super::{Account, Stats, TagId};
use crate::arena::{Arena, Header, Owner, Rounding};
use crate::base::addr::raise;
use crate::base::report::{Allocation, Site};
use crate::base::sync::Counter;
use crate::heap::{ChunkId, ensure};
use crate::order::lanes::LaneId;
use crate::order::timeline::{Fence, Timeline};

/// A shard takes this many ids at a time.
const ID_RANGE: u64 = 1024;

/// What a debugging layer keeps with a block.
pub(crate) struct Note {
    pub site: Option<Site>,
    /// The era in which it got its guards and poison. Nothing of that is queued for a graph's memory.
    pub masked_in: Option<u64>,
}

/// A copy of a block's record. A debugging layer keeps the memory from reuse while one shares the note.
#[derive(Clone)]
pub(crate) struct Record {
    pub facts: Allocation,
    pub tag: TagId,
    pub note: Option<Arc<Note>>,
}

impl Record {
    pub fn is_masked(&self) -> bool {
        self.note.as_ref().is_some_and(|note| note.masked_in.is_some())
    }
}

/// What few blocks have.
#[derive(Default)]
pub(super) struct Extra {
    /// The other streams that use a raw block.
    pub users: Vec<Arc<Timeline>>,
    pub note: Option<Arc<Note>>,
}

/// A figure beside its peak. Were the figures side by side, the compiler would update them with one
/// wide load, which has to wait for the narrow stores before it.
#[derive(Default)]
#[repr(C)]
struct Gauge {
    now: u64,
    peak: u64,
}

impl Gauge {
    #[inline(always)]
    fn add(&mut self, amount: u64) {
        self.now += amount;
        raise(&mut self.peak, self.now);
    }
}

#[derive(Default)]
pub(super) struct Blocks {
    allocations: u64,
    live: Gauge,
    in_use: Gauge,
    requested: Gauge,
    pending: Gauge,
    largest: u64,
    /// The peak of `in_use` restarts at a reset and at a trim. These are its earlier peaks that still
    /// count: for the statistics, and for the slack.
    peak_since_reset: u64,
    peak_since_trim: u64,
    rounding: Rounding,
    /// An id is this more than the count of allocations.
    id_offset: u64,
    extras: HashMap<ChunkId, Extra>,
    account: Account,
    tag: TagId,
    tag_name: Option<Arc<str>>,
}

impl Blocks {
    pub fn new(rounding: Rounding, tag: TagId, tag_name: Option<Arc<str>>) -> Self {
        Self { rounding, tag, tag_name, ..Self::default() }
    }

    /// Without the figures that are not about blocks.
    #[inline(always)]
    pub fn stats(&self) -> Stats {
        Stats {
            allocations: self.allocations,
            live_allocations: self.live.now,
            in_use: self.in_use.now,
            requested: self.requested.now,
            pending: self.pending.now,
            peak_live_allocations: self.live.peak,
            peak_in_use: self.in_use.peak.max(self.peak_since_reset),
            peak_requested: self.requested.peak,
            peak_pending: self.pending.peak.max(self.pending.now),
            largest_allocation: self.largest,
            ..Stats::default()
        }
    }

    pub fn tag(&self) -> TagId {
        self.tag
    }

    pub fn account(&self) -> Account {
        self.account
    }

    /// The size that a block of `bytes` counts as.
    pub fn size_for(&self, bytes: u64) -> u64 {
        self.rounding.apply(bytes)
    }

    /// The most that has been needed since the last trim, were `size` more taken now.
    pub fn peak_with(&self, size: u64) -> u64 {
        self.peak_since_trim.max(self.in_use.peak).max(self.in_use.now + self.pending.now + size)
    }

    /// Measures that anew.
    pub fn note_trim(&mut self, arena: &mut Arena) {
        arena.note_trim(self.peak_with(0));
        (self.peak_since_reset, self.peak_since_trim) = (self.stats().peak_in_use, 0);
        self.in_use.peak = self.in_use.now;
    }

    /// Makes a claim a live block of `bytes`, which count as `size`. Returns its address.
    #[inline(always)]
    pub fn admit(
        &mut self,
        arena: &mut Arena,
        (id, header): (ChunkId, Header),
        (bytes, size): (u64, u64),
        id_ranges: &Counter,
    ) -> u64 {
        if self.allocations.is_multiple_of(ID_RANGE) {
            self.id_offset = id_ranges.advance() * ID_RANGE - self.allocations;
        }
        self.allocations += 1;
        self.live.add(1);
        self.in_use.add(size);
        self.requested.add(bytes);
        raise(&mut self.largest, size);
        if header.owner == Owner::Framework {
            self.account.add(bytes, size);
        }
        let addr = arena.heap()[id].addr;
        arena.register(id, self.allocations + self.id_offset, bytes, header);
        addr
    }

    /// Changes the bytes of a growable block.
    pub fn resize(&mut self, arena: &mut Arena, addr: u64, bytes: u64) {
        let Some(id) = arena.unregister(addr, |_| true) else { return };
        let (old, size) = (&arena.heap()[id], self.size_for(bytes));
        self.in_use.now -= self.size_for(old.word());
        self.requested.now -= old.word();
        self.in_use.add(size);
        self.requested.add(bytes);
        raise(&mut self.largest, size);
        arena.register(id, old.stamp, bytes, old.header);
    }

    /// Ends a block's life. Returns its claim, and the size that it counted as.
    pub fn dismiss(
        &mut self,
        arena: &mut Arena,
        addr: u64,
        owner: Owner,
    ) -> Option<(ChunkId, u64)> {
        let id = arena.unregister(addr, |header| header.owner == owner)?;
        let size = self.size_for(arena.heap()[id].word());
        self.count_out(arena, id, size, owner);
        Some((id, size))
    }

    /// The same if the block is plain, and so rounded up only to a quantum. With a lane, it must be in that.
    #[inline(always)]
    pub fn dismiss_plain(
        &mut self,
        arena: &mut Arena,
        addr: u64,
        owner: Owner,
        lane: Option<LaneId>,
    ) -> Option<ChunkId> {
        let id = arena.unregister(addr, |header| {
            header.plain_owner == Some(owner) && lane.is_none_or(|lane| lane == header.lane)
        })?;
        self.count_out(arena, id, self.rounding.to_unit(arena.heap()[id].word()), owner);
        Some(id)
    }

    #[inline(always)]
    fn count_out(&mut self, arena: &mut Arena, id: ChunkId, size: u64, owner: Owner) {
        let (bytes, stamp) = (arena.heap()[id].word(), arena.heap()[id].stamp);
        self.live.now -= 1;
        self.in_use.now -= size;
        self.requested.now -= bytes;
        if owner == Owner::Framework {
            self.account.remove(bytes, size);
        }
        let age = || (self.allocations + self.id_offset).wrapping_sub(stamp);
        arena.headroom().note_free(size, || (age(), self.allocations));
    }

    pub fn extra_mut(&mut self, arena: &mut Arena, id: ChunkId) -> &mut Extra {
        arena.leave_warm_path(id);
        self.extras.entry(id).or_default()
    }

    /// A fence behind each stream that has marked a live block.
    pub fn marked_streams(&self) -> Vec<Fence> {
        self.extras.values().flat_map(|extra| &extra.users).map(Timeline::fence).collect()
    }

    /// For a dismissed block.
    pub fn take_extra(&mut self, id: ChunkId) -> Extra {
        self.extras.remove(&id).unwrap_or_default()
    }

    /// Of a live block, or of one that was just dismissed.
    pub fn record(&self, arena: &Arena, id: ChunkId) -> Record {
        let chunk = &arena.heap()[id];
        let note = self.extras.get(&id).and_then(|extra| extra.note.clone());
        let facts = Allocation {
            id: chunk.stamp,
            address: chunk.addr,
            requested_size: chunk.word(),
            allocated_size: self.size_for(chunk.word()),
            stream: arena.lanes()[chunk.header.lane].timeline().map_or(0, |timeline| timeline.id),
            site: note.as_ref().and_then(|note| note.site.clone()),
            tag: self.tag_name.clone(),
        };
        Record { facts, tag: self.tag, note }
    }

    /// The peak follows only at `raise_peak_pending`, as a debugging layer passes most blocks on at once.
    pub fn count_pending(&mut self, more: u64, less: u64) {
        self.pending.now = self.pending.now + more - less;
    }

    pub fn raise_peak_pending(&mut self) {
        self.pending.add(0);
    }

    pub fn reset_peaks(&mut self) {
        (self.peak_since_trim, self.peak_since_reset) = (self.peak_with(0), 0);
        let gauges = [&mut self.live, &mut self.in_use, &mut self.requested, &mut self.pending];
        gauges.into_iter().for_each(|gauge| gauge.peak = gauge.now);
        self.account.reset_peaks();
        self.largest = 0;
    }

    pub fn audit(&self, arena: &Arena) -> Result<(), &'static str> {
        let (heap, stats) = (arena.heap(), self.stats());
        let live = || heap.registered();
        ensure(live().all(|id| heap.find(heap[id].addr) == Some(id)), "addresses are unique")?;
        ensure(live().count() as u64 == stats.live_allocations, "live blocks are counted")?;
        let sizes = live().map(|id| self.size_for(heap[id].word()));
        ensure(sizes.sum::<u64>() == stats.in_use, "in_use is the live blocks")?;
        let counted = live().filter(|&id| heap[id].header.owner == Owner::Framework);
        let requested: u64 = counted.map(|id| heap[id].word()).sum();
        ensure(requested == self.account.0[0].requested.now, "the account is its live blocks")?;
        ensure(live().all(|id| heap[id].word() <= heap[id].size), "a block fits its claim")?;
        let special = live().filter(|&id| heap[id].header.plain_owner.is_none());
        let extras = special.filter(|id| self.extras.contains_key(id)).count();
        ensure(extras == self.extras.len(), "extras are of live blocks that are not plain")
    }
}
