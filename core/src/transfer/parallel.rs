//! A copy on the host that other threads may join. Its owner waits only for parts that are under way,
//! and never for a thread that has yet to wake.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::slice::{from_raw_parts, from_raw_parts_mut};
use core::sync::atomic::{AtomicUsize, Ordering};

use super::staging::Stores;
use crate::base::OnDrop;
use crate::base::error::Result;

const PART: usize = 64 << 10;

struct Piece {
    to: *mut u8,
    from: *const u8,
    /// The bytes still to be copied.
    left: AtomicUsize,
}

pub(super) struct ParallelCopy {
    pieces: Vec<Piece>,
    /// The length of every piece but the last, which may be shorter.
    stride: usize,
    stores: Stores,
    len: usize,
    /// Bytes handed out. It passes `len` as helpers find nothing left.
    claimed: AtomicUsize,
}

// SAFETY: each part is handed out once, and `run` keeps its bytes borrowed until it is copied.
unsafe impl Send for ParallelCopy {}
// SAFETY: likewise.
unsafe impl Sync for ParallelCopy {}

impl ParallelCopy {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn stores(&self) -> Stores {
        self.stores
    }

    pub fn has_work(&self) -> bool {
        self.claimed.load(Ordering::Relaxed) < self.len
    }

    /// Copies a part, and returns whether there was one. After `run` has returned there is none.
    pub fn step(&self) -> bool {
        let at = self.claimed.fetch_add(PART, Ordering::Relaxed);
        if at >= self.len {
            return false;
        }
        let (piece, offset, len) =
            (&self.pieces[at / self.stride], at % self.stride, PART.min(self.len - at));
        // SAFETY: the part lies in both sides of this piece, is this thread's alone, and `run` waits
        // for it.
        let to = unsafe { from_raw_parts_mut(piece.to.add(offset), len) };
        // SAFETY: likewise.
        let from = unsafe { from_raw_parts(piece.from.add(offset), len) };
        match self.stores {
            Stores::Cached => to.copy_from_slice(from),
            Stores::Streaming => super::bypass::copy(to, from),
        }
        piece.left.fetch_sub(len, Ordering::Release);
        true
    }

    fn finish(&self, piece: &Piece) {
        while piece.left.load(Ordering::Acquire) > 0 {
            if !(self.has_work() && self.step()) {
                std::thread::yield_now();
            }
        }
    }
}

/// Copies the second of each pair to the first, with the help of whoever `invite` passes the copy
/// to. All pairs have one length in whole MiB, but the last may be shorter. The calling thread runs
/// `copied` on each target in order, while later ones are copied.
pub(super) fn run<T: AsMut<[u8]>>(
    pairs: &mut [(T, impl AsRef<[u8]>)],
    stores: Stores,
    invite: impl FnOnce(&Arc<ParallelCopy>),
    mut copied: impl FnMut(&mut T) -> Result<()>,
) -> Result<()> {
    let (mut targets, mut pieces, mut len) = (Vec::new(), Vec::new(), 0);
    let stride = pairs.first().map_or(0, |(_, from)| from.as_ref().len()).next_multiple_of(PART);
    for (target, source) in pairs {
        let (to, from) = (target.as_mut(), source.as_ref());
        assert!(to.len() == from.len() && to.len() <= stride && len == pieces.len() * stride);
        len += to.len();
        pieces.push(Piece { to: to.as_mut_ptr(), from: from.as_ptr(), left: to.len().into() });
        targets.push(target);
    }
    let copy = Arc::new(ParallelCopy { pieces, stride, stores, len, claimed: 0.into() });
    // The copy is finished before the borrows end, also after an error or a panic.
    let _finish = OnDrop(|| copy.pieces.iter().for_each(|piece| copy.finish(piece)));
    invite(&copy);
    copy.pieces.iter().zip(targets).try_for_each(|(piece, target)| {
        copy.finish(piece);
        copied(target)
    })
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::{PART, Stores, run};
    use crate::base::error::Error;

    const PIECE: usize = 1 << 20;

    #[test]
    fn pieces_are_whole_when_handed_over_and_late_helpers_touch_nothing() {
        for (len, fails) in [0, 1, PART, 3 * PIECE + 7].map(|n| [(n, false), (n, true)]).concat() {
            let from: Vec<u8> = (0..len).map(|at| (at % 251) as u8 + 1).collect();
            let mut to = alloc::vec![0; len];
            let mut pairs: Vec<_> = to.chunks_mut(PIECE).zip(from.chunks(PIECE)).collect();
            let (mut late, mut expected) = (None, from.chunks(PIECE));
            let invite = |copy: &alloc::sync::Arc<super::ParallelCopy>| {
                let helper = late.insert(copy.clone()).clone();
                std::thread::spawn(move || while helper.step() {});
            };
            let outcome = run(&mut pairs, Stores::Streaming, invite, |piece| {
                assert!(Some(&piece[..]) == expected.next());
                if fails { Err(Error::Closed) } else { Ok(()) }
            });
            assert_eq!(outcome.is_err(), fails && len > 0);
            assert!(to == from && (fails || expected.next().is_none()));
            assert!(!late.unwrap().step());
        }
    }
}
