//! The way of a freed block back to the pool. The host waits for none of it.
//!
//! 1. The block is *parked* while another stream, a graph or a check may use it, its own stream is
//!    capturing, or there is no room for a sample.
//! 2. Its own stream copies the guards to the host as a *sample*, and then poisons the rest.
//! 3. It may stay in quarantine. When it leaves, all of it is copied out as another sample.
//! 4. The pool gets it, and the stream may reuse it at once, behind those copies.
//!
//! Samples are compared in batches, when their copies are done.

use alloc::collections::VecDeque;
use alloc::sync::Arc;
use alloc::vec::Vec;

use super::Inspection;
use crate::base::addr::{QUANTUM, mib};
use crate::base::error::{Error, Result};
use crate::base::report::{Allocation, Report};
use crate::debug::guard::{MASK, Mask};
use crate::host::HostBuffer;
use crate::order::timeline::{Fence, unless_capturing};
use crate::pool::{Detached, Record, Users};

/// Host memory for samples, beyond the size of the quarantine.
const SAMPLE_ROOM: u64 = mib(16);
/// Larger samples are cut to this size, so that they come from the host pool's slabs.
const PIECE: u64 = mib(1);
/// This many frees share the event behind their samples.
const BATCH: u32 = 16;
/// How many parked blocks each free looks at. More than one, so that the queue shrinks.
const LOOK_BACK: usize = 2;

pub(super) struct Freed {
    pub block: Detached,
    pub users: Users,
    /// Whether its guards need no further look.
    pub is_checked: bool,
}

impl Freed {
    /// `advance` is asked about each fence that is not known to be done.
    fn is_idle(&self, advance: &impl Fn(&Fence) -> Result<bool>) -> Result<bool> {
        let is_in_check = self.block.record.note.iter().any(|note| Arc::strong_count(note) > 1);
        if self.users.has_graph() || is_in_check {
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

/// The freed blocks that the pool does not have yet, and the samples that are not yet compared.
#[derive(Default)]
pub(super) struct Held {
    parked: VecDeque<Freed>,
    quarantine: VecDeque<Detached>,
    quarantined: u64,
    samples: VecDeque<Sample>,
    sampled: u64,
    /// Frees since the samples were last looked at.
    unpolled: u32,
    has_shut_down: bool,
}

impl Held {
    /// Returns whether this is the first time.
    pub fn shut_down(&mut self) -> bool {
        !core::mem::replace(&mut self.has_shut_down, true)
    }

    pub fn parked(&self) -> Vec<Record> {
        self.parked.iter().map(|freed| freed.block.record.clone()).collect()
    }

    pub fn unpark(&mut self) -> Option<Freed> {
        self.parked.pop_front()
    }

    /// How many blocks are in quarantine, or have a sample that is not compared.
    pub fn unseen(&self) -> usize {
        self.samples.len() + self.quarantine.len()
    }

    fn evict(&mut self) -> Option<Detached> {
        let block = self.quarantine.pop_front()?;
        self.quarantined -= block.record.facts.allocated_size;
        Some(block)
    }

    fn add_to_quarantine(&mut self, block: Detached) {
        self.quarantined += block.record.facts.allocated_size;
        self.quarantine.push_back(block);
    }
}

impl Inspection<'_> {
    /// Takes a dismissed block as far as it can go now. A failure leaves it parked for a later call.
    pub(super) fn retire(self, freed: Freed) {
        if !freed.block.record.is_masked() {
            return self.pool.free_detached(freed.block, freed.users);
        }
        let (parked, is_due) = self.held.with(|held| {
            held.unpolled = (held.unpolled + 1) % BATCH;
            (held.parked.len(), held.unpolled == 0 || held.sampled > SAMPLE_ROOM)
        });
        let _ = self.pool.observe(self.advance(freed, &Fence::poll));
        let _ = self.pool.observe(self.revisit(parked.min(LOOK_BACK), &Fence::poll));
        if is_due || self.pool.device.streams().is_none() {
            let _ = self.pool.observe(self.compare(&Fence::poll));
        }
    }

    /// Returns whether the block got past being parked.
    fn advance(self, freed: Freed, advance: &impl Fn(&Fence) -> Result<bool>) -> Result<bool> {
        let sampled = freed.is_idle(advance).and_then(|idle| {
            let pass = idle.then(|| self.pass_to_masks(&freed.block.record));
            pass.map_or(Ok(Some(false)), |pass| {
                pass.map(|_pass| self.sample_and_poison(&freed)).transpose()
            })
        });
        match sampled {
            Ok(None) => self.pool.free_detached(freed.block, freed.users),
            Ok(Some(true)) => self.quarantine_or_free(freed.block)?,
            _ => {
                self.pool.keep_detached(freed.block.record.tag);
                self.held.with(|held| held.parked.push_back(freed));
            }
        }
        sampled.map(|sampled| sampled != Some(false))
    }

    /// Looks at the `count` oldest parked blocks, and returns whether any went on.
    fn revisit(self, count: usize, advance: &impl Fn(&Fence) -> Result<bool>) -> Result<bool> {
        let mut oldest = (0..count).map_while(|_| self.held.with(Held::unpark));
        oldest.try_fold(false, |any, freed| Ok(self.advance(freed, advance)? || any))
    }

    /// Whether the block's stream can take work for a sample of `cost` bytes now.
    fn can_sample(self, block: &Detached, cost: u64) -> Result<bool> {
        let room = SAMPLE_ROOM.saturating_add(self.options.quarantine);
        Ok(self.held.with(|held| held.sampled) + cost <= room
            && block.timeline.stream.capture()?.is_none())
    }

    fn sample_and_poison(self, Freed { block, is_checked, .. }: &Freed) -> Result<bool> {
        let has_guards = self.options.guard && !is_checked;
        if !self.can_sample(block, if has_guards { QUANTUM } else { 0 })? {
            return Ok(false);
        }
        let sample = has_guards.then(|| self.sample(block, true)).transpose()?;
        if self.options.poison {
            let Mask { addr, len, byte, .. } = Mask::poison(&block.record.facts);
            // SAFETY: the block is still ours, and only its own stream can have work on it.
            unsafe { block.timeline.stream.fill(addr, len, byte) }?;
        }
        sample.into_iter().for_each(|sample| self.keep(sample));
        Ok(true)
    }

    /// Queues copying a block's guards, or its poison, to the host.
    fn sample(self, block: &Detached, is_of_guards: bool) -> Result<Sample> {
        let (facts, timeline) = (block.record.facts.clone(), &block.timeline);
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
        self.held.with(|held| {
            held.sampled += sample.cost();
            held.samples.push_back(sample);
        });
    }

    /// A block for which the quarantine has no room goes straight to the pool.
    fn quarantine_or_free(self, block: Detached) -> Result<()> {
        let most = self.options.quarantine.checked_sub(block.record.facts.allocated_size);
        let tag = block.record.tag;
        let made_room = most.map_or(Ok(false), |most| self.shrink_quarantine(most));
        let refused = self.held.with(|held| {
            if most.is_none_or(|most| held.quarantined > most) {
                return Some(block);
            }
            held.add_to_quarantine(block);
            None
        });
        match refused {
            Some(block) => self.pool.free_detached(block, Users::default()),
            None => self.pool.keep_detached(tag),
        }
        made_room.map(drop)
    }

    /// Releases the oldest blocks until at most `most` bytes are left, or one cannot be sampled.
    /// Returns whether any went.
    fn shrink_quarantine(self, most: u64) -> Result<bool> {
        let mut any = false;
        let excess = |held: &mut Held| (held.quarantined > most).then(|| held.evict());
        while let Some(block) = self.held.with(excess).flatten() {
            let sample = |_pass| {
                let ready = self.can_sample(&block, block.record.facts.allocated_size);
                ready.and_then(|ready| ready.then(|| self.sample(&block, false)).transpose())
            };
            match self.pass_to_masks(&block.record).map(sample) {
                None => {}
                Some(Ok(Some(sample))) => self.keep(sample),
                Some(other) => {
                    self.held.with(|held| held.add_to_quarantine(block));
                    return other.map(|_| any);
                }
            }
            self.pool.free_detached(block, Users::default());
            any = true;
        }
        Ok(any)
    }

    /// Reports on the samples whose copies are done, after `advance` on each stream's latest.
    fn compare(self, advance: &impl Fn(&Fence) -> Result<bool>) -> Result<()> {
        // With a host that runs far ahead, the newest few are enough to put an event behind them all.
        let fences = self.held.with(|Held { samples, .. }| {
            let ends = samples.front().into_iter().chain(samples.iter().rev().take(BATCH as usize));
            Fence::latest(ends.map(|sample| &sample.fence))
        });
        let advanced = fences.iter().try_for_each(|fence| advance(fence).map(drop));
        let next = |held: &mut Held| {
            let done = held.samples.front().is_some_and(|sample| sample.fence.is_done());
            done.then(|| held.samples.pop_front()).flatten().inspect(|s| held.sampled -= s.cost())
        };
        core::iter::from_fn(|| self.held.with(next)).for_each(|sample| self.judge(&sample));
        advanced
    }

    /// The same for all samples, so that no stream holds up another's.
    fn compare_all(self, advance: &impl Fn(&Fence) -> Result<bool>) -> Result<()> {
        let fences = self.held.with(|held| Fence::latest(held.samples.iter().map(|s| &s.fence)));
        let advanced = fences.iter().try_for_each(|fence| advance(fence).map(drop));
        let done: Vec<Sample> = self.held.with(|held| {
            let (done, rest): (Vec<_>, Vec<_>) =
                held.samples.drain(..).partition(|sample| sample.fence.is_done());
            held.samples = rest.into();
            held.sampled -= done.iter().map(Sample::cost).sum::<u64>();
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
        match self.revisit(self.held.with(|held| held.parked.len()), &Fence::poll) {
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
            let (parked, quarantined) = self.held.with(|l| (l.parked.len(), l.quarantine.len()));
            let mut moved = self.revisit(parked, &wait)?;
            // A block of a capturing stream goes to the back, and must not hide those behind it.
            for _ in 0..quarantined {
                moved = moved || self.shrink_quarantine(0)?;
            }
            if !moved {
                return Ok(any);
            }
            any = true;
        }
    }
}
