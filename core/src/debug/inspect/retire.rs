//! The way of a freed block back to the pool. The host waits for none of it.
//!
//! 1. The block is *parked* while another stream, a graph or a check may use it, its own stream is
//!    capturing, or there is no room for a sample.
//! 2. Its own stream copies the guards to the host as a *sample*, and then poisons the rest.
//! 3. It may stay in quarantine. When it leaves, all of it is copied out as another sample.
//! 4. The pool gets it, and the stream may reuse it at once, behind those copies.
//!
//! Samples are compared in batches, when their copies are done.

use alloc::sync::Arc;
use alloc::vec::Vec;

use super::{Block, Inspection, Ledger};
use crate::base::addr::{QUANTUM, mib};
use crate::base::error::{Error, Result};
use crate::base::report::{Allocation, Report};
use crate::debug::guard::{MASK, Mask};
use crate::host::HostBuffer;
use crate::order::timeline::{Capture, Fence};
use crate::pool::{Users, unless_capturing};

/// Host memory for samples, beyond the size of the quarantine.
const SAMPLE_ROOM: u64 = mib(16);
/// Larger samples are cut to this size, so that they come from the host pool's slabs.
const PIECE: u64 = mib(1);
/// This many frees share the event behind their samples.
const BATCH: u32 = 16;
/// How many parked blocks each free looks at. More than one, so that the queue shrinks.
const LOOK_BACK: usize = 2;

pub(super) struct Freed {
    pub block: Arc<Block>,
    pub users: Users,
    /// Whether its guards need no further look.
    pub is_checked: bool,
}

impl Freed {
    /// `advance` is asked about each fence that is not known to be done.
    fn is_idle(&self, advance: &impl Fn(&Fence) -> Result<bool>) -> Result<bool> {
        if self.users.graphs.iter().any(Capture::is_alive) || Arc::strong_count(&self.block) > 1 {
            return Ok(false);
        }
        self.users.fences.iter().try_fold(true, |all, fence| Ok(advance(fence)? && all))
    }
}

pub(super) struct Sample {
    facts: Allocation,
    /// Else it is of poison.
    is_of_guards: bool,
    pieces: Vec<HostBuffer<u8>>,
    fence: Fence,
}

impl Sample {
    fn cost(&self) -> u64 {
        if self.is_of_guards { QUANTUM } else { self.facts.allocated_size }
    }
}

fn wait(fence: &Fence) -> Result<bool> {
    unless_capturing(fence.synchronize())
}

impl Ledger {
    fn unpark(&mut self) -> Option<Freed> {
        self.parked.pop_front().inspect(|f| self.stats.pending -= f.block.facts.allocated_size)
    }

    fn evict(&mut self) -> Option<Arc<Block>> {
        self.quarantine.pop_front().inspect(|block| {
            self.quarantined -= block.facts.allocated_size;
            self.stats.pending -= block.facts.allocated_size;
        })
    }

    fn detain(&mut self, block: Arc<Block>) {
        self.quarantined += block.facts.allocated_size;
        self.stats.add_pending(block.facts.allocated_size);
        self.quarantine.push_back(block);
    }
}

impl Inspection<'_> {
    /// Takes a dismissed block as far as it can go now. A failure leaves it parked for a later call.
    pub(super) fn retire(self, freed: Freed) {
        if !freed.block.is_dressed {
            return self.pool.free_block(freed.block.base, freed.users);
        }
        let (parked, is_due) = self.ledger.with(|ledger| {
            ledger.unpolled = (ledger.unpolled + 1) % BATCH;
            (ledger.parked.len(), ledger.unpolled == 0 || ledger.sampled > SAMPLE_ROOM)
        });
        let _ = self.pool.observe(self.advance(freed, &Fence::poll));
        let _ = self.pool.observe(self.revisit(parked.min(LOOK_BACK), &Fence::poll));
        if is_due || self.pool.device.streams().is_none() {
            let _ = self.pool.observe(self.compare(&Fence::poll));
        }
    }

    /// Returns whether the block got past being parked.
    fn advance(self, freed: Freed, advance: &impl Fn(&Fence) -> Result<bool>) -> Result<bool> {
        let undressed = freed.is_idle(advance).and_then(|idle| Ok(idle && self.undress(&freed)?));
        if undressed == Ok(true) {
            self.detain_or_release(freed.block)?;
        } else {
            self.ledger.with(|ledger| {
                ledger.stats.add_pending(freed.block.facts.allocated_size);
                ledger.parked.push_back(freed);
            });
        }
        undressed
    }

    /// Looks at the `count` oldest parked blocks, and returns whether any went on.
    fn revisit(self, count: usize, advance: &impl Fn(&Fence) -> Result<bool>) -> Result<bool> {
        let mut oldest = (0..count).map_while(|_| self.ledger.with(Ledger::unpark));
        oldest.try_fold(false, |any, freed| Ok(self.advance(freed, advance)? || any))
    }

    /// Whether the block's stream can take work for a sample of `cost` bytes now.
    fn can_sample(self, block: &Block, cost: u64) -> Result<bool> {
        let room = SAMPLE_ROOM.saturating_add(self.options.quarantine);
        Ok(self.ledger.with(|ledger| ledger.sampled) + cost <= room
            && block.timeline.stream.capture()?.is_none())
    }

    fn undress(self, Freed { block, is_checked, .. }: &Freed) -> Result<bool> {
        let has_guards = self.options.guard && !is_checked;
        if !self.can_sample(block, if has_guards { QUANTUM } else { 0 })? {
            return Ok(false);
        }
        let sample = has_guards.then(|| self.sample(block, true)).transpose()?;
        if self.options.poison {
            let Mask { addr, len, byte, .. } = Mask::poison(&block.facts);
            // SAFETY: the block is still ours, and only its own stream can have work on it.
            unsafe { block.timeline.stream.fill(addr, len, byte) }?;
        }
        sample.into_iter().for_each(|sample| self.keep(sample));
        Ok(true)
    }

    /// Queues copying a block's guards, or its poison, to the host.
    fn sample(self, block: &Block, is_of_guards: bool) -> Result<Sample> {
        let (facts, timeline) = (block.facts.clone(), &block.timeline);
        let fetch = |addrs: &[u64], len: usize| {
            let mut piece = HostBuffer::<u8>::new(self.staging, addrs.len() * len, false)?;
            let span = piece.span(&self.pool.device);
            let queued = addrs.iter().enumerate().try_for_each(|(index, &addr)| {
                // SAFETY: the block is still ours, and only this stream can have work on it. The piece
                // is kept from reuse, and is not read, until the fence.
                unsafe { timeline.stream.download(span.part(index * len, len), addr) }
            });
            piece.busy_until(timeline.fence());
            queued?;
            piece.unless_captured(timeline).map(|()| piece)
        };
        let pieces = if is_of_guards {
            alloc::vec![fetch(&Mask::guards(&facts).map(|mask| mask.addr), MASK)?]
        } else {
            let Mask { addr, len, .. } = Mask::poison(&facts);
            let piece = |at| fetch(&[addr + at], PIECE.min(len - at) as usize);
            (0..len.div_ceil(PIECE)).map(|index| piece(index * PIECE)).collect::<Result<_>>()?
        };
        Ok(Sample { facts, is_of_guards, pieces, fence: timeline.fence() })
    }

    fn keep(self, sample: Sample) {
        self.ledger.with(|ledger| {
            ledger.sampled += sample.cost();
            ledger.samples.push_back(sample);
        });
    }

    /// A block for which the quarantine has no room goes straight to the pool.
    fn detain_or_release(self, block: Arc<Block>) -> Result<()> {
        let most = self.options.quarantine.checked_sub(block.facts.allocated_size);
        let made_room = most.map_or(Ok(false), |most| self.shrink_quarantine(most));
        let refused = self.ledger.with(|ledger| {
            if most.is_none_or(|most| ledger.quarantined > most) {
                return Some(block);
            }
            ledger.detain(block);
            None
        });
        refused.into_iter().for_each(|block| self.pool.free_block(block.base, Users::default()));
        made_room.map(drop)
    }

    /// Releases the oldest blocks until at most `most` bytes are left, or one cannot be sampled.
    /// Returns whether any went.
    fn shrink_quarantine(self, most: u64) -> Result<bool> {
        let mut any = false;
        let excess = |ledger: &mut Ledger| (ledger.quarantined > most).then(|| ledger.evict());
        while let Some(block) = self.ledger.with(excess).flatten() {
            let ready = self.can_sample(&block, block.facts.allocated_size);
            match ready.and_then(|ready| ready.then(|| self.sample(&block, false)).transpose()) {
                Ok(Some(sample)) => self.keep(sample),
                other => {
                    self.ledger.with(|ledger| ledger.detain(block));
                    return other.map(|_| any);
                }
            }
            self.pool.free_block(block.base, Users::default());
            any = true;
        }
        Ok(any)
    }

    /// Reports on the samples whose copies are done, after `advance` on each stream's latest.
    fn compare(self, advance: &impl Fn(&Fence) -> Result<bool>) -> Result<()> {
        // With a host that runs far ahead, the newest few are enough to put an event behind them all.
        let mut fences = Vec::new();
        self.ledger.with(|Ledger { samples, .. }| {
            let ends = samples.front().into_iter().chain(samples.iter().rev().take(BATCH as usize));
            ends.for_each(|sample| sample.fence.merge_into(&mut fences));
        });
        let advanced = fences.iter().try_for_each(|fence| advance(fence).map(drop));
        let next = |ledger: &mut Ledger| {
            let done = ledger.samples.front().is_some_and(|sample| sample.fence.is_done());
            done.then(|| ledger.samples.pop_front())
                .flatten()
                .inspect(|s| ledger.sampled -= s.cost())
        };
        core::iter::from_fn(|| self.ledger.with(next)).for_each(|sample| self.judge(&sample));
        advanced
    }

    /// The same for all samples, so that no stream holds up another's.
    fn compare_all(self, advance: &impl Fn(&Fence) -> Result<bool>) -> Result<()> {
        let mut fences = Vec::new();
        self.ledger.with(|l| l.samples.iter().for_each(|s| s.fence.merge_into(&mut fences)));
        let advanced = fences.iter().try_for_each(|fence| advance(fence).map(drop));
        let done: Vec<Sample> = self.ledger.with(|ledger| {
            let (done, rest): (Vec<_>, Vec<_>) =
                ledger.samples.drain(..).partition(|sample| sample.fence.is_done());
            ledger.samples = rest.into();
            ledger.sampled -= done.iter().map(Sample::cost).sum::<u64>();
            done
        });
        done.iter().for_each(|sample| self.judge(sample));
        advanced
    }

    /// The sample's fence is done.
    fn judge(self, Sample { facts, is_of_guards, pieces, .. }: &Sample) {
        let found = if *is_of_guards {
            let (header, footer) = pieces[0].split_at(MASK);
            let [before, after] = Mask::guards(facts);
            [before.compare(facts, [header]), after.compare(facts, [footer])]
        } else {
            [Mask::poison(facts).compare(facts, pieces.iter().map(|piece| &piece[..])), None]
        };
        found.into_iter().flatten().for_each(|damage| self.report(&Report::Damage(damage)));
    }

    /// Reports all that can be known without waiting.
    pub fn catch_up(self) -> Result<()> {
        match self.revisit(self.ledger.with(|ledger| ledger.parked.len()), &Fence::poll) {
            Ok(_) | Err(Error::OutOfHostMemory(_)) => {}
            Err(error) => return Err(error),
        }
        self.compare_all(&Fence::poll)
    }

    /// Waits for every freed block that no graph or capture holds, and reports on it. Returns whether
    /// the pool got any.
    pub fn flush(self) -> Result<bool> {
        match self.drain() {
            Err(Error::OutOfHostMemory(_)) => self.staging.trim().and_then(|_| self.drain()),
            other => other,
        }
    }

    fn drain(self) -> Result<bool> {
        let mut any = false;
        loop {
            self.compare_all(&wait)?;
            let (parked, held) = self.ledger.with(|l| (l.parked.len(), l.quarantine.len()));
            let mut moved = self.revisit(parked, &wait)?;
            // A block of a capturing stream goes to the back, and must not hide those behind it.
            for _ in 0..held {
                moved = moved || self.shrink_quarantine(0)?;
            }
            if !moved {
                return Ok(any);
            }
            any = true;
        }
    }
}
