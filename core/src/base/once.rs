//! Values that are made once, however many threads ask at the same time.

use alloc::sync::Arc;
use core::any::{Any, TypeId};

use hashbrown::HashMap;

use crate::base::mutex::Mutex;
use crate::base::sync::Lock;

/// The value, and a mutex that the thread which is making it holds.
type Entry = (Option<Arc<dyn Any + Send + Sync>>, Arc<Mutex<()>>);

/// A key is a type, and which of its values.
pub(crate) struct OnceMap(Lock<HashMap<(TypeId, usize), Entry>>);

impl OnceMap {
    pub fn new() -> Self {
        Self(Lock::default())
    }

    /// If `make` fails or panics, the next thread tries.
    pub fn get_or_make<T: Any + Send + Sync, E>(
        &self,
        index: usize,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<Arc<T>, E> {
        let (key, vacant) = ((TypeId::of::<T>(), index), || (None, Arc::new(Mutex::new(()))));
        let find = || self.0.with(|map| map.get(&key)?.0.clone())?.downcast().ok();
        if let Some(value) = find() {
            return Ok(value);
        }
        let making = self.0.with(|map| map.entry(key).or_insert_with(vacant).1.clone());
        making.with(|()| {
            let value = find().map_or_else(|| make().map(Arc::new), Ok)?;
            self.0.with(|map| map.insert(key, (Some(value.clone()), making.clone())));
            Ok(value)
        })
    }
}
