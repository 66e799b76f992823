//! Takes the calling thread's stack, and knows it when it comes again. A known stack costs its walk
//! and one look-up. Libraries, offsets and Python's names are worked out only for a new one.

use std::sync::Arc;

use hashbrown::HashMap;

use super::loaded::{Changes, Loaded};
use super::python::{Call, Python};
use super::stack::{Frame, Library};
use super::unwind::Unwinder;

/// The table starts afresh once its keys have this many words, as when code is made without end.
const MAX_WORDS: usize = 8 << 20;

/// A frame, in terms that outlast the process.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Place {
    /// With the address that the call has in the library's file.
    Code(Arc<Library>, u64),
    Python(Frame),
}

/// What has been worked out for a stack.
#[derive(Default)]
pub struct Notes {
    /// In the recording.
    pub number: Option<u64>,
    pub site: Option<Option<String>>,
}

#[derive(Default)]
pub struct Tracer {
    changes: Changes,
    loaded: Vec<Loaded>,
    unwinder: Unwinder,
    /// Of the latest stack. The key is its native addresses, a 0, and two words for each call.
    calls: Vec<Call>,
    key: Vec<u64>,
    known: HashMap<Vec<u64>, Notes>,
    words: usize,
}

fn holder(loaded: &[Loaded], address: u64) -> Option<&Loaded> {
    let next = loaded.partition_point(|loaded| loaded.addresses.end <= address);
    loaded.get(next).filter(|loaded| loaded.addresses.contains(&address))
}

/// Leaves out this library's own frames, and code that was compiled at run time.
fn native_places(loaded: &[Loaded], addresses: &[u64]) -> impl Iterator<Item = Place> {
    let own = holder as *const () as u64;
    addresses.iter().filter_map(move |address| {
        let at =
            holder(loaded, *address).filter(|at| at.is_program || !at.addresses.contains(&own))?;
        Some(Place::Code(at.library().clone(), address.wrapping_sub(at.bias)))
    })
}

impl Tracer {
    fn catch_up(&mut self) {
        let changes = Changes::now();
        // Another library may have the addresses of one that was unloaded.
        if changes.unloads != self.changes.unloads || self.words > MAX_WORDS {
            (self.known, self.words) = Default::default();
        }
        if std::mem::replace(&mut self.changes, changes) != changes {
            self.loaded = Loaded::all();
            self.unwinder.learn(&self.loaded);
        }
    }

    /// The notes on the calling thread's stack, and a way to get its frames from the inside out.
    /// Python's frames take the place of the interpreter's, and of all that lies outside it.
    pub fn trace(
        &mut self,
        python: Option<&'static Python>,
    ) -> (&mut Notes, impl FnOnce() -> Vec<Place>) {
        self.catch_up();
        let Self { loaded, unwinder, calls, key, known, words, .. } = self;
        calls.clear();
        python.inspect(|python| python.walk(calls));
        let python = python.filter(|_| !calls.is_empty());
        let interpreter = python.and_then(|python| holder(loaded, python.address()));
        key.clear();
        unwinder.walk(interpreter.map_or(&(0..0), |loaded| &loaded.addresses), key);
        let native = key.len();
        key.push(0);
        if let Some(python) = python {
            // SAFETY: the calls have just been taken.
            calls.iter().for_each(|call| key.extend(unsafe { python.key(*call) }));
        }
        let notes = known.entry_ref(&key[..]).or_insert_with(|| {
            *words += key.len();
            Notes::default()
        });
        let places = move || {
            // SAFETY: this borrows the tracer, whose lock no thread holds on its way back to Python.
            let frames = calls.iter().filter_map(|call| unsafe { python?.describe(*call) });
            // These come first, to be done with the interpreter's memory soon.
            let frames: Vec<_> = frames.map(Place::Python).collect();
            native_places(loaded, &key[..native]).chain(frames).collect()
        };
        (notes, places)
    }
}
