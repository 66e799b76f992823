//! Values that are made once, however many threads ask at the same time.

use alloc::sync::Arc;
use core::any::{Any, TypeId};
use core::task::Poll;

use hashbrown::HashMap;

use crate::base::sync::Lock;
use crate::base::wait::{self, Waiters};

/// A type, and which of its values.
type Key = (TypeId, usize);
type Shared = Arc<dyn Any + Send + Sync>;

#[derive(Default)]
struct Entries {
    /// `None` while some thread is making the value.
    values: HashMap<Key, Option<Shared>>,
    waiters: Waiters,
}

pub(crate) struct OnceMap(Lock<Entries>);

/// Ends one thread's attempt, also when it fails or panics, so that the next can try.
struct Attempt<'a> {
    map: &'a OnceMap,
    key: Key,
    made: Option<Shared>,
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        let waiters = self.map.0.with(|entries| {
            match self.made.take() {
                Some(value) => entries.values.insert(self.key, Some(value)),
                None => entries.values.remove(&self.key),
            };
            entries.waiters.take()
        });
        waiters.wake();
    }
}

impl OnceMap {
    pub fn new() -> Self {
        Self(Lock::new(Entries::default()))
    }

    pub fn get_or_make<T: Any + Send + Sync, E>(
        &self,
        index: usize,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<Arc<T>, E> {
        let key = (TypeId::of::<T>(), index);
        let found = wait::block_on(|waker| {
            self.0.with(|entries| match entries.values.get(&key) {
                Some(Some(value)) => Poll::Ready(Some(value.clone())),
                Some(None) => {
                    entries.waiters.register(waker);
                    Poll::Pending
                }
                None => Poll::Ready(entries.values.insert(key, None).flatten()),
            })
        });
        if let Some(value) = found.and_then(|value| value.downcast().ok()) {
            return Ok(value);
        }
        let mut attempt = Attempt { map: self, key, made: None };
        let value = Arc::new(make()?);
        attempt.made = Some(value.clone());
        Ok(value)
    }
}
