//! Where the masks lie, and what a wrong byte in them means. Pure.
//!
//! ```text
//!  base                   address                 address + requested
//!   | unused | 0xAB x MASK | the requested bytes  | 0xCD x MASK | unused |
//!   |<---- alignment ----->|
//! ```

#![forbid(unsafe_code)]

use crate::base::report::{Allocation, Damage, Side};

/// The bytes in each mask. The footer is not aligned, so that one byte too many lands in it.
pub(crate) const MASK: usize = 64;
/// NaN at every float width.
pub(crate) const POISON: u8 = 0xFF;

/// Memory that must hold one byte throughout.
#[derive(Clone, Copy)]
pub(crate) struct Mask {
    side: Side,
    pub addr: u64,
    pub len: u64,
    pub byte: u8,
}

impl Mask {
    /// The header and the footer.
    pub fn guards(of: &Allocation) -> [Self; 2] {
        let len = MASK as u64;
        [
            Self { side: Side::Before, addr: of.address - len, len, byte: 0xAB },
            Self { side: Side::After, addr: of.address + of.requested_size, len, byte: 0xCD },
        ]
    }

    pub fn poison(of: &Allocation) -> Self {
        Self { side: Side::Freed, addr: of.address, len: of.requested_size, byte: POISON }
    }

    /// `pieces` are the mask's bytes as they were found, in order.
    pub fn compare<'a>(
        self,
        of: &Allocation,
        pieces: impl IntoIterator<Item = &'a [u8]>,
    ) -> Option<Damage> {
        let (mut nearest, mut wrong_bytes, mut at) = (None, 0, self.addr);
        for piece in pieces {
            // Without an early exit the compiler vectorizes this, and nearly every piece is intact.
            if piece.iter().fold(0, |bits, byte| bits | (byte ^ self.byte)) != 0 {
                for (addr, &found) in (at..).zip(piece).filter(|(_, byte)| **byte != self.byte) {
                    wrong_bytes += 1;
                    if nearest.is_none() || self.side == Side::Before {
                        nearest = Some((addr.wrapping_sub(of.address) as i64, found));
                    }
                }
            }
            at += piece.len() as u64;
        }
        let ((offset, found), Self { side, byte: expected, .. }) = (nearest?, self);
        Some(Damage { side, offset, expected, found, wrong_bytes, allocation: of.clone() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_mask_names_the_wrong_byte_nearest_to_the_start() {
        let of = Allocation {
            id: 1,
            address: 4096,
            requested_size: 100,
            allocated_size: 256,
            stream: 0,
            site: None,
            tag: None,
        };
        let [header, footer] = Mask::guards(&of);
        for (mask, start, offset, found) in
            [(header, 4032, -24, 2), (footer, 4196, 135, 1), (Mask::poison(&of), 4096, 35, 1)]
        {
            let mut bytes = alloc::vec![mask.byte; mask.len as usize];
            assert_eq!((mask.addr, mask.compare(&of, bytes.chunks(30))), (start, None));
            assert_eq!(mask.compare(&of, [&[0; 8][..]]).map(|damage| damage.wrong_bytes), Some(8));
            (bytes[35], bytes[40]) = (1, 2);
            let damage = mask.compare(&of, bytes.chunks(30)).unwrap();
            assert_eq!((damage.offset, damage.found, damage.wrong_bytes), (offset, found, 2));
            // Two equal faults must not cancel out.
            bytes[40] = 1;
            assert_eq!(mask.compare(&of, [&bytes[..]]).unwrap().wrong_bytes, 2);
        }
    }
}
