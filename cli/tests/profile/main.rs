//! The profile of `tightfit run`, the sites that it gives to guards, and what it tells a sanitizer,
//! with real programs on the stand-in driver. Those in C++ and Python run with
//! `cargo test --test profile -- --include-ignored`, and need no GPU.

#![cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]

mod native;
mod python;
mod sanitizer;
mod support;
mod survival;
