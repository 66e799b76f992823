//! Private pools, and the one meaning of "fits".

use serde_json::{Value, json};

use crate::support::*;

const GRAPHS: [u64; 2] = [0, 1];

fn private(segment: Value) -> Value {
    with(segment, "segment_pool_id", GRAPHS)
}

/// Whether the default allocator fits, by `explain` and by `compare`.
fn fits(file: &[u8], limit: &str) -> bool {
    let explained = explain(file, &["--limit", limit])["tightfit_fits"].clone();
    assert_eq!(compare(file, &["--limit", limit])["allocators"][1]["fits"], explained);
    explained.as_bool().unwrap()
}

/// 30 MiB of weights, a graph whose temporaries take 40, and a request for 20 that fails.
#[test]
fn a_graphs_idle_memory_serves_nobody_else() {
    let weights = segment(0, &[(LIVE, 30)]);
    let capture = ["segment_alloc", "alloc", "free_completed"].map(|action| event(action, 100, 40));
    let named = capture.clone().map(|event| with(event, "pool_id", GRAPHS));
    let (idle, part_live) = (&[(FREE, 40)][..], &[(LIVE, 2), (FREE, 38)][..]);
    for (blocks, capture) in [(idle, &capture[..]), (idle, &named), (idle, &[]), (part_live, &[])] {
        let history = [capture, &[oom(20, 10)]].concat();
        let file = snapshot(&[weights.clone(), private(segment(100, blocks))], &history);
        assert!(!fits(&file, "80MiB") && fits(&file, "90MiB"));
        let comparison = compare(&file, &[]);
        assert_eq!(comparison["smallest_limit_bytes"], 70 * MIB);
        assert_eq!(comparison["smallest_limit_with_failed_request_bytes"], 90 * MIB);
        assert!(comparison["allocators"].as_array().unwrap().iter().all(|r| r["fits"] == false));
        let replayed = report(&replay(&file, &["--limit", "70MiB", "--verify"]));
        assert_eq!(replayed["peak_requested_bytes"], comparison["peak_requested_bytes"]);
        assert_eq!(replayed["fits_with_failed_request"], false);
        assert_eq!(report(&replay(&file, &["--limit", "90MiB"]))["fits_with_failed_request"], true);
        assert_fails(&replay(&file, &["--limit", "68MiB"]), 1, "out of device memory");

        let ordinary = with(segment(100, blocks), "segment_pool_id", [0, 0]);
        let history: Vec<_> = history.into_iter().map(|e| with(e, "pool_id", [0, 0])).collect();
        assert!(fits(&snapshot(&[weights.clone(), ordinary], &history), "80MiB"));
    }
}

#[test]
fn a_pool_ends_when_its_segments_are_released() {
    let actions = ["segment_alloc", "alloc", "free_completed", "segment_free"];
    let graph = actions.map(|action| with(event(action, 100, 40), "pool_id", GRAPHS));
    let after = [event("segment_alloc", 200, 40), event("alloc", 200, 40)];
    let segments = [segment(200, &[(LIVE, 40)]), private(segment(100, &[(FREE, 40)]))];
    for (segments, graph, needed) in
        [(&segments[..1], &graph[..], 40), (&segments, &graph[..3], 80)]
    {
        let file = snapshot(segments, &[graph, &after].concat());
        assert_eq!(compare(file, &[])["smallest_limit_bytes"], needed * MIB);
    }
}

/// Jobs in halves of a MiB that only just fit. A free has the negative of its block's size.
#[test]
fn the_commands_agree_on_a_job_that_fits_only_a_fresh_pool() {
    let jobs: [(&[i64], _); 2] = [
        (&[12, 21, 1, 8, 6, -8, 13, 19, -19], "36MiB"),
        (&[14, -14, 13, 10, 12, 7, 11, -13, 9, 18, 19], "44MiB"),
    ];
    let mut fails_late = false;
    for (sizes, limit) in jobs {
        let action = |size: i64| if size > 0 { "allocate" } else { "free" };
        let row = |size: &i64| (action(*size), size.unsigned_abs() * 32, size.unsigned_abs());
        let file = log_in(MIB / 2, sizes.iter().map(row));
        let replayed = replay(&file, &["--limit", limit]);
        assert_eq!(fits(file.as_bytes(), limit), replayed.status.success());
        if let Some(place) =
            compare(&file, &["--limit", limit])["allocators"][1]["fails_at"].as_str()
        {
            assert!(stderr(&replayed).contains(place), "{place}: {}", stderr(&replayed));
            fails_late |= place.contains(", pass ");
        }
    }
    assert!(fails_late, "both fit now, or fail at once: this test needs other jobs");
}

#[test]
fn a_pool_with_a_bad_name_is_refused() {
    let file = pickle(json!([with(segment(0, &[(LIVE, 2)]), "segment_pool_id", 7)]));
    assert_fails(&replay(file, &[]), 2, "segment 1: its \"segment_pool_id\" is not a pair");
}
