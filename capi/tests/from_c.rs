//! Compiles `cases.c` against the shared library, and runs each case in a process of its own.
#![cfg(target_os = "linux")]

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

/// Where there is no Rust, `scripts/capi.sh` builds it and names it in `TIGHTFIT_C_CASES`.
fn program() -> &'static Path {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    PROGRAM.get_or_init(|| std::env::var_os("TIGHTFIT_C_CASES").map_or_else(build, PathBuf::from))
}

fn build() -> PathBuf {
    let (here, test) = (Path::new(env!("CARGO_MANIFEST_DIR")), std::env::current_exe().unwrap());
    // Test runners may start a process for each test.
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("capi");
    std::fs::create_dir_all(&folder).unwrap();
    let fresh = tempfile::tempdir_in(&folder).unwrap();
    let [library, program] = ["libtightfit.so.0", "cases"].map(|name| fresh.path().join(name));
    std::os::unix::fs::symlink(test.with_file_name("libtightfit_capi.so"), &library).unwrap();
    let mut cc = Command::new("cc");
    cc.args([
        "-std=c99",
        "-Wall",
        "-Wextra",
        "-pedantic",
        "-Werror",
        "-pthread",
        "-Wl,-rpath,$ORIGIN",
    ]);
    cc.arg("-I").args([&here.join("include"), &here.join("tests/cases.c"), &library]);
    assert!(cc.arg("-o").arg(&program).status().unwrap().success());
    for file in [library, program] {
        std::fs::rename(&file, folder.join(file.file_name().unwrap())).unwrap();
    }
    folder.join("cases")
}

fn run(case: &str, settings: &str, variables: &[(&str, &str)]) {
    let mut command = Command::new(program());
    let done = command.arg(case).env("TIGHTFIT", settings).envs(variables.iter().copied());
    let done = done.output().unwrap();
    let said = String::from_utf8_lossy(&done.stderr);
    let warnings = usize::from(case.contains("overflows"));
    assert!(done.status.success() && said.lines().count() == warnings, "{said}");
}

macro_rules! on_both {
    ($($case:ident: $settings:literal,)+) => {
        mod on_mock {$(
            #[test]
            fn $case() {
                super::run(stringify!($case), concat!("backend=mock,", $settings), &[]);
            }
        )+}
        mod on_cuda {$(
            #[test]
            #[ignore = "needs a CUDA GPU"]
            fn $case() {
                super::run(stringify!($case), $settings, &[]);
            }
        )+}
    };
}

on_both! {
    blocks_are_aligned_counted_and_trimmed: "",
    older_and_newer_headers_get_their_own_size_of_statistics: "",
    bad_calls_say_why: "",
    settings_come_first_and_the_variable_wins: "limit=8MiB",
    running_out_is_told_apart_and_survived: "limit=8MiB",
    a_marked_block_waits_for_its_other_stream: "",
    a_private_pool_keeps_its_memory: "",
    a_growable_block_keeps_its_address: "limit=8MiB",
    a_tag_overflows_sleeps_and_wakes: "",
    threads_share_a_pool_but_no_message: "",
    a_forked_child_frees_nothing_and_gets_nothing: "",
}

#[test]
fn devices_have_pools_of_their_own() {
    run("devices_have_pools_of_their_own", "backend=mock", &[]);
}

#[test]
fn without_a_gpu_it_says_so() {
    run("without_a_gpu_it_says_so", "", &[("CUDA_VISIBLE_DEVICES", "")]);
}
