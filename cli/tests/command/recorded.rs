//! Traces that the library itself records.

use tightfit::{Runtime, mib, mock};

use crate::support::*;

/// Two streams, an address that is used twice, a refusal, and a block that is never freed.
fn record() -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.csv");
    let builder = Runtime::builder(mock::Device::new()).ignore_environment();
    let runtime = builder.limit(mib(64)).trace(&path).build().unwrap();
    let [first, second] = [(); 2].map(|()| runtime.stream().unwrap());
    first.allocate(mib(20)).unwrap();
    for bytes in [mib(8), 1000] {
        // SAFETY: it is ours, and nothing uses it.
        unsafe { runtime.free(first.allocate(bytes).unwrap()) }.unwrap();
    }
    let buffer = second.zeros::<f32>(6 << 20).unwrap();
    second.allocate(mib(32)).unwrap_err();
    drop((buffer, first, second, runtime));
    std::fs::read(path).unwrap()
}

fn assert_is_that_job(trace: &[u8]) {
    let output = replay(trace, &["--verify"]);
    assert_eq!((figures(&output), &*stderr(&output)), ([8, 44 * MIB], ""));
    assert_eq!(explain(trace, &["--limit", "64MiB"])["verdict"], "full");
}

#[test]
fn a_recorded_trace_replays_and_explains() {
    assert_is_that_job(&record());
}

/// The fixture is what `record` wrote in release 0.1. It is never written again.
#[test]
fn a_trace_of_the_first_release_still_opens() {
    assert_is_that_job(include_bytes!("../fixtures/recorded-0.1.csv"));
}
