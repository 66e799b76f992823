//! Sums live blocks by call site or by size, and keeps the largest sums.

use alloc::vec::Vec;
use core::fmt;

use crate::base::addr::ByteSize;

/// Blocks that have a key in common.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group<K> {
    /// Their site or size.
    pub key: K,
    /// How many they are.
    pub blocks: u64,
    /// Their sizes together.
    pub bytes: u64,
}

/// The largest groups of some blocks, and the totals of all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Groups<K> {
    /// The largest first.
    pub top: Vec<Group<K>>,
    /// In all groups, kept or not.
    pub blocks: u64,
    /// Likewise.
    pub bytes: u64,
}

impl<K: PartialEq> Groups<K> {
    /// Takes the keys and sizes of blocks in order of key, so that it needs no room for more than
    /// the `keep` groups that it returns. Of equal groups the earlier wins.
    pub fn of(sorted: impl IntoIterator<Item = (K, u64)>, keep: usize) -> Self {
        let mut all = Self { top: Vec::new(), blocks: 0, bytes: 0 };
        let mut sorted = sorted.into_iter().peekable();
        while let Some((key, bytes)) = sorted.next() {
            let mut group = Group { key, blocks: 1, bytes };
            while let Some((_, bytes)) = sorted.next_if(|(key, _)| *key == group.key) {
                (group.blocks, group.bytes) = (group.blocks + 1, group.bytes + bytes);
            }
            (all.blocks, all.bytes) = (all.blocks + group.blocks, all.bytes + group.bytes);
            let rank = all.top.partition_point(|kept| kept.bytes >= group.bytes);
            if rank < keep {
                all.top.truncate(keep - 1);
                all.top.insert(rank, group);
            }
        }
        all
    }
}

impl<K> Groups<K> {
    /// The blocks and bytes outside the first `rows` groups.
    pub fn rest(&self, rows: usize) -> (u64, u64) {
        let less = |(blocks, bytes), group: &Group<K>| (blocks - group.blocks, bytes - group.bytes);
        self.top.iter().take(rows).fold((self.blocks, self.bytes), less)
    }

    /// Writes a table of the first `rows` groups and the rest, each row behind a line feed.
    pub fn write_table<D: fmt::Display>(
        &self,
        f: &mut fmt::Formatter<'_>,
        rows: usize,
        name: impl Fn(&K) -> D,
    ) -> fmt::Result {
        let mut row = |blocks: u64, bytes: u64, name: &dyn fmt::Display| {
            let share = bytes as f64 * 100.0 / self.bytes.max(1) as f64;
            let size = alloc::format!("{}", ByteSize(bytes));
            let noun = if blocks == 1 { "block " } else { "blocks" };
            write!(f, "\n{size:>13} {share:>5.1}% {blocks:>7} {noun}  {name}")
        };
        for group in self.top.iter().take(rows) {
            row(group.blocks, group.bytes, &name(&group.key))?;
        }
        match self.rest(rows) {
            (0, _) => Ok(()),
            (blocks, bytes) => row(blocks, bytes, &"all others"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_sums_are_kept_and_all_are_counted() {
        let groups = Groups::of([('a', 1), ('b', 4), ('b', 4), ('c', 5), ('d', 9), ('e', 8)], 2);
        let top = groups.top.iter().map(|group| (group.key, group.blocks, group.bytes));
        assert_eq!(top.collect::<Vec<_>>(), [('d', 1, 9), ('b', 2, 8)]);
        assert_eq!((groups.rest(0), groups.rest(2)), ((6, 31), (3, 14)));
    }
}
