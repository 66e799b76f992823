//! The options of `tightfit replay`, its report and its exit status.

use std::process::Output;

use serde_json::Value;

use crate::support::*;

fn bundled(name: &str, options: &[&str]) -> Output {
    replay(bundled_file(&format!("{name}.csv.gz")), options)
}

#[test]
fn real_jobs_are_served_tightly() {
    let mut product = 1.0;
    for (name, ops, peak, _) in TRACES {
        let output = bundled(name, &[]);
        assert_eq!(figures(&output), [ops, peak]);
        product *= report(&output)["peak_reserved_bytes"].as_f64().unwrap() / peak as f64;
    }
    assert!((1.0..=1.03).contains(&product.powf(1.0 / 7.0)), "{}", product.powf(1.0 / 7.0));
    assert_eq!(report(&bundled("resnet50-fixed", &[]))["warm_backend_calls"], 0);
}

#[test]
fn real_jobs_verify_under_the_limits_that_pytorch_needs() {
    for (name, _, peak, percent) in TRACES {
        let limit = peak * percent / 100;
        let report =
            report(&bundled(name, &["--verify", "--passes", "1", "--limit", &limit.to_string()]));
        assert_eq!(report["verified"], true, "{name}");
        assert!(report["peak_reserved_bytes"].as_u64().unwrap() <= limit, "{name}");
    }
}

#[test]
fn the_first_pass_counts_its_own_backend_calls() {
    let calls = |passes| {
        let report = report(&bundled("resnet50-fixed", &["--passes", passes]));
        report["first_pass_backend_calls"].as_u64().unwrap()
    };
    assert!(calls("1") > 0);

    // This allocator calls the backend at every operation, so later passes would show.
    let options = ["--allocator", "cuda-malloc", "--passes", "5"];
    let report = report(&replay([HEADER, ROWS].concat(), &options));
    let [ops, first, warm] = ["ops", "first_pass_backend_calls", "warm_backend_calls"]
        .map(|key| report[key].as_u64().unwrap());
    assert!(ops / 2 <= first && first < warm, "{report}");
}

#[test]
fn threads_verify_together() {
    let report =
        report(&bundled("table-queries", &["--verify", "--passes", "2", "--threads", "4"]));
    assert_eq!((&report["ops"], &report["verified"]), (&(4 * 14878).into(), &true.into()));
}

#[test]
fn every_allocator_verifies_with_guards_and_poison() {
    let mut reserved = std::collections::HashSet::new();
    for kind in ["best-fit", "region", "cuda-malloc", "cuda-malloc-async"] {
        let options = ["--allocator", kind, "--guard", "--poison", "--verify", "--passes", "2"];
        let output = bundled("table-queries", &options);
        assert_eq!(figures(&output), [14878, 4795414379]);
        let report = report(&output);
        assert_eq!(report["allocator"], kind);
        assert!(["guard", "poison", "verified"].iter().all(|key| report[key] == true));
        assert!(
            reserved.insert(report["peak_reserved_bytes"].as_u64()),
            "{kind} is another's twin"
        );
    }
    let options = ["--allocator", "CUDA_malloc", "--guard", "--verify"];
    let output = on_file("replay", [HEADER, ROWS].concat(), &options);
    assert!(stdout(&output).contains("allocator       cuda-malloc, with guards"));
    assert!(stdout(&output).lines().last().unwrap().starts_with("verified"));
}

#[test]
fn guards_take_room_and_poison_takes_calls() {
    let log = log([("allocate", 0, 2)]);
    let figure =
        |options: &[&str], key: &str| report(&replay(&log, options))[key].as_u64().unwrap();
    assert_eq!(figure(&[], "peak_reserved_bytes"), 2 * MIB);
    assert_eq!(figure(&["--guard"], "peak_reserved_bytes"), 4 * MIB);
    assert!(figure(&["--poison"], "warm_backend_calls") > figure(&[], "warm_backend_calls"));
}

#[test]
fn the_environment_changes_nothing() {
    let file = saved([HEADER, ROWS].concat());
    for (command, key) in [
        ("replay", "peak_reserved_bytes"),
        ("explain", "tightfit_peak_reserved_bytes"),
        ("compare", "allocators"),
    ] {
        let [plain, set] = ["", "allocator=region,limit=2MiB,nonsense"].map(|settings| {
            let mut command = tightfit(&[command, "--json"]);
            report(&command.arg(file.path()).env("TIGHTFIT", settings).output().unwrap())
        });
        assert!(plain[key] == set[key] && !set[key].is_null(), "{command}");
    }
}

#[test]
fn the_report_has_its_fields_and_names_the_device() {
    let [one, two] =
        ["1", "2"].map(|passes| report(&replay([HEADER, ROWS].concat(), &["--passes", passes])));
    assert_eq!((&one["device"], &one["warm_ns_per_op"]), (&"mock".into(), &Value::Null));
    for key in ["peak_reserved_bytes", "first_pass_ms", "warm_ns_per_op", "warm_backend_calls"] {
        assert!(two[key].is_number(), "{key}");
    }
}

#[test]
fn the_json_has_the_warnings_of_the_text() {
    let late_and_cut = log([("free", 0, 2), ("allocate", 4, 2)]) + "1,0,alloc";
    let said = stderr(&on_file("replay", &late_and_cut, &[]));
    let warnings: Vec<_> = said.lines().filter_map(|line| line.strip_prefix("warning: ")).collect();
    assert!(warnings.len() == 2 && said.contains("the log starts late"), "{said}");
    assert_eq!(report(&replay(&late_and_cut, &[]))["warnings"], serde_json::json!(warnings));
}

#[test]
fn the_mock_grows_to_the_limit() {
    let log = format!("{HEADER}1,0,allocate,0x1,{},0\n", 100u64 << 30);
    assert_fails(&replay(&log, &[]), 1, "can never fit in the 80 GiB");
    assert_eq!(figures(&replay(&log, &["--limit", "141GiB"])), [2, 100 << 30]);
}

#[test]
fn bad_options_exit_with_2() {
    let clean = [HEADER, ROWS].concat();
    assert_fails(&replay(&clean, &["--limit", "lots"]), 2, "write a size like 6GiB");
    assert_fails(&replay(&clean, &["--limit", "6"]), 2, "a limit of 6 B holds nothing");
    assert_fails(&replay(&clean, &["--allocator", "regoin"]), 2, "region");
    assert_fails(&replay(&clean, &["--allocator", "region", "--slack", "5%"]), 2, "do not apply");
    assert_fails(&replay(&clean, &["--passes", "0"]), 2, "--passes");
    let no_gpu =
        if cfg!(feature = "cuda") { "no usable device" } else { "this tightfit was built" };
    assert_fails(&replay(&clean, &["--device", "cuda"]), 2, &format!("error: {no_gpu}"));
}

#[test]
fn running_out_of_memory_exits_with_1() {
    for threads in ["1", "3"] {
        assert_fails(
            &replay([HEADER, ROWS].concat(), &["--limit", "4MiB", "--threads", threads]),
            1,
            "out of device memory",
        );
    }
    let huge = format!("{HEADER}{ROWS}1,0,allocate,0x1,{},0\n", u64::MAX);
    assert_fails(
        &replay(huge, &[]),
        1,
        "line 6, pass 1: out of device memory: 16.00 EiB requested, which can never fit",
    );
}
