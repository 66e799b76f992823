//! Copies of borrowed host memory. The device never sees a borrowed slice: the bytes pass through
//! pinned pieces, so that the host copies one piece while the bus carries another.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use super::Direction;
use crate::base::error::Result;
use crate::handles::stream::Stream;
use crate::host::HostBuffer;
use crate::order::timeline::Fence;

/// Large enough for the bus, and small enough that little is left when the host's last copy ends.
const PIECE: usize = 1 << 20;
/// The bus rests for a fifth of a `PIECE`'s time between copies. So an upload that fills at least
/// eight of these goes in those.
const LONG_PIECE: usize = 4 * PIECE;
/// A larger upload goes in rounds of this many pieces, and stages at most three of them at once.
const ROUND: usize = 64;
/// How many pieces the bus may be ahead of the host in a download.
const LEAD: usize = 16;

/// Who reads a copy's target next.
#[derive(Clone, Copy)]
pub(crate) enum ReadBy {
    Host,
    Device,
}

/// Copies the second of each pair to the first, and runs `copied` on the first in order. The pairs are
/// the pieces of one slice. One core moves about a sixth of what the bus can carry, so others help.
fn copy_pieces<T: AsMut<[u8]>>(
    pairs: &mut [(T, impl AsRef<[u8]>)],
    #[cfg_attr(not(feature = "std"), expect(unused))] read_by: ReadBy,
    mut copied: impl FnMut(&mut T) -> Result<()>,
) -> Result<()> {
    #[cfg(feature = "std")]
    if super::helpers::would_join(pairs.iter().map(|(_, from)| from.as_ref().len()).sum()) {
        return super::parallel::run(pairs, read_by, super::helpers::invite, copied);
    }
    pairs.iter_mut().try_for_each(|(to, from)| {
        to.as_mut().copy_from_slice(from.as_ref());
        copied(to)
    })
}

/// Copies between two host slices of one length.
pub(crate) fn copy_on_host(to: &mut [u8], from: &[u8], read_by: ReadBy) -> Result<()> {
    if from.len() <= PIECE {
        return copy_pieces(&mut [(to, from)], read_by, |_| Ok(()));
    }
    let mut pairs: Vec<_> = to.chunks_mut(PIECE).zip(from.chunks(PIECE)).collect();
    copy_pieces(&mut pairs, read_by, |_| Ok(()))
}

impl Stream {
    /// How many pieces a copy takes at a time: `most`, or fewer if the pool's limit is low.
    fn pieces_at_once(&self, most: usize) -> usize {
        (self.host_pool().limit() / 4 / PIECE as u64).clamp(1, most as u64) as usize
    }

    /// Queues `bytes` to `addr`, and adds the pieces that carry them to `staged`. Never waits.
    ///
    /// # Safety
    ///
    /// As for [`Stream::enqueue`].
    pub(crate) unsafe fn stage(
        &self,
        addr: u64,
        bytes: &[u8],
        staged: &mut Vec<HostBuffer<u8>>,
    ) -> Result<()> {
        let long_pieces = Some(bytes.len() / LONG_PIECE).filter(|count| *count >= 8).unwrap_or(0);
        let ((body, rest), mut next) = (bytes.split_at(long_pieces * LONG_PIECE), addr);
        let passes = [body.chunks(LONG_PIECE), rest.chunks(PIECE)];
        for pieces in passes.into_iter().filter(|pieces| pieces.len() > 0) {
            let first = staged.len();
            for piece in pieces.clone() {
                staged.push(self.host_pool().uninit(piece.len())?);
            }
            let mut pairs: Vec<_> = staged[first..].iter_mut().zip(pieces).collect();
            copy_pieces(&mut pairs, ReadBy::Device, |piece| {
                let addr = next;
                next += piece.count() as u64;
                // SAFETY: the piece's span is part of the caller's, and nobody else gets the piece.
                unsafe { self.enqueue(Direction::Up, addr, piece) }
            })?;
        }
        Ok(())
    }

    /// Like `stage`, for any length, but waits rather than run far ahead of the device.
    ///
    /// # Safety
    ///
    /// As for [`Stream::enqueue`].
    pub(super) unsafe fn write_bytes(&self, addr: u64, bytes: &[u8]) -> Result<()> {
        let step = self.pieces_at_once(ROUND) * PIECE;
        for (index, round) in bytes.chunks(step).enumerate() {
            let addr = addr + (index * step) as u64;
            if index > 0 {
                self.record();
            }
            self.host_pool().throttle(&self.timeline, 2 * step as u64)?;
            // SAFETY: the round is part of the caller's span.
            unsafe { self.stage(addr, round, &mut Vec::new()) }?;
        }
        Ok(())
    }

    /// Copies from `addr` into `bytes`, and returns when they are there.
    ///
    /// # Safety
    ///
    /// As for [`Stream::enqueue`].
    pub(super) unsafe fn read_bytes(&self, addr: u64, bytes: &mut [u8]) -> Result<()> {
        let len = bytes.len();
        let mut requests = (0..len).step_by(PIECE).map(|at| -> Result<(HostBuffer<u8>, Fence)> {
            let mut piece = self.host_pool().uninit(PIECE.min(len - at))?;
            // SAFETY: the piece's span is part of the caller's, and it is read only after its fence.
            unsafe { self.enqueue(Direction::Down, addr + at as u64, &mut piece) }?;
            let fence = self.timeline.fence();
            fence.record().map(|()| (piece, fence))
        });
        let lead = self.pieces_at_once(LEAD);
        let mut in_flight = requests.by_ref().take(lead).collect::<Result<VecDeque<_>>>()?;
        let mut targets = bytes.chunks_mut(PIECE);
        while let Some((_, oldest)) = in_flight.front() {
            oldest.synchronize()?;
            in_flight.back().map(|(_, newest)| newest.poll()).transpose()?;
            let arrived = in_flight.iter().take_while(|(_, fence)| fence.is_done()).count();
            let pieces = in_flight.drain(..arrived).zip(&mut targets);
            let mut pairs: Vec<_> = pieces.map(|((piece, _), to)| (to, piece)).collect();
            copy_pieces(&mut pairs, ReadBy::Host, |_| {
                requests.next().transpose().map(|request| in_flight.extend(request))
            })?;
        }
        Ok(())
    }
}
