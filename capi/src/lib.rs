//! libtightfit: the functions of `include/tightfit.h`, on the process's registry. It holds no policy.
//!
//! The header states each function's contract, which is also what makes a call safe: a pointer is null
//! or valid for its type. The Rust items serve tightfit's own bindings, and may change.

mod blocks;
mod device;
#[doc(hidden)]
pub mod gpu;
mod growable;
#[doc(hidden)]
pub mod status;
#[doc(hidden)]
pub mod tags;
