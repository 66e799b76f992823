//! The tests that every tightfit backend must pass. Name the capabilities that yours has, and an
//! expression that opens a device:
//!
//! ```
//! # use tightfit::mock::Device as MyDevice;
//! tightfit_conformance::suite!(my_backend, [memory, streams, virtual_memory], MyDevice::new());
//! ```
//!
//! That makes a module `my_backend` of `#[test]` functions. Attributes before the name, such as
//! `#[ignore = "needs a GPU"]`, go on each test. A group fails on a device that lacks its capability.
//! The fourth is `host_pages`.
//!
//! Most cases that use a runtime run for every allocator kind, with and without guards and poison.
//! None reads the variable `TIGHTFIT`.
//!
//! The device must be `Clone`, with clones being the same device. Each test opens its own, and uses
//! at most 256 granules and 512 MiB of it.

#[doc(hidden)]
pub mod host_pages;
#[doc(hidden)]
pub mod memory;
#[doc(hidden)]
pub mod streams;
mod support;
#[doc(hidden)]
pub mod virtual_memory;

/// Declares the suite's tests for one backend. See the [crate's documentation](crate).
#[macro_export]
macro_rules! suite {
    ($(#[$attribute:meta])* $name:ident, [$($group:ident),+ $(,)?], $device:expr $(,)?) => {
        $crate::suite!(@module [$(#[$attribute])*] $name [$($group)+] $device);
    };
    (@module $attributes:tt $name:ident [$($group:ident)+] $device:expr) => {
        mod $name {
            #[allow(unused_imports)]
            use super::*;
            $($crate::suite!(@$group $attributes $device);)+
        }
    };
    (@memory $attributes:tt $device:expr) => {
        $crate::suite!(@tests memory $attributes $device;
            regions_are_aligned_and_keep_their_bytes
            more_than_the_device_has_is_out_of_memory
            buffers_round_trip_at_odd_lengths
            live_blocks_never_overlap
            bad_frees_are_errors
            sizes_and_statistics_hide_the_guards
            alignments_hold
            the_limit_holds_and_is_all_usable
            all_memory_returns_to_the_device
            threads_share_one_pool);
    };
    (@streams $attributes:tt $device:expr) => {
        $crate::suite!(@tests streams $attributes $device;
            an_event_follows_the_work_before_it
            a_wait_orders_two_streams
            host_copies_run_in_stream_order
            a_buffer_passes_from_stream_to_stream
            a_freed_block_is_not_reused_under_a_reader);
    };
    (@virtual_memory $attributes:tt $device:expr) => {
        $crate::suite!(@tests virtual_memory $attributes $device;
            a_page_is_the_same_at_every_address
            free_pages_move_and_live_data_stays);
    };
    (@host_pages $attributes:tt $device:expr) => {
        $crate::suite!(@tests host_pages $attributes $device;
            a_block_over_both_kinds_of_page_keeps_its_bytes);
    };
    (@tests $group:ident $attributes:tt $device:expr; $($test:ident)+) => {
        $($crate::suite!(@test $group $attributes $device; $test);)+
    };
    (@test $group:ident [$($attributes:tt)*] $device:expr; $test:ident) => {
        #[test]
        $($attributes)*
        fn $test() {
            $crate::$group::$test($device);
        }
    };
    (@$unknown:ident $attributes:tt $device:expr) => {
        ::core::compile_error!(::core::concat!(
            "there is no group `",
            ::core::stringify!($unknown),
            "`: use memory, streams, virtual_memory or host_pages"
        ));
    };
}
