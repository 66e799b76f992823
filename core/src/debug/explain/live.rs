//! Explains a runtime from the blocks that are live in it. Nothing is recorded for this beforehand, so
//! it costs an allocation nothing.

use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;

use super::{Evidence, Groups, Growth, Shortage, Verdict, survivors};
use crate::base::addr::ByteSize;
use crate::base::error::OutOfMemory;
use crate::base::report::{Allocation, Site};
use crate::pool::{Pool, Stats};

/// Groups in a table, and in an error.
const ROWS: usize = 10;
const BRIEF_ROWS: usize = 3;

/// What the blocks of a group have in common.
#[derive(Clone, Debug, PartialEq)]
enum Key {
    Site(Site),
    Size(u64),
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Site(site) => site.fmt(f),
            Self::Size(size) => write!(f, "{} each", ByteSize(*size)),
        }
    }
}

/// A verdict on a runtime's memory. It displays as a report, with the figures and with the live blocks
/// by [site](crate::RuntimeBuilder::sites) or else by size.
#[derive(Clone, Debug)]
pub struct Explanation {
    evidence: Evidence,
    /// What the failure itself advises, where fragmentation is the cause.
    advice: Option<String>,
    stats: Stats,
    live: Groups<Key>,
    /// The blocks that the growth consists of.
    kept: Option<Groups<Key>>,
    /// The figures of each tag that holds anything.
    tags: Vec<(Arc<str>, Stats)>,
}

fn group<'a>(sorted: impl Iterator<Item = &'a Allocation>) -> Groups<Key> {
    let keyed = |block: &Allocation| {
        let size = block.requested_size;
        (block.site.clone().map_or(Key::Size(size), Key::Site), size)
    };
    Groups::of(sorted.map(keyed), ROWS)
}

impl Explanation {
    pub(crate) fn of(
        pool: &Pool,
        mut blocks: Vec<Allocation>,
        failure: Option<&OutOfMemory>,
    ) -> Self {
        let stats = pool.stats();
        blocks.sort_unstable_by_key(|block| block.id);
        let (growth, ids) = survivors::growth(&blocks, &stats).unzip();
        blocks
            .sort_unstable_by(|a, b| (&a.site, a.requested_size).cmp(&(&b.site, b.requested_size)));
        let kept = ids.map(|ids| group(blocks.iter().filter(|block| ids.contains(&block.id))));
        let live = group(blocks.iter());
        // This leaves out a quarantine, which is emptied before memory runs out.
        let (shortage, pending) = (failure.map(Shortage::from), pool.deferred());
        let evidence =
            Evidence { shortage, growth, live: live.bytes, pending, ..Evidence::default() };
        let advice =
            failure.filter(|_| evidence.verdict() == Verdict::Fragmented).map(OutOfMemory::advice);
        let tags =
            pool.tags().filter_map(|(id, tag)| Some((tag.name.clone()?, pool.tag_stats(id))));
        let tags = tags.filter(|(_, stats)| stats.in_use + stats.reserved > 0).collect();
        Self { evidence, advice, stats, live, kept, tags }
    }

    /// What is wrong, if anything.
    pub fn verdict(&self) -> Verdict {
        self.evidence.verdict()
    }

    /// Sentences to follow the figures of an error.
    pub(crate) fn brief(&self) -> String {
        let mut text = String::new();
        if let Some(growth) = self.evidence.growth.filter(|_| self.verdict() == Verdict::Leak) {
            let (from, to) = (ByteSize(growth.from), ByteSize(growth.to));
            text += &format!(". Memory has grown like a leak, from {from} to {to}");
        }
        for (rank, group) in self.live.top.iter().take(BRIEF_ROWS).enumerate() {
            let lead = if rank == 0 { ". Most is held by: " } else { "; " };
            text += &match (&group.key, group.blocks, ByteSize(group.bytes)) {
                (Key::Site(site), _, bytes) => format!("{lead}{bytes} from {site}"),
                (Key::Size(_), 1, bytes) => format!("{lead}1 block of {bytes}"),
                (Key::Size(size), count, _) => {
                    format!("{lead}{count} blocks of {}", ByteSize(*size))
                }
            };
        }
        text
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let advice = self.advice.clone().unwrap_or_else(|| self.evidence.advice());
        let (headline, figures) = (self.evidence.headline(), self.evidence.figures());
        write!(f, "{headline}.\n{figures} {advice}.\n\n{}", self.stats)?;
        for (index, (name, stats)) in self.tags.iter().enumerate() {
            let lead = if index == 0 { "\n\nBy tag:" } else { "" };
            let (in_use, reserved) = (ByteSize(stats.in_use), ByteSize(stats.reserved));
            let state = if stats.asleep > 0 { ", asleep" } else { "" };
            write!(f, "{lead}\n  {name}: {in_use} in use, {reserved} reserved{state}")?;
        }
        let kept = self.kept.iter().map(|kept| (Growth::TITLE, kept));
        for (title, groups) in [("Live now", &self.live)].into_iter().chain(kept) {
            if groups.blocks > 0 {
                write!(f, "\n\n{title}:")?;
                groups.write_table(f, ROWS, Key::clone)?;
            }
        }
        Ok(())
    }
}
