//! Compiles the C cases, and runs each in a process of its own. The driver alone is the oracle for
//! those in `promises.c`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use crate::support::{Driver, kit, made, stand_in, succeeds};

fn compile(name: &str, sources: &[&str], options: &[&str]) -> PathBuf {
    made(name, |path| {
        let mut cc = Command::new("cc");
        cc.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/run"));
        cc.args(["-Wall", "-Wextra", "-Werror", "-L"]).arg(stand_in());
        succeeds(cc.args(sources).args(options).arg("-o").arg(path));
    })
}

fn cases() -> &'static Path {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    let build =
        || compile("cases", &["promises.c", "settings.c"], &["-pthread", "-rdynamic", "-lcuda"]);
    PROGRAM.get_or_init(|| kit().map_or_else(build, |kit| kit.join("cases")))
}

fn keeps_promise(driver: Driver, case: &str) {
    let (expected, _) = succeeds(driver.command(cases()).arg(case));
    // The second takes other ways through the pool, and the stand-in checks its own work too.
    for settings in ["", "guard,virtual_memory=off"] {
        let is_exempt = !settings.is_empty() && case == "stream_ordered_memory_outlives_a_reset";
        if !is_exempt {
            let (found, said) =
                succeeds(driver.run(&[]).arg(cases()).arg(case).env("TIGHTFIT", settings));
            assert_eq!(found, expected, "with {settings:?}");
            assert!(said.is_empty() || said.starts_with("tightfit: out of"), "{said}");
        }
    }
}

/// Each of `lines` starts a message of tightfit's, and there is no other.
fn says(driver: Driver, case: &str, settings: &str, lines: &[&str]) {
    let (_, said) = succeeds(driver.run(&[]).arg(cases()).arg(case).env("TIGHTFIT", settings));
    let messages: Vec<_> = said.split("tightfit: ").skip(1).collect();
    assert!(messages.len() == lines.len() && !said.contains("stand-in driver"), "{said}");
    assert!(messages.iter().zip(lines).all(|(message, line)| message.starts_with(line)), "{said}");
}

macro_rules! on_both {
    ($($case:ident $(($($argument:expr),+))? => $check:ident,)+) => {
        mod on_stand_in {$(
            #[test]
            fn $case() {
                super::$check(super::Driver::StandIn, stringify!($case) $($(, $argument)+)?);
            }
        )+}
        mod on_cuda {$(
            #[test]
            #[ignore = "needs a CUDA GPU"]
            fn $case() {
                super::$check(super::Driver::Real, stringify!($case) $($(, $argument)+)?);
            }
        )+}
    };
}

on_both! {
    bad_calls_get_the_drivers_codes => keeps_promise,
    a_free_waits_for_the_device => keeps_promise,
    rows_are_padded_as_the_driver_pads_them => keeps_promise,
    a_block_is_freed_on_any_stream => keeps_promise,
    a_free_on_another_contexts_stream_does_not_block => keeps_promise,
    a_destroyed_streams_work_is_still_waited_for => keeps_promise,
    each_thread_has_a_default_stream_of_its_own => keeps_promise,
    a_capture_gets_the_graphs_own_memory => keeps_promise,
    a_free_spoils_only_a_strict_capture => keeps_promise,
    other_memory_is_left_to_the_driver => keeps_promise,
    a_pointer_describes_its_block => keeps_promise,
    a_block_takes_synchronous_copies => keeps_promise,
    the_default_pool_has_figures_and_is_trimmed => keeps_promise,
    freed_memory_counts_as_free => keeps_promise,
    the_end_of_a_context_frees_everything => keeps_promise,
    a_green_context_keeps_the_primary_one => keeps_promise,
    a_stream_is_destroyed_during_its_capture => keeps_promise,
    stream_ordered_memory_outlives_a_reset => keeps_promise,
    a_forked_child_gets_nothing_and_harms_nothing => keeps_promise,
    blocks_are_freed_during_exit => keeps_promise,
    every_lookup_comes_to_the_pool => keeps_promise,

    the_limit_is_the_size_of_the_device("limit=256MiB", &["out of"]) => says,
    a_full_pool_waits_for_unfinished_frees("limit=256MiB", &[]) => says,
    a_free_during_a_capture_counts_when_that_ends("limit=256MiB", &[]) => says,
    the_freeing_stream_reuses_a_block_at_once("", &[]) => says,
    what_is_passed_on_counts_against_the_limit("limit=256MiB", &["out of"]) => says,
    a_page_counts_until_its_last_handle_and_mapping_are_gone("limit=256MiB", &[]) => says,
    what_the_driver_does_not_free_still_counts("limit=256MiB", &[]) => says,
    free_memory_makes_way_for_the_programs_own_pages("", &[]) => says,
    an_overflowed_block_passes_for_device_memory("limit=256MiB,overflow=128MiB", &["", "out of"]) => says,
    the_programs_own_pages_overflow("limit=256MiB,overflow=128MiB", &["overflow"]) => says,
    its_pages_and_the_pool_share_the_cap("limit=256MiB,overflow=128MiB", &["overflow", "out of", ""]) => says,
    an_overrun_is_reported_by_the_time_of_its_free("guard", &["write past the end of 1000 bytes"]) => says,
    an_ipc_handle_is_refused("virtual_memory=off", &["a block of the pool has no IPC handle: set TIGHTFIT=allocator=cuda-malloc"]) => says,
    an_ipc_handle_names_the_block("allocator=cuda-malloc", &[]) => says,
    only_managed_memory("", &["this process used the GPU, but no allocation was caught"]) => says,
    only_a_context_of_its_own("", &["nothing came from the pool"]) => says,
    only_a_look_at_the_devices("", &[]) => says,
    around_every_hook("", &["this process used the GPU, but no allocation was caught"]) => says,
}

#[test]
fn with_two_gpus() {
    for (case, settings) in [
        ("peers_reach_old_and_new_pages", "virtual_memory=on"),
        ("a_free_waits_for_peers", ""),
        ("a_grant_opens_plain_regions_unseen", ""),
        ("a_grant_that_fails_says_so_and_can_be_repeated", ""),
        ("a_capture_begins_while_a_free_waits_for_another_gpu", ""),
        ("several_gpus_get_plain_regions", ""),
    ] {
        let mut command = Driver::StandIn.run(&[]);
        command.env("CUDA_VISIBLE_DEVICES", "0,1").env("TIGHTFIT", settings);
        assert_eq!(succeeds(command.arg(cases()).arg(case)).1, "");
    }
}

#[test]
fn a_capture_ends_with_its_stream_or_context() {
    says(Driver::StandIn, "a_capture_ends_with_its_stream_or_context", "", &[]);
}

#[test]
fn the_pool_uses_the_programs_driver() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(stand_in().join("libcuda.so.1"), folder.path().join("libcuda.so")).unwrap();
    let mut command = Driver::StandIn.run(&[]);
    command.env("LD_LIBRARY_PATH", std::env::join_paths([folder.path(), stand_in()]).unwrap());
    let (_, said) = succeeds(command.arg(cases()).arg("the_program_has_its_own_driver"));
    assert_eq!(said, "");
}

#[test]
fn a_function_with_other_arguments_is_left_alone() {
    says(Driver::StandIn, "a_function_with_other_arguments_is_left_alone", "", &[]);
}

#[test]
fn a_stream_that_joined_a_capture_is_destroyed() {
    says(Driver::StandIn, "a_stream_that_joined_a_capture_is_destroyed", "", &[]);
}

#[test]
fn a_pool_that_cannot_open_leaves_the_program_to_the_driver() {
    let lines = ["the memory of GPU 0 is left to the driver: overflow needs", "nothing came from"];
    says(
        Driver::StandIn,
        "freed_memory_counts_as_free",
        "virtual_memory=off,overflow=1GiB",
        &lines,
    );
}

#[test]
fn no_hook_is_found_before_the_driver_is_loaded() {
    let program = compile("unloaded", &["unloaded.c"], &[]);
    succeeds(&mut Driver::StandIn.command(&program));
    succeeds(Driver::StandIn.run(&[]).arg(program));
}

#[test]
fn a_library_that_loads_the_driver_at_its_first_call_gets_that_call() {
    let loader = compile("loader.so", &["loader.c"], &["-shared", "-fPIC"]);
    let program = compile("lazy", &["lazy.c"], &[loader.to_str().unwrap()]);
    succeeds(&mut Driver::StandIn.command(&program));
    succeeds(Driver::StandIn.run(&[]).arg(program));
}

#[test]
fn rtld_next_counts_from_its_caller() {
    let layer = |name| compile(name, &["layer.c"], &["-shared", "-fPIC"]);
    let [first, second, third] = ["first.so", "second.so", "third.so"].map(layer);
    let script = r#"LD_PRELOAD="$LD_PRELOAD:$1:$2" "$3" rtld_next_counts_from_its_caller"#;
    let mut command = Driver::StandIn.run(&[]);
    command.env("LD_PRELOAD", first).args(["sh", "-c", script, "sh"]);
    succeeds(command.args([&second, &third, cases()]));
}
