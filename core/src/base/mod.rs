//! What every other folder uses: sizes, shapes, errors and reports, locks, waiting and logging.
//! Nothing here knows of a device.

pub(crate) mod addr;
pub(crate) mod background;
pub(crate) mod error;
pub(crate) mod log;
pub(crate) mod mutex;
pub(crate) mod once;
pub(crate) mod rejected;
pub(crate) mod report;
pub(crate) mod shape;
pub(crate) mod sync;
pub(crate) mod tally;
pub(crate) mod task;
pub(crate) mod text;
pub(crate) mod wait;

/// Keeps other crates from implementing a trait, so that it can grow.
pub trait Sealed {}

/// Runs its closure when it is dropped, also after an early return or a panic.
pub(crate) struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// Implements `Debug` for a type that shows only its name.
macro_rules! opaque_debug {
    ($name:ident $(<$($parameter:tt),+>)?) => {
        impl$(<$($parameter),+>)? core::fmt::Debug for $name$(<$($parameter),+>)? {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
}

pub(crate) use opaque_debug;
