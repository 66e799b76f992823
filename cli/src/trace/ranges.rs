//! A set of address ranges that do not overlap, each with its owner. Neighbours stay apart, as
//! segments do.

use std::collections::BTreeMap;

use super::{Mark, Owner};

#[derive(Clone, Debug, Default)]
pub struct Ranges {
    /// By start.
    ends: BTreeMap<u64, (u64, Owner)>,
    bytes: u64,
    private_bytes: u64,
}

impl Ranges {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The part of them that private pools own.
    pub fn private_bytes(&self) -> u64 {
        self.private_bytes
    }

    /// Starts and ends, in order.
    pub fn iter(&self) -> impl Iterator<Item = (u64, u64)> {
        self.owned().map(|(start, end, _)| (start, end))
    }

    /// Starts, ends and owners, in order.
    pub fn owned(&self) -> impl Iterator<Item = (u64, u64, Owner)> {
        self.ends.iter().map(|(start, (end, owner))| (*start, *end, *owner))
    }

    pub fn owner_at(&self, address: u64) -> Option<Owner> {
        let (_, (end, owner)) = self.ends.range(..=address).next_back()?;
        (address < *end).then_some(*owner)
    }

    pub fn insert(&mut self, start: u64, end: u64, owner: Owner) {
        self.remove(start, end);
        self.put(start, end, owner);
    }

    /// Follows the original allocator.
    pub fn apply(&mut self, mark: &Mark) {
        match *mark {
            Mark::Reserve(start, end, owner) => self.insert(start, end, owner),
            Mark::Release(start, end, _) => self.remove(start, end),
            _ => {}
        }
    }

    pub fn without(&self, other: &Self) -> Self {
        let mut rest = self.clone();
        other.iter().for_each(|(start, end)| rest.remove(start, end));
        rest
    }

    /// Cuts the addresses out of whatever ranges hold them.
    pub fn remove(&mut self, start: u64, end: u64) {
        while start < end
            && let Some((&low, &(high, owner))) = self.ends.range(..end).next_back()
            && high > start
        {
            self.ends.remove(&low);
            self.bytes -= high - low;
            self.private_bytes -= owner.pool.map_or(0, |_| high - low);
            self.put(low, start, owner);
            self.put(end, high, owner);
        }
    }

    fn put(&mut self, start: u64, end: u64, owner: Owner) {
        if start < end {
            self.ends.insert(start, (end, owner));
            self.bytes += end - start;
            self.private_bytes += owner.pool.map_or(0, |_| end - start);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::PoolId;

    #[test]
    fn a_removal_splits_and_spans_ranges() {
        let (mut ranges, plain) = (Ranges::default(), Owner::default());
        let private = Owner { stream: 1, pool: Some(PoolId::MIN) };
        for (start, end, owner) in [(0, 10, plain), (10, 20, plain), (30, 50, private)] {
            ranges.insert(start, end, owner);
        }
        ranges.insert(35, 40, plain);
        ranges.remove(5, 32);
        ranges.remove(45, 45);
        assert_eq!(ranges.iter().collect::<Vec<_>>(), [(0, 5), (32, 35), (35, 40), (40, 50)]);
        assert_eq!((ranges.bytes(), ranges.private_bytes()), (23, 13));
        let owners = [4, 5, 34, 35, 49, 50].map(|address| ranges.owner_at(address));
        assert_eq!(owners, [Some(plain), None, Some(private), Some(plain), Some(private), None]);
    }
}
