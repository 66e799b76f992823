//! Reading PyTorch's snapshots.

use serde_json::{Value, json};

use crate::support::*;

fn refused(file: impl AsRef<[u8]>, message: &str) {
    assert_fails(&on_file("explain", file, &[]), 2, message);
}

#[test]
fn a_real_snapshot_peaks_where_pytorch_says_however_it_comes() {
    let plain = bundled_file("mlp-snapshot.pickle");
    for bytes in [gzip(&plain), plain] {
        let mut piped = tightfit(&["replay", "-", "--json", "--verify"]);
        let piped = piped.stdin(saved(&bytes).reopen().unwrap()).output().unwrap();
        for output in [piped, replay(&bytes, &[])] {
            assert_eq!(figures(&output), [184, 362_810_816]);
            assert!(stderr(&output).contains("already there (1)"), "{}", stderr(&output));
        }
    }
}

#[test]
fn a_late_history_counts_what_was_there() {
    // Older than the history: 8 that it frees, 16 that it starts to free, 32 that it never touches,
    // and a segment of 8 that it releases.
    let history = [
        event("segment_alloc", 200, 4),
        event("alloc", 200, 4),
        event("free_requested", 100, 8),
        event("free_completed", 100, 8),
        event("segment_free", 100, 8),
        event("free_requested", 0, 16),
    ];
    let segments = [segment(0, &[(PENDING, 16), (LIVE, 32)]), segment(200, &[(LIVE, 4)])];
    let report = explain(snapshot(&segments, &history), &[]);
    assert_eq!(report["blocks_before_history"], 3);
    assert_eq!(report["peak_requested_bytes"], 60 * MIB);
    assert_eq!(report["pending_at_peak_bytes"], 0);
    assert_eq!(report["original_peak_reserved_bytes"], 60 * MIB);
}

#[test]
fn expandable_segments_are_followed_page_by_page() {
    let history = [
        event("segment_map", 40, 60),
        event("alloc", 40, 60),
        event("free_completed", 40, 60),
        event("segment_unmap", 20, 60),
    ];
    let segments = [segment(0, &[(LIVE, 20)]), segment(80, &[(FREE, 20)])];
    let report = explain(snapshot(&segments, &history), &[]);
    assert_eq!(report["original_peak_reserved_bytes"], 100 * MIB);
    assert_eq!(report["holes_at_peak_bytes"], 20 * MIB);
}

#[test]
fn segments_alone_are_explained() {
    let holey = segment(0, &[(LIVE, 10), (FREE, 200), (LIVE, 10)]);
    let cached = [segment(0, &[(LIVE, 20)]), segment(100, &[(FREE, 200)])];
    for (file, verdict) in [
        (snapshot(std::slice::from_ref(&holey), &[]), "fragmented"),
        (pickle(json!([holey])), "fragmented"),
        (pickle(json!({ "segments": cached })), "idle_cache"),
        (snapshot(&[segment(0, &[(LIVE, 5), (PENDING, 15), (FREE, 200)])], &[]), "fragmented"),
    ] {
        let report = explain(file, &[]);
        assert_eq!(report["verdict"], verdict);
        assert_eq!(report["peak_requested_bytes"], 20 * MIB);
        assert_eq!(report["original_peak_reserved_bytes"], 220 * MIB);
        assert!(report["warnings"][0].as_str().unwrap().contains("no history"));
    }
}

#[test]
fn several_devices_need_a_choice() {
    let on = |device: u64, size| with(segment(0, &[(LIVE, size)]), "device", device);
    let file = pickle(json!({ "segments": [on(0, 2), on(2, 6)], "device_traces": [[], [], []] }));
    refused(&file, "holds the GPUs 0, 2: choose one with --gpu N");
    assert_eq!(explain(&file, &["--gpu", "2"])["peak_requested_bytes"], 6 * MIB);
    assert_eq!(figures(&replay(&file, &["--gpu", "0"])), [2, 2 * MIB]);
    assert_fails(
        &on_file("explain", &file, &["--gpu", "1"]),
        2,
        "nothing for GPU 1, only for 0, 2",
    );
    let lone = pickle(json!({ "segments": [], "device_traces": [[], [event("alloc", 0, 3)]] }));
    assert_eq!(explain(lone, &[])["peak_requested_bytes"], 3 * MIB);
}

#[test]
fn sites_name_the_users_code_and_skip_the_plumbing() {
    let native = [("??", "torch::unwind::unwind()"), ("CUDACachingAllocator.cpp", "c10::malloc")];
    let linear = ("/env/site-packages/torch/nn/linear.py", "forward");
    let stacks = [
        vec![linear, ("model.py", "block"), ("train.py", "main")],
        vec![linear, ("model.py", "block"), ("eval.py", "main")],
        vec![("??", "at::native::mm"), ("??", "MmBackward0::apply")],
        vec![("??", "at::native::mm")],
    ];
    let allocate = |(at, stack): (u64, &Vec<_>)| {
        with(event("alloc", at * 10, 9 - at), "frames", frames(&[&native, &stack[..]].concat()))
    };
    let history: Vec<Value> = (0..).zip(&stacks).map(allocate).collect();
    let report = explain(snapshot(&[], &history), &[]);
    let row = |site, blocks, size: u64| json!({ "site": site, "block_bytes": null, "blocks": blocks, "bytes": size * MIB });
    let expected = [
        row("model.py:7 block", 2, 17),
        row("MmBackward0::apply", 1, 7),
        row("at::native::mm", 1, 6),
    ];
    assert_eq!(report["live_at_peak"], json!(expected));
}

#[test]
fn the_gpu_that_the_job_ran_on_is_chosen_and_named() {
    let on = |device: u64, size| with(segment(0, &[(LIVE, size)]), "device", device);
    let marker = json!({ "action": "snapshot", "addr": 0, "size": 0, "stream": 0 });
    let file = |segments: &[Value], histories| {
        pickle(json!({ "segments": segments, "device_traces": histories }))
    };
    for (file, note) in [
        (file(&[on(0, 2), on(1, 900)], json!([[], []])), "GPU 1, the one that the job ran on"),
        (file(&[on(0, 950), on(1, 900)], json!([[], [oom(8, 0)]])), "GPU 1, the one that ran out"),
        (file(&[on(1, 900)], json!([[marker], [marker], [marker]])), "no history"),
    ] {
        let report = explain(file, &[]);
        assert_eq!(report["peak_requested_bytes"], 900 * MIB);
        assert!(report["warnings"][0].as_str().unwrap().contains(note), "{report}");
    }
}

/// Three steps that each use 20 MiB beside 10 of weights and return their segment, and a failure.
fn skipping(skipped: &[&str]) -> Vec<u8> {
    let step = ["segment_alloc", "alloc", "free_requested", "free_completed", "segment_free"];
    let steps = [100, 100, 200].into_iter().flat_map(|at| step.map(|action| event(action, at, 20)));
    let start = ["segment_alloc", "alloc"].map(|action| event(action, 0, 10));
    let mut history: Vec<_> = start.into_iter().chain(steps).chain([oom(35, 30)]).collect();
    history.retain(|event| !skipped.iter().any(|action| event["action"] == *action));
    snapshot(&[segment(0, &[(LIVE, 10)])], &history)
}

#[test]
fn a_history_with_skipped_actions_gives_what_it_can_and_says_so() {
    for (skipped, peak, warning) in [
        (&[][..], 30, None),
        (&["free_requested"], 30, None),
        (&["free_completed"], 30, Some("without \"free_completed\"")),
        (&["segment_free"], 30, Some("lacks its \"segment_free\"")),
        (&["free_requested", "free_completed"], 10, Some("only the blocks at its end")),
        (&["alloc"], 10, Some("only the blocks at its end")),
        (&["segment_alloc"], 30, None),
    ] {
        let report = explain(skipping(skipped), &[]);
        assert_eq!(report["peak_requested_bytes"], peak * MIB, "{skipped:?}");
        assert_eq!(report["device_bytes"], 40 * MIB, "{skipped:?}");
        assert_eq!(report["verdict"], "full", "{skipped:?}");
        match (report["warnings"][0].as_str(), warning) {
            (Some(said), Some(words)) => assert!(said.contains(words), "{said}"),
            (said, words) => assert_eq!(said, words),
        }
    }
}

#[test]
fn what_the_newest_pytorch_adds_changes_nothing() {
    let tagged = |action, key| with(event(action, 0, 50), key, "mallocWithAddress");
    for key in ["internal_metadata", "user_metadata"] {
        let history = [
            tagged("alloc", key),
            with(event("alloc", 50, 4), "pool_id", [0, 0]),
            tagged("free_requested", key),
            tagged("free_completed", key),
            with(event("annotate", 50, 0), "user_metadata", "saved"),
        ];
        let file = json!({
            "segments": [segment(0, &[(FREE, 50), (LIVE, 4)])],
            "device_traces": [history],
            "host_segments": [segment(0, &[(LIVE, 700)])],
            "host_traces": [event("alloc", 0, 700)],
        });
        let report = explain(pickle(file), &[]);
        assert_eq!(
            [&report["peak_requested_bytes"], &report["warnings"]],
            [&json!(4 * MIB), &json!([])]
        );
    }
    refused(
        pickle(json!({ "segments": [], "host_segments": [segment(0, &[(LIVE, 7)])] })),
        "pinned",
    );
}

#[test]
fn a_pickle_that_names_code_is_refused() {
    refused(b"\x80\x02ccollections\nOrderedDict\n)R.", "function (\"collections.OrderedDict\")");
    refused(b"\x80\x04\x8c\x08builtins\x94\x8c\x03set\x94\x93.", "function (\"builtins.set\")");
    refused(b"\x80\x02\x82\x01.", "names a class or function");
}

#[test]
fn shared_and_circular_objects_cost_nothing() {
    // Each tuple holds the one before it twice: 2^200 leaves for a reader that copies.
    let mut doubling = b"\x80\x04]\x94".to_vec();
    (0..200).for_each(|n| doubling.extend([b'h', n, 0x86, 0x94]));
    refused([&doubling[..], b"."].concat(), "segment 1: it has no \"address\"");
    refused(b"\x80\x04]\x94h\x00a.", "segment 1: it has no \"address\"");
}

#[test]
fn a_bad_snapshot_is_refused_with_the_place_and_the_cause() {
    let whole = bundled_file("mlp-snapshot.pickle");
    refused(&whole[..10_000], "the pickle is cut off");
    refused(&gzip(&whole)[..10_000], "the pickle is cut off");
    refused([&whole[..], &whole].concat(), "more data follows");
    refused(b"(dp0\n.", "protocol 0 or 1");
    refused(pickle(json!({ "weights": [1.5] })), "not a memory snapshot");
    refused(snapshot(&[], &[]), "no segments and no history");
    let first = event("alloc", 1, 1);
    for (second, message) in [
        (first.clone(), "0x100000 is allocated again, but is live since event 1"),
        (with(event("alloc", 2, 1), "size", -1), "its \"size\" is not a whole number"),
        (with(event("alloc", 2, 1), "addr", 1.4e14), "its \"addr\" is not a whole number"),
        (json!({ "action": "alloc" }), "it has no \"addr\""),
    ] {
        refused(snapshot(&[], &[first.clone(), second]), &format!("event 2: {message}"));
    }
}
