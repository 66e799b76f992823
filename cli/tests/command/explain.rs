//! The verdicts of `tightfit explain`, and its three forms of output.

use std::io::Read;

use serde_json::{Value, json};

use crate::support::*;

fn verdict(file: impl AsRef<[u8]>, options: &[&str]) -> Value {
    explain(file, options)["verdict"].take()
}

/// Fills 400 blocks, and frees every other one.
fn comb() -> impl Iterator<Item = (&'static str, u64, u64)> {
    (0..400).map(|at| ("allocate", at, 1)).chain((0..200).map(|at| ("free", 2 * at, 1)))
}

#[test]
fn the_real_snapshot_asked_for_what_could_never_fit() {
    let file = bundled_file("mlp-snapshot.pickle");
    let output = on_file("explain", &file, &[]);
    for words in
        ["4 TiB could never fit in the 139.00 GiB", "event 271 of the snapshot, from train.py:13"]
    {
        assert!(stdout(&output).contains(words), "{}", stdout(&output));
    }
    let report = explain(&file, &[]);
    assert_eq!(report["verdict"], "never_fits");
    assert_eq!(report["failure"]["requested_bytes"], 4u64 << 40);
    // What the driver had left, and the six segments.
    assert_eq!(report["device_bytes"], 149_117_075_456 + 126 * MIB);
    assert_eq!(report["original_peak_reserved_bytes"], 692 * MIB);
    let once = crate::support::report(&replay(&file, &["--passes", "1"]));
    assert_eq!(report["tightfit_peak_reserved_bytes"], once["peak_reserved_bytes"]);
    let groups = report["live_at_peak"].as_array().unwrap();
    assert_eq!(groups.iter().map(|g| g["bytes"].as_u64().unwrap()).sum::<u64>(), 362_810_816);
}

#[test]
fn snapshots_get_each_verdict_from_their_own_record() {
    let holey = [(LIVE, 100), (FREE, 100), (LIVE, 100), (FREE, 150), (LIVE, 50)];
    for (blocks, request, expected, fits) in [
        (&holey[..], 511, "never_fits", false),
        (&holey, 261, "full", false),
        (&holey, 200, "fragmented", true),
        (&[(LIVE, 200), (PENDING, 300)], 200, "pending_frees", false),
    ] {
        let report = explain(snapshot(&[segment(0, blocks)], &[oom(request, 10)]), &[]);
        assert_eq!(report["verdict"], expected);
        assert_eq!(report["device_bytes"], 510 * MIB);
        assert_eq!(report["tightfit_fits"], fits, "{expected}");
    }
    let file = snapshot(&[segment(0, &holey)], &[oom(200, 10)]);
    let summary = explain(&file, &[])["summary"].to_string();
    assert!(summary.contains("260 MiB of 510 MiB free. The largest free block is 150 MiB"));
    assert_eq!(verdict(&file, &["--limit", "1GiB"]), "fragmented");
    let full = snapshot(&[segment(0, &[(LIVE, 500)])], &[oom(200, 10)]);
    assert_eq!([verdict(&full, &[]), verdict(&full, &["--limit", "1GiB"])], ["full", "undecided"]);
}

#[test]
fn frees_that_wait_for_a_stream_are_followed_through_the_history() {
    let job = |lag: u64| {
        let step = |at: u64| {
            let done = at.checked_sub(lag).map(|old| event("free_completed", old * 10, 10));
            [event("alloc", at * 10, 10), event("free_requested", at * 10, 10)]
                .into_iter()
                .chain(done)
        };
        snapshot(&[], &(0..30).flat_map(step).collect::<Vec<_>>())
    };
    assert_eq!(verdict(job(0), &[]), "healthy");
    let report = explain(job(8), &[]);
    assert_eq!(report["verdict"], "pending_frees");
    assert_eq!(report["pending_at_peak_bytes"], 80 * MIB);
    assert_eq!(explain(job(8), &["--limit", "50MiB"])["failure"]["pending_bytes"], 50 * MIB);
}

#[test]
fn logs_get_their_verdicts_from_the_limit() {
    let failing = |size| log(comb().chain([("allocate failure", 0, size)]));
    for (size, with_limit, without) in [
        (401, "never_fits", "undecided"),
        (201, "full", "undecided"),
        (50, "fragmented", "fragmented"),
    ] {
        assert_eq!(verdict(failing(size), &["--limit", "400MiB"]), with_limit);
        assert_eq!(verdict(failing(size), &[]), without);
    }
    assert!(stdout(&on_file("explain", failing(201), &[])).contains("give --limit"));
}

#[test]
fn a_limit_finds_the_request_that_would_fail() {
    let report = explain(log(training(5, false)), &["--limit", "122MiB"]);
    assert_eq!(report["verdict"], "full");
    let failure = &report["failure"];
    assert_eq!((&failure["place"], &failure["recorded"]), (&"line 4".into(), &false.into()));
    assert_eq!(verdict(log(training(5, false)), &["--limit", "124MiB"]), "healthy");
    // The sizes add up, but every page holds a live block.
    let pinned = log(comb().chain([("allocate", 500, 100)]));
    assert_eq!(verdict(&pinned, &["--limit", "400MiB"]), "fragmented");
    assert_eq!(verdict(&pinned, &["--limit", "600MiB"]), "undecided");
}

#[test]
fn a_block_older_than_the_history_fails_at_the_start_and_not_at_its_free() {
    let late_log = log([("allocate", 0, 1), ("free", 10, 9)]).into_bytes();
    for file in [late_log, snapshot(&[segment(0, &[(LIVE, 9)])], &[])] {
        assert_eq!(explain(&file, &["--limit", "4MiB"])["failure"]["place"], "the start");
        assert_eq!(compare(&file, &["--limit", "4MiB"])["allocators"][0]["fails_at"], "the start");
    }
}

#[test]
fn a_limit_that_lacks_its_unit_gets_no_verdict() {
    let file = log_in(1, [("allocate", 0, 1000)]);
    for command in ["explain", "compare"] {
        assert_fails(&on_file(command, &file, &["--limit", "80"]), 2, "only 80 B: give a unit");
    }
    assert_eq!(verdict(&file, &["--limit", "1KiB"]), "undecided");
}

#[test]
fn a_cap_within_the_process_is_not_taken_for_the_device() {
    let file = snapshot(&[segment(0, &[(LIVE, 100)])], &[oom(50, 70_000)]);
    assert_eq!(
        [verdict(&file, &[]), verdict(&file, &["--limit", "120MiB"])],
        ["undecided", "full"]
    );
}

#[test]
fn a_leak_is_found_with_what_it_keeps() {
    let report = explain(log(training(60, true)), &[]);
    assert_eq!(report["verdict"], "leak");
    let kept = json!([{ "site": null, "block_bytes": 3 * MIB, "blocks": 59, "bytes": 177 * MIB }]);
    assert_eq!(report["growth"]["kept"], kept);
    assert_eq!(verdict(log(training(60, true)), &["--limit", "250MiB"]), "leak");
    assert_eq!(verdict(log(training(8, true)), &[]), "leak");
    let teardown = (0..60).map(|step| ("free", 200 + step * 3, 3));
    assert_eq!(verdict(log(training(60, true).into_iter().chain(teardown)), &[]), "leak");
    // One block that is made anew, and larger, in each step.
    let regrow = |n: u64| [("allocate", n % 2 * 100, n + 1), ("free", (n + 1) % 2 * 100, n)];
    assert_eq!(verdict(log((1..60).flat_map(regrow)), &[]), "leak");
}

#[test]
fn steady_jobs_and_loading_are_no_leak() {
    assert_eq!(verdict(log(training(60, false)), &[]), "healthy");
    assert_eq!(verdict(log((0..100).map(|at| ("allocate", at, 1))), &[]), "undecided");
    for (name, ..) in TRACES {
        let mut log = String::new();
        let packed = bundled_file(&format!("{name}.csv.gz"));
        flate2::read::GzDecoder::new(&packed[..]).read_to_string(&mut log).unwrap();
        let lines: Vec<&str> = log.lines().collect();
        assert_eq!(verdict(&log, &[]), "healthy", "{name}");
        // Histories that stop early, and rings that start in mid-step as well.
        for (start, length) in
            [0, 5003].into_iter().flat_map(|at| [400, 1100, 2300, 6000].map(|n| (at, n)))
        {
            let part = [&lines[..1], &lines[1 + start..][..length]].concat().join("\n");
            assert_ne!(verdict(part, &[]), "leak", "{length} lines from {start} of {name}");
        }
    }
}

#[test]
fn a_first_forward_pass_that_runs_out_is_full() {
    let report = explain(bundled_file("gpt2-varlen.csv.gz"), &["--limit", "2GiB"]);
    assert!(report["verdict"] == "full" && report["growth"].is_object(), "{report}");
}

#[test]
fn names_cannot_steer_a_terminal() {
    let name = "\x1b[2J\x07\u{9b}\u{202e}\nerror";
    let history = [
        with(event("alloc", 0, 1), "frames", frames(&[("a.py", name)])),
        json!({ "action": name }),
    ];
    let output = on_file("explain", snapshot(&[], &history), &[]);
    assert!(stdout(&output).contains(r"a.py:7 \u{1b}[2J\u{7}\u{9b}\u{202e}\nerror"));
    let missing = tightfit(&["explain", name]).output().unwrap();
    for text in [stderr(&output), stderr(&missing)] {
        assert!(text.contains("[2J") && !text.trim_end().contains(char::is_control), "{text}");
    }
}

#[test]
fn the_page_does_not_grow_with_the_log() {
    let page = saved("");
    let blocks = (0..200_000).map(|at| ("allocate", at * 600, 1 + at % 500));
    let report = explain(log_in(256, blocks), &["--html", page.path().to_str().unwrap()]);
    assert_eq!(report["live_at_peak"].as_array().unwrap().len(), 101);
    assert!((100_000..1_500_000).contains(&page.path().metadata().unwrap().len()));
}

#[test]
fn sizes_beyond_any_device_are_explained_or_refused() {
    let huge = |action, size| log_in(1, [(action, 0, size)]);
    assert_eq!(verdict(huge("allocate failure", u64::MAX), &["--limit", "1GiB"]), "never_fits");
    let report = explain(huge("allocate", 1 << 50), &["--limit", "80GiB"]);
    assert_eq!(
        (&report["verdict"], &report["tightfit_fits"]),
        (&"never_fits".into(), &Value::Null)
    );
    assert_fails(&on_file("explain", huge("allocate", u64::MAX), &[]), 2, "more than 1 EiB");
}

#[test]
fn the_page_goes_nowhere_that_it_should_not() {
    let contents = log(training(1, false));
    assert_fails(&on_file("explain", &contents, &["--html", "/no/such/a.html"]), 2, "cannot write");
    assert_fails(&on_file("explain", &contents, &["--html", "-"]), 2, "name a file");
    let file = saved(&contents);
    let path = file.path().to_str().unwrap();
    assert_fails(&tightfit(&["explain", path, "--html", path]).output().unwrap(), 2, "overwrite");
    assert_eq!(std::fs::read_to_string(path).unwrap(), contents);
}

#[cfg(target_os = "linux")]
#[test]
fn the_page_spares_the_input_under_another_name() {
    let (folder, contents) = (tempfile::tempdir().unwrap(), log(training(1, false)));
    let [path, link] = ["run.csv", "link.csv"].map(|name| folder.path().join(name));
    std::fs::write(&path, &contents).unwrap();
    std::fs::hard_link(&path, &link).unwrap();
    for input in [link.to_str().unwrap(), "-"] {
        let mut command = tightfit(&["explain", input, "--html", path.to_str().unwrap()]);
        let output = command.stdin(std::fs::File::open(&path).unwrap()).output().unwrap();
        assert_fails(&output, 2, "overwrite");
        assert_eq!(std::fs::read_to_string(&path).unwrap(), contents);
    }
}
