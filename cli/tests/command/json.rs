//! The JSON keys are a promise to other programs: each is there, and the manual names it.

use serde_json::{Value, json};

use crate::support::*;

/// Indexing gives null for a missing key too, so no other test would notice that one is gone.
fn assert_keys(object: &Value, page: &str, keys: &str) {
    let mut expected: Vec<&str> = keys.split_whitespace().collect();
    expected.sort_unstable();
    assert_eq!(object.as_object().unwrap().keys().collect::<Vec<_>>(), expected);
    for key in expected {
        assert!(page.contains(&format!("`{key}`")), "the manual lacks {key}");
    }
}

const REPLAY: &str = include_str!("../../../docs/replay.md");
const EXPLAIN: &str = include_str!("../../../docs/explain.md");

#[test]
fn replay_keeps_its_keys() {
    let report = report(&replay([HEADER, ROWS].concat(), &["--passes", "1"]));
    assert_eq!(report["warnings"], json!([]));
    assert_keys(
        &report,
        REPLAY,
        "device device_name allocator guard poison ops passes threads peak_requested_bytes
         peak_reserved_bytes peak_host_bytes first_pass_ms first_pass_backend_calls warm_ns_per_op
         warm_mean_ns_per_op warm_backend_calls verified fits_with_failed_request warnings",
    );
}

#[test]
fn explain_keeps_its_keys() {
    let report = explain(log(training(60, true)), &["--limit", "250MiB"]);
    assert_keys(
        &report,
        EXPLAIN,
        "verdict summary advice steps device_bytes failure failed_requests growth peak_requested_bytes
         pending_at_peak_bytes holes_at_peak_bytes live_at_peak original_peak_reserved_bytes
         tightfit_peak_reserved_bytes tightfit_fits blocks_before_history process warnings",
    );
    assert_keys(
        &report["failure"],
        EXPLAIN,
        "recorded place site requested_bytes live_bytes pending_bytes largest_free_block_bytes",
    );
    assert_keys(&report["growth"], EXPLAIN, "pattern from_bytes to_bytes rises bursts kept");
    assert_keys(&report["live_at_peak"][0], EXPLAIN, "site block_bytes blocks bytes");
}

#[test]
fn compare_keeps_its_keys() {
    let comparison = compare([HEADER, ROWS].concat(), &[]);
    assert_keys(
        &comparison,
        EXPLAIN,
        "peak_requested_bytes device_bytes failed_request_bytes allocators smallest_limit_bytes
         smallest_limit_with_failed_request_bytes overflow_needed_bytes warnings",
    );
    assert_keys(
        &comparison["allocators"][0],
        EXPLAIN,
        "allocator slack default peak_reserved_bytes backend_calls fits fails_at",
    );
}
