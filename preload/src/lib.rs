//! Answers the CUDA driver's allocation calls from tightfit's pool.

#![cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]

mod nvtx;
mod profile;
