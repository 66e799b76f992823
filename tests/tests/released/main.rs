//! The API of every release, pinned. These files may only be added to: a change that needs an edit
//! here breaks somebody's program.
//!
//! Most functions here are never called. They pass by compiling, and their type parameters carry
//! the released bounds, so a tighter bound fails too. `own_backend` runs. Items that are hidden
//! from the documentation are no part of the API.

#![allow(dead_code, clippy::type_complexity)]
#![allow(clippy::extra_unused_lifetimes, clippy::extra_unused_type_parameters)]

/// Compiles only if the type has all the traits. `for T,` lets them name the caller's `T`.
macro_rules! implements {
    (for $param:ident, $type:ty: $($trait:path),+) => {{
        fn check<$param, Checked: $($trait +)+>() {}
        check::<$param, $type>();
    }};
    ($type:ty: $($trait:path),+) => {{
        fn check<Checked: $($trait +)+>() {}
        check::<$type>();
    }};
}

/// Compiles only if the type has a public field of exactly this type.
macro_rules! field {
    ($owner:ty, $name:tt: $type:ty) => {
        let _: fn(&$owner) -> *const $type = |owner| &raw const owner.$name;
    };
}

mod backend;
mod cuda;
mod facts;
mod mock;
mod own_backend;
mod runtime;
mod second;
mod transfers;
mod values;

mod prelude {
    pub use std::any::Any;
    pub use std::borrow::Cow;
    pub use std::error::Error as StdError;
    pub use std::fmt::{Debug, Display};
    pub use std::hash::Hash;
    pub use std::ops::{Deref, DerefMut, RangeBounds};
    pub use std::panic::{RefUnwindSafe, UnwindSafe};
    pub use std::path::PathBuf;
    pub use std::ptr::NonNull;
    pub use std::str::FromStr;
    pub use std::sync::Arc;
    pub use std::time::Duration;

    pub use tightfit::backend::*;
    pub use tightfit::*;

    /// The auto traits of a handle.
    pub trait Shared: Send + Sync + Unpin {}
    impl<T: Send + Sync + Unpin> Shared for T {}

    /// All five auto traits.
    pub trait Plain: Shared + UnwindSafe + RefUnwindSafe {}
    impl<T: Shared + UnwindSafe + RefUnwindSafe> Plain for T {}
}
