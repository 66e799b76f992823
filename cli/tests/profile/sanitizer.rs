//! What an NVTX tool hears. The stand-in for it aborts at a call that compute-sanitizer would refuse.

use std::collections::HashMap;
use std::process::Output;

use crate::support::*;

fn under(tool: &str, options: &[&str], mode: &str) -> Output {
    let (folder, tool) = (Folder::new(), build("sanitizer.c", tool, "-shared -fPIC"));
    folder.run(options, &*JOB).arg(mode).env("NVTX_INJECTION64_PATH", tool).output().unwrap()
}

#[test]
#[ignore = "needs a C++ compiler"]
fn the_sanitizer_hears_of_each_block_from_its_allocation_to_its_free() {
    // Overflow needs pages, which cannot be described.
    let calls = succeeded(&under("libsanitizer-blocks.so", &["--overflow", "1GiB"], "train"));
    let (mut live, mut removed) = (HashMap::new(), Vec::new());
    for call in calls.lines() {
        match call.split(' ').collect::<Vec<_>>()[..] {
            ["add", at, size] => assert!(live.insert(at, size.parse::<u64>().unwrap()).is_none()),
            ["remove", at] => removed.push(live.remove(at).unwrap() / MIB),
            _ => assert!(["domain tightfit", "done"].contains(&call), "{call}"),
        }
    }
    assert_eq!(removed, [[32; 10].as_slice(), &[100]].concat());
    assert_eq!(live.into_values().collect::<Vec<_>>(), [4 * MIB; 10]);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn a_block_has_its_exact_size_and_no_guards() {
    let output = under("libsanitizer-guards.so", &["--guard"], "overrun");
    assert_has(&succeeded(&output), " 1000\n");
    assert_eq!(stderr(&output), "");
}

#[test]
#[ignore = "needs a C++ compiler"]
fn a_profiler_hears_nothing() {
    assert_eq!(succeeded(&under("libToolsInjection64.so", &[], "train")), "done\n");
}
