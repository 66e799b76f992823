//! Releases memory that nobody owns any more, once the device is done with it.

use alloc::sync::Weak;
use alloc::vec::Vec;
#[cfg(feature = "std")]
use core::time::Duration;

use super::timeline::Fence;
use crate::base::background::{Job, retry};

/// The last act of a pool: releases its memory once all work and graphs are done with it. If that
/// moment cannot be seen, the memory is leaked, which is safe.
pub(crate) struct DeferredRelease {
    pub fences: Vec<Fence>,
    pub graphs: Vec<Weak<()>>,
    pub release: Job,
}

impl DeferredRelease {
    fn has_graph(&self) -> bool {
        self.graphs.iter().any(|graph| graph.strong_count() > 0)
    }

    /// With std, a drop never waits for a stream: a thread does.
    pub fn run(self) {
        #[cfg(feature = "std")]
        if !crate::base::sync::IS_MODEL {
            // Work that is all but done should not leave a thread to race the end of the process.
            if let Some(rest) = self.release_within(Duration::from_millis(2)) {
                let release = move || drop(rest.release_within(Duration::MAX));
                crate::base::sync::spawn("tightfit-release", release);
            }
            return;
        }
        if self.fences.iter().all(|fence| retry(|| fence.synchronize()).is_ok())
            && !self.has_graph()
        {
            (self.release)();
        }
    }

    /// Returns itself if the time ran out first.
    #[cfg(feature = "std")]
    fn release_within(self, timeout: Duration) -> Option<Self> {
        let deadline = crate::base::wait::Deadline::after(timeout);
        let mut pause = Duration::from_micros(50);
        loop {
            let mut polls = self.fences.iter().map(|fence| retry(|| fence.poll()));
            if polls.try_fold(!self.has_graph(), |all, done| done.map(|done| all && done)).ok()? {
                (self.release)();
                return None;
            }
            if deadline.remaining().is_zero() {
                return Some(self);
            }
            std::thread::sleep(pause);
            pause = Duration::from_millis(100).min(pause * 2);
        }
    }
}
