//! The rows that tags add to a log. A tag stands for the site of its blocks. While it sleeps they take
//! no device memory, so they are read as freed then, and as allocated again at the wake.

use std::collections::BTreeMap;

use crate::trace::build::{Builder, Event};
use crate::trace::sites::{Frame, Sites};
use crate::trace::{Limits, Site, SiteId};

/// A runtime has far fewer.
const MAX_TAGS: usize = 1000;

#[derive(Default)]
pub struct Tags {
    sites: Sites,
    by_name: BTreeMap<String, Option<SiteId>>,
    /// The block that a `tag` row has just named.
    next: Option<(u64, Option<SiteId>)>,
    /// By address.
    asleep: BTreeMap<u64, Event>,
    /// How many blocks all sleeps and wakes have looked at.
    work: usize,
}

impl Tags {
    fn site(&mut self, name: Option<&str>) -> Result<Option<SiteId>, String> {
        let Some(name) = name else { return Ok(None) };
        if !self.by_name.contains_key(name) {
            if self.by_name.len() == MAX_TAGS {
                return Err(format!("the job has more than {MAX_TAGS} tags"));
            }
            let site = self.sites.of_stack(vec![Frame::note(name)]);
            self.by_name.insert(name.into(), site);
        }
        Ok(self.by_name[name])
    }

    pub fn name_next(&mut self, pointer: u64, name: Option<&str>) -> Result<(), String> {
        self.site(name).map(|site| self.next = Some((pointer, site)))
    }

    pub fn allocate(&mut self, builder: &mut Builder, event: Event) -> Result<(), String> {
        let site = self.next.take().filter(|next| next.0 == event.pointer).and_then(|next| next.1);
        builder.allocate(Event { site, ..event })
    }

    pub fn free(&mut self, builder: &mut Builder, event: Event) -> Result<(), String> {
        self.asleep.remove(&event.pointer).map_or_else(|| builder.free(event), |_| Ok(()))
    }

    fn spend(&mut self, blocks: usize, limits: Limits) -> Result<(), String> {
        self.work += blocks;
        limits.check_count(self.work, "blocks in its sleeps and wakes")
    }

    pub fn sleep(
        &mut self,
        builder: &mut Builder,
        name: Option<&str>,
        (line, limits): (u32, Limits),
    ) -> Result<(), String> {
        let (site, (live, looked_at)) = (self.site(name)?, builder.live());
        self.spend(looked_at, limits)?;
        live.into_iter().filter(|block| block.site == site).try_for_each(|block| {
            self.asleep.insert(block.pointer, block);
            builder.free(Event { line, ..block })
        })
    }

    pub fn wake(
        &mut self,
        builder: &mut Builder,
        name: Option<&str>,
        (line, limits): (u32, Limits),
    ) -> Result<(), String> {
        let site = self.site(name)?;
        self.spend(self.asleep.len(), limits)?;
        let (woken, rest) =
            std::mem::take(&mut self.asleep).into_iter().partition(|b| b.1.site == site);
        self.asleep = rest;
        BTreeMap::into_values(woken).try_for_each(|block| builder.allocate(Event { line, ..block }))
    }

    pub fn finish(self) -> Vec<Site> {
        self.sites.finish()
    }
}
