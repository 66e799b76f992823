//! Tags. Each has a shard, so that its pages hold nothing else, and a gate. The memory without a tag
//! counts as one more, which has all the other shards.

use alloc::boxed::Box;
use alloc::format;
use alloc::sync::Arc;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use super::{Pool, Shard};
use crate::base::error::{Error, Result};
use crate::base::sync::Lock;
use crate::order::gate::{Gate, Pass};

pub(super) const MAX_TAGS: usize = 48;
const MAX_NAME: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct TagId(pub u8);

impl TagId {
    pub const NONE: Self = Self(0);
}

#[derive(Default)]
pub(crate) struct TagState {
    pub name: Option<Arc<str>>,
    pub gate: Gate,
    pub counters: spin::mutex::SpinMutex<super::Counters>,
    is_cold: AtomicBool,
}

impl TagState {
    pub fn is_cold(&self) -> bool {
        self.is_cold.load(Relaxed)
    }

    pub fn set_cold(&self, is_cold: bool) {
        self.is_cold.store(is_cold, Relaxed);
    }

    /// A future does not wait for a rebalance, but is polled again.
    pub fn enter(&self) -> Result<Pass<'_>> {
        let declines = || crate::base::task::declines_until(core::time::Duration::MAX);
        self.gate.enter_unless(declines).ok_or_else(|| self.asleep())
    }

    pub fn check_awake(&self) -> Result<()> {
        if self.gate.is_asleep() { Err(self.asleep()) } else { Ok(()) }
    }

    fn asleep(&self) -> Error {
        Error::Asleep { tag: self.name.as_deref().map(Box::from) }
    }
}

pub(super) struct Tags {
    untagged: TagState,
    named: [spin::Once<Box<TagState>>; MAX_TAGS],
    making: Lock<()>,
}

impl Default for Tags {
    fn default() -> Self {
        let named = core::array::from_fn(|_| spin::Once::new());
        Self { untagged: TagState::default(), named, making: Lock::default() }
    }
}

/// A name must stand as it is in a trace, a table and a setting.
pub(crate) fn check_name(name: &str) -> Result<()> {
    let is_plain = |c: char| c.is_alphanumeric() || "_-.:/".contains(c);
    if (1..=MAX_NAME).contains(&name.len()) && name.chars().all(is_plain) {
        return Ok(());
    }
    let shown: alloc::string::String = name.chars().take(MAX_NAME + 1).collect();
    let why = format!("{shown:?} cannot name a tag: use 1 to {MAX_NAME} letters, digits or _-.:/");
    Err(Error::BadSetting(why.into()))
}

impl Pool {
    /// The memory without a tag comes first.
    pub fn tags(&self) -> impl Iterator<Item = (TagId, &TagState)> {
        let named = self.tags.named.iter().map_while(|slot| Some(&**slot.get()?));
        (0..).map(TagId).zip([&self.tags.untagged].into_iter().chain(named))
    }

    pub fn tag(&self, tag: TagId) -> &TagState {
        let named = self.tags.named.get(usize::from(tag.0).wrapping_sub(1));
        named.and_then(spin::Once::get).map_or(&self.tags.untagged, |state| state)
    }

    pub fn find_tag(&self, name: &str) -> Option<TagId> {
        self.tags().find(|(_, state)| state.name.as_deref() == Some(name)).map(|(tag, _)| tag)
    }

    /// Finds or makes one.
    pub fn open_tag(&self, name: &str) -> Result<TagId> {
        check_name(name)?;
        self.need_pages("a tag")?;
        self.tags.making.with(|()| self.find_tag(name).map_or_else(|| self.add_tag(name), Ok))
    }

    fn add_tag(&self, name: &str) -> Result<TagId> {
        let (tag, name) = (TagId(self.tags().count() as u8), Some(Arc::from(name)));
        let why = || format!("a runtime has at most {MAX_TAGS} tags");
        let slot = self.tags.named.get(usize::from(tag.0) - 1);
        let slot = slot.ok_or_else(|| Error::Unsupported(why().into()))?;
        self.shards.add_tagged(tag, Shard::new(&self.config, tag, name.clone()));
        slot.call_once(|| Box::new(TagState { name, ..TagState::default() }));
        Ok(tag)
    }

    pub(super) fn need_pages(&self, what: &str) -> Result<()> {
        let why = || format!("{what} needs the allocator best-fit, with virtual memory");
        if self.config.paged { Ok(()) } else { Err(Error::Unsupported(why().into())) }
    }
}
