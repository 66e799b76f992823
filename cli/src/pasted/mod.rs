//! `tightfit explain` on the text of an error: the verdict that its few figures allow.
//!
//! The rules are those for a recorded job. But an error shows one moment and no blocks, so it is never
//! called a leak, and nothing can be run on it.

mod json;
mod words;

use tightfit::explain::{Evidence, Groups, Shortage, Verdict};
use tightfit::{gib, mib};

use crate::analysis::margin;
use crate::trace::{Message, Speaker};

/// PyTorch rounds a request up by at most this much before it asks the driver.
const ROUNDING: u64 = mib(20);
/// More than a CUDA context and its libraries usually take.
const CONTEXT: u64 = mib(1536);
/// Stands in for the device's size where the error gives none.
const NO_GPU_HAS: u64 = gib(1024);
/// How many groups a report keeps.
const GROUPS: usize = 100;

/// Why the figures settle nothing.
#[derive(Clone, Copy)]
enum Doubt {
    /// Too few are given.
    Silent,
    /// The driver had room for the request.
    DriverHadRoom,
    /// The blocks alone leave room, and who has the rest is not said.
    Unaccounted,
    /// The user's limit makes room.
    LimitHasRoom,
}

pub struct Diagnosis {
    message: Message,
    limit: Option<u64>,
    /// All that the job could have.
    capacity: Option<u64>,
    verdict: Result<Verdict, Doubt>,
}

impl Message {
    /// In the allocator's hands, in use or not.
    fn reserved(&self) -> Option<u64> {
        Some(self.live? + self.cached? + self.private)
    }

    /// The most that the job could have had with the device to itself.
    fn ceiling(&self) -> Option<u64> {
        self.total.into_iter().chain(self.cap).min()
    }

    /// What it could have in fact.
    fn capacity(&self) -> Result<u64, Doubt> {
        let (requested, ceiling) = (self.requested.unwrap_or(0), self.ceiling());
        let (live, ceiling) = self.live.zip(ceiling).ok_or(Doubt::Silent)?;
        let held = self.reserved().unwrap_or(live);
        let is_under_cap = |extra| self.cap.is_none_or(|cap| held + requested + extra <= cap);
        match (self.reserved(), self.device_free) {
            (None, _) if live + requested > ceiling => Ok(ceiling),
            (_, Some(free)) if free >= requested + ROUNDING && is_under_cap(ROUNDING) => {
                Err(Doubt::DriverHadRoom)
            }
            // The rest is no more than the context takes.
            (None, Some(free)) if live + free + CONTEXT.min(ceiling / 10) >= ceiling => {
                Ok(ceiling.min(live + free))
            }
            (None, _) => Err(Doubt::Unaccounted),
            // It would have grown, had the driver let it.
            _ if self.speaker == Speaker::Xla => Ok(if is_under_cap(0) { held } else { ceiling }),
            (_, free) => Ok(ceiling.min(held + free.ok_or(Doubt::Silent)?)),
        }
    }

    fn judge(&self, limit: Option<u64>) -> Result<Verdict, Doubt> {
        let largest = self.requested.max(self.computation);
        let ceiling = limit.or(self.ceiling()).unwrap_or(NO_GPU_HAS);
        if largest > Some(ceiling) {
            return Ok(Verdict::NeverFits);
        }
        let (requested, live) = (self.requested.unwrap_or(0), self.live.ok_or(Doubt::Silent)?);
        let (own, live) = (self.capacity(), live + self.private);
        let capacity = match limit {
            Some(limit) if live + requested > limit => limit,
            Some(limit) if limit > own? => return Err(Doubt::LimitHasRoom),
            _ => limit.map_or(own, Ok)?,
        };
        let left_in_driver = self.device_free.filter(|_| limit.is_none() && self.cap.is_none());
        let shortage = Shortage {
            requested,
            capacity,
            is_capacity_known: true,
            margin: margin(capacity, requested, left_in_driver),
            live,
            pending: 0,
            private: 0,
            largest_free_block: self.largest_free,
            ruling: None,
        };
        match (Evidence { shortage: Some(shortage), ..Evidence::default() }).verdict() {
            // The device is large enough, but others have it.
            Verdict::NeverFits => Ok(Verdict::Full),
            Verdict::Fragmented if self.requested.is_none() => Err(Doubt::Silent),
            verdict => Ok(verdict),
        }
    }
}

impl Diagnosis {
    pub fn of(message: Message, limit: Option<u64>) -> Self {
        let capacity = limit.or(message.capacity().ok());
        Self { verdict: message.judge(limit), message, limit, capacity }
    }

    pub fn warnings(&self) -> &[String] {
        &self.message.warnings
    }

    /// The live blocks by size, if the error lists them.
    pub fn groups(&self) -> Groups<u64> {
        let blocks = &self.message.blocks;
        let mut groups =
            Groups::of(blocks.iter().map(|(size, count)| (*size, size * count)), GROUPS);
        groups.top.iter_mut().for_each(|group| group.blocks = blocks[&group.key]);
        // The list may have been shortened.
        groups.bytes = groups.bytes.max(self.message.live.unwrap_or(0));
        groups.blocks = blocks.values().sum();
        groups
    }

    /// How the device was divided, as far as the error tells.
    pub fn shares(&self) -> Vec<(&'static str, u64)> {
        let Message { live, private, cached, others, device_free, .. } = self.message;
        let parts = [
            ("live blocks", live),
            ("idle in private pools", Some(private)),
            ("free in the allocator", cached),
            ("other processes", others),
            ("held elsewhere", self.elsewhere()),
            ("free in the driver", device_free),
        ];
        parts
            .into_iter()
            .filter_map(|(name, bytes)| Some((name, bytes.filter(|b| *b > 0)?)))
            .collect()
    }

    /// What the device lacks, beyond all that the error accounts for.
    fn elsewhere(&self) -> Option<u64> {
        let message = &self.message;
        let held = message.reserved().or(message.live)?;
        match message.speaker {
            Speaker::Xla => Some(message.cap?.saturating_sub(message.capacity().ok()?)),
            _ => message
                .total?
                .checked_sub(held + message.device_free? + message.others.unwrap_or(0)),
        }
    }
}
