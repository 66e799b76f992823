//! `tightfit explain BEFORE --against AFTER`.

use std::process::Output;

use serde_json::Value;

use crate::jobs::Job;
use crate::support::*;

fn against(before: impl AsRef<[u8]>, after: impl AsRef<[u8]>, options: &[&str]) -> Output {
    let after = saved(after);
    on_file("explain", before, &[&["--against", after.path().to_str().unwrap()], options].concat())
}

/// Each one's site or size, and its change in MiB.
fn changes(report: &Value) -> Vec<String> {
    let row = |row: &Value| {
        let gain = row["change_bytes"].as_i64().unwrap() / MIB as i64;
        format!("{} {} {gain}", row["site"].as_str().unwrap_or("-"), row["block_bytes"])
    };
    report["changes"].as_array().unwrap().iter().map(row).collect()
}

#[test]
fn a_fixed_leak_shows_at_its_site() {
    let [before, after] = [50, 0].map(|kept| {
        let mut job = Job::new();
        job.steps(11, |_| kept);
        job.file()
    });
    let both = report(&against(&before, &after, &["--json"]));
    assert_eq!(changes(&both), ["job.py:70 main null -500", "- null 0"]);
    assert_eq!(both["peak_change_bytes"], -500 * MIB as i64);
    assert_eq!([&both["before"], &both["after"]], [&explain(&before, &[]), &explain(&after, &[])]);
    let manual = include_str!("../../../docs/explain.md");
    for key in [&both, &both["changes"][0]]
        .map(|all| all.as_object().unwrap().keys())
        .into_iter()
        .flatten()
    {
        assert!(manual.contains(&format!("`{key}`")), "the manual lacks {key}");
    }

    let page = saved("");
    let output = against(&before, &after, &["--html", page.path().to_str().unwrap()]);
    for text in [stdout(&output), &std::fs::read_to_string(page.path()).unwrap()] {
        for words in ["-500 MiB: job.py:70 main", "growing like a leak", "Nothing is wrong"] {
            assert!(text.contains(words), "{words:?} in {text}");
        }
    }
}

#[test]
fn lines_that_an_edit_moved_stay_paired() {
    let job = |sites: &[(u64, u64, &str)]| {
        let mut job = Job::default();
        sites.iter().for_each(|(size, line, function)| _ = job.take(*size, *line, function));
        job.file()
    };
    let before = job(&[(10, 5, "f"), (20, 6, "f"), (7, 30, "g"), (8, 31, "g")]);
    let after = job(&[(10, 6, "f"), (29, 7, "f"), (7, 30, "g"), (3, 40, "g")]);
    let both = report(&against(&before, &after, &["--json"]));
    let expected = ["job.py:7 f null 9", "job.py:31 g null -8", "job.py:40 g null 3", "- null 0"];
    assert_eq!(changes(&both), expected);
    assert!(stdout(&against(before, after, &[])).contains("job.py:7 f (was job.py:6 f)"));
}

#[test]
fn logs_are_compared_by_size_and_a_file_equals_itself() {
    let [before, after] = [2, 5].map(|count| log((0..count).map(|at| ("allocate", at, 1))));
    assert_eq!(changes(&report(&against(&before, after, &["--json"]))), ["- 1048576 3"]);
    assert!(stdout(&against(&before, &before, &[])).starts_with("The peak is 2 MiB in both."));
}

#[test]
fn the_second_file_is_guarded_like_the_first() {
    let contents = log(training(1, false));
    let after = saved(&contents);
    let path = after.path().to_str().unwrap();
    assert_fails(
        &on_file("explain", &contents, &["--against", path, "--html", path]),
        2,
        "overwrite",
    );
    assert_eq!(std::fs::read_to_string(path).unwrap(), contents);
    assert_fails(&on_file("explain", &contents, &["--against", "missing.csv"]), 2, "missing.csv");
    let twice = tightfit(&["explain", "-", "--against", "-"]).output().unwrap();
    assert_fails(&twice, 2, "only one of the two");
}
