//! The end of a pool: everything that it holds becomes a chore, for when nothing uses it any more.

use alloc::boxed::Box;

use super::lanes::Role;
use super::release::Chore;
use super::{Pool, State};
use crate::base::background::retry;
use crate::order::release::DeferredRelease;

impl State {
    fn teardown(&mut self, pool: &Pool) -> Option<DeferredRelease> {
        self.views.clear(&self.pages, &mut self.chores);
        self.chores.extend(self.pages.all().flat_map(Chore::for_page));
        self.chores.extend(self.pages.ranges.iter().copied().map(Chore::Unreserve));
        if self.lost.is_some() || self.chores.is_empty() {
            return None;
        }
        let kept = self.lanes.iter().flat_map(|lane| match &lane.role {
            Role::Private { keepers, .. } => keepers.as_slice(),
            _ => &[],
        });
        let used = self.deferred.iter().flat_map(|entry| &entry.users.graphs).map(|g| &g.alive);
        let graphs = kept.chain(used).cloned().collect();
        let chores = core::mem::take(&mut self.chores);
        let (device, regions, pooled) =
            (pool.device.clone(), pool.regions.clone(), pool.pooled.clone());
        let run = move |chore: &Chore| match (&pooled, *chore) {
            // SAFETY: by the contract of queueing a chore.
            (Some(pooled), Chore::ReleaseRegion { home, size }) => unsafe {
                pooled.free_idle(home.start, size)
            },
            _ => chore.run(&*device, &regions),
        };
        // Nobody is left to tell of an error, and after one the rest stays where it is.
        let run = move || _ = chores.iter().try_for_each(|chore| retry(|| Ok(run(chore)?)));
        Some(DeferredRelease { fences: self.all_fences(), graphs, release: Box::new(run) })
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if !self.device.is_inherited()
            && let Some(release) = self.state.with(|state| state.teardown(self))
        {
            release.run();
        }
    }
}
