//! Copies of borrowed host memory. The device never sees a borrowed slice: the bytes pass through
//! pinned pieces, so that the host copies one piece while the bus carries another.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::slice::Chunks;

use super::Direction;
use crate::base::error::Result;
use crate::handles::stream::Stream;
use crate::host::HostBuffer;
use crate::order::timeline::Fence;

/// Large enough for the bus, and small enough that little is left when the host's last copy ends.
const PIECE: usize = 1 << 20;
/// The bus rests for a fifth of a `PIECE`'s time between copies. So a copy of `LONG` bytes or more
/// goes in these.
const LONG_PIECE: usize = 4 * PIECE;
const LONG: usize = 8 * LONG_PIECE;
/// A larger upload goes in rounds of this many pieces, and stages at most three of them at once.
const ROUND: usize = 64;
/// The pieces of an upload that stays in the processor's cache. Its rounds have two of them.
pub(super) const CACHED_PIECE: usize = 8 * PIECE;
/// By how many times `PIECE` the bus may be ahead of the host in a download.
const LEAD: usize = LONG / PIECE;

/// How a copy writes its target.
#[derive(Clone, Copy)]
pub(crate) enum Stores {
    Cached,
    /// Past the processor's cache, for bytes that only the device will read.
    Streaming,
}

/// Copies the second of each pair to the first, and runs `copied` on the first in order. The pairs are
/// the pieces of one slice. One core moves about a sixth of what the bus can carry, so others help.
fn copy_pieces<T: AsMut<[u8]>>(
    pairs: &mut [(T, impl AsRef<[u8]>)],
    #[cfg_attr(not(feature = "std"), expect(unused))] stores: Stores,
    mut copied: impl FnMut(&mut T) -> Result<()>,
) -> Result<()> {
    #[cfg(feature = "std")]
    if super::helpers::would_join(pairs.iter().map(|(_, from)| from.as_ref().len()).sum()) {
        return super::parallel::run(pairs, stores, super::helpers::invite, copied);
    }
    pairs.iter_mut().try_for_each(|(to, from)| {
        to.as_mut().copy_from_slice(from.as_ref());
        copied(to)
    })
}

/// Stores that bypass the cache are faster for each thread, but they and the device's reads share the
/// host's memory bus. With enough threads, ordinary stores to a few pieces that stay cached do better.
fn has_many_threads() -> bool {
    #[cfg(feature = "std")]
    return super::helpers::count() >= 12;
    #[cfg(not(feature = "std"))]
    false
}

/// Copies between two host slices of one length.
pub(crate) fn copy_on_host(to: &mut [u8], from: &[u8], stores: Stores) -> Result<()> {
    if from.len() <= PIECE {
        return copy_pieces(&mut [(to, from)], stores, |_| Ok(()));
    }
    let mut pairs: Vec<_> = to.chunks_mut(PIECE).zip(from.chunks(PIECE)).collect();
    copy_pieces(&mut pairs, stores, |_| Ok(()))
}

impl Stream {
    /// How many pieces a copy takes at a time: `most`, or fewer if the pool's limit is low.
    fn pieces_at_once(&self, most: usize) -> usize {
        (self.host_pool().limit() / 4 / PIECE as u64).clamp(1, most as u64) as usize
    }

    /// Like `stage`, for an item of a queue. The bus carries the item before it meanwhile, so even one
    /// below `LONG` can go in long pieces that stay cached. Only from `CACHED_PIECE` on do the
    /// helpers stay awake until the device has read them.
    ///
    /// # Safety
    ///
    /// As for [`Stream::enqueue`].
    pub(crate) unsafe fn stage_item(
        &self,
        addr: u64,
        bytes: &[u8],
        staged: &mut Vec<HostBuffer<u8>>,
    ) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe {
            match bytes.len() >= CACHED_PIECE && has_many_threads() {
                true => self.send(addr, bytes.chunks(LONG_PIECE), Stores::Cached, staged),
                false => self.stage(addr, bytes, staged),
            }
        }
    }

    /// Queues `bytes` to `addr`, and adds the pieces that carry them to `staged`. Never waits.
    ///
    /// # Safety
    ///
    /// As for [`Stream::enqueue`].
    unsafe fn stage(
        &self,
        addr: u64,
        bytes: &[u8],
        staged: &mut Vec<HostBuffer<u8>>,
    ) -> Result<()> {
        let long_pieces = if bytes.len() >= LONG { bytes.len() / LONG_PIECE } else { 0 };
        let (body, rest) = bytes.split_at(long_pieces * LONG_PIECE);
        // SAFETY: the two spans make up the caller's.
        unsafe {
            self.send(addr, body.chunks(LONG_PIECE), Stores::Streaming, staged)?;
            self.send(addr + body.len() as u64, rest.chunks(PIECE), Stores::Streaming, staged)
        }
    }

    /// # Safety
    ///
    /// As for [`Stream::enqueue`].
    unsafe fn send(
        &self,
        mut next: u64,
        pieces: Chunks<'_, u8>,
        stores: Stores,
        staged: &mut Vec<HostBuffer<u8>>,
    ) -> Result<()> {
        if pieces.len() == 0 {
            return Ok(());
        }
        let first = staged.len();
        for piece in pieces.clone() {
            staged.push(self.host_pool().uninit(piece.len())?);
        }
        let mut pairs: Vec<_> = staged[first..].iter_mut().zip(pieces).collect();
        copy_pieces(&mut pairs, stores, |piece| {
            let addr = next;
            next += piece.count() as u64;
            // SAFETY: the piece's span is part of the caller's, and nobody else gets the piece.
            unsafe { self.enqueue(Direction::Up, addr, piece) }
        })
    }

    /// Like `stage`, for any length, but waits rather than run far ahead of the device.
    ///
    /// # Safety
    ///
    /// As for [`Stream::enqueue`].
    pub(super) unsafe fn write_bytes(&self, addr: u64, bytes: &[u8]) -> Result<()> {
        let is_cached = bytes.len() >= LONG && has_many_threads();
        let most = if is_cached { 2 * CACHED_PIECE / PIECE } else { ROUND };
        let step = self.pieces_at_once(most) * PIECE;
        for (index, round) in bytes.chunks(step).enumerate() {
            let addr = addr + (index * step) as u64;
            if index > 0 {
                self.record();
            }
            self.host_pool().throttle(&self.timeline, 2 * step as u64)?;
            let staged = &mut Vec::new();
            // SAFETY: the round is part of the caller's span.
            unsafe {
                match is_cached {
                    true => self.send(addr, round.chunks(CACHED_PIECE), Stores::Cached, staged),
                    false => self.stage(addr, round, staged),
                }
            }?;
        }
        Ok(())
    }

    /// Copies from `addr` into `bytes`, and returns when they are there.
    ///
    /// # Safety
    ///
    /// As for [`Stream::enqueue`].
    pub(super) unsafe fn read_bytes(&self, addr: u64, bytes: &mut [u8]) -> Result<()> {
        let (len, lead) = (bytes.len(), self.pieces_at_once(LEAD) * PIECE);
        let step = if len.min(lead) >= LONG { LONG_PIECE } else { PIECE };
        let mut requests = (0..len).step_by(step).map(|at| -> Result<(HostBuffer<u8>, Fence)> {
            let mut piece = self.host_pool().uninit(step.min(len - at))?;
            // SAFETY: the piece's span is part of the caller's, and it is read only after its fence.
            unsafe { self.enqueue(Direction::Down, addr + at as u64, &mut piece) }?;
            let fence = self.timeline.fence();
            fence.record().map(|()| (piece, fence))
        });
        let mut in_flight = requests.by_ref().take(lead / step).collect::<Result<VecDeque<_>>>()?;
        let mut targets = bytes.chunks_mut(step);
        while let Some((_, oldest)) = in_flight.front() {
            oldest.synchronize()?;
            in_flight.back().map(|(_, newest)| newest.poll()).transpose()?;
            let arrived = in_flight.iter().take_while(|(_, fence)| fence.is_done()).count();
            let pieces = in_flight.drain(..arrived).zip(&mut targets);
            let mut pairs: Vec<_> = pieces.map(|((piece, _), to)| (to, piece)).collect();
            copy_pieces(&mut pairs, Stores::Cached, |_| {
                requests.next().transpose().map(|request| in_flight.extend(request))
            })?;
        }
        Ok(())
    }
}
