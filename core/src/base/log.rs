//! The only switch for defmt logging. Never log under a lock.
//!
//! Logging is active on bare metal alone: on a host, defmt's macros would not link without a
//! logger, and a feature that one crate turns on must not break another's build.

#[cfg(all(feature = "defmt", target_os = "none"))]
macro_rules! debug {
    ($($arg:tt)*) => { defmt::debug!($($arg)*) };
}

#[cfg(not(all(feature = "defmt", target_os = "none")))]
macro_rules! debug {
    ($text:literal $(, $value:expr)* $(,)?) => {{ $(let _ = &$value;)* }};
}

pub(crate) use debug;

/// Tells whoever runs the program: on standard error, or in the defmt log.
pub(crate) fn print_error(message: &impl core::fmt::Display) {
    #[cfg(feature = "std")]
    {
        // Not `eprintln!`, which panics on a closed pipe and which a passing test would swallow.
        use std::io::Write;
        let _ = std::io::stderr().write_all(alloc::format!("tightfit: {message}\n").as_bytes());
    }
    #[cfg(all(feature = "defmt", target_os = "none"))]
    defmt::error!("{}", defmt::Display2Format(message));
    let _ = message;
}
