//! Reading the Chrome traces of PyTorch's profiler.

use serde_json::{Value, json};

use crate::support::*;

/// On GPU 1. Sizes are MiB; `totals` are what is allocated and reserved afterwards.
fn memory(time: u64, at: u64, bytes: i64, totals: [u64; 2]) -> Value {
    let args = json!({
        "Device Type": 1, "Device Id": 1, "Addr": (1 << 46) + at * MIB, "Bytes": bytes << 20,
        "Total Allocated": totals[0] * MIB, "Total Reserved": totals[1] * MIB,
    });
    json!({ "ph": "i", "name": "[memory]", "pid": 9, "tid": 9, "ts": time, "args": args })
}

fn call(category: &str, name: &str, [start, end]: [u64; 2], from: &str) -> Value {
    let args = json!({ "CallFrom": from });
    json!({ "ph": "X", "cat": category, "name": name, "tid": 9, "ts": start, "dur": end - start, "args": args })
}

/// 100 MiB are there before it starts, of which 8 are freed. It peaks at 142.
fn events() -> Vec<Value> {
    let mut on_cpu = memory(11, 7, 999, [999, 0]);
    on_cpu["args"]["Device Type"] = 0.into();
    let node = "autograd::engine::evaluate_function: MmBackward0";
    vec![
        json!({ "ph": "M", "name": "process_name", "pid": "Spans", "tid": "", "args": { "name": "a } \" [" } }),
        call("python_function", "src/train.py(3): step", [0, 25], "main.py:1"),
        call("python_function", "<built-in function linear>", [5, 15], "src/train.py:8"),
        call("cpu_op", "aten::linear", [6, 14], ""),
        with(call("cpu_op", node, [28, 35], ""), "tid", 10),
        with(call("cpu_op", "aten::empty", [29, 31], ""), "tid", 10),
        // Threads are written one after the other.
        with(memory(30, 300, 20, [142, 160]), "tid", 10),
        memory(10, 200, 30, [130, 140]),
        on_cpu,
        memory(20, 0, -8, [122, 140]),
        memory(40, 200, -30, [112, 160]),
    ]
}

fn trace(events: &[Value]) -> String {
    let devices = json!([{ "id": 1, "name": "a GPU", "totalGlobalMem": 200 * MIB }]);
    let trace = json!({ "deviceProperties": devices, "traceEvents": events });
    serde_json::to_string_pretty(&trace).unwrap()
}

#[test]
fn a_trace_reads_the_same_however_it_was_saved() {
    let clean = trace(&events());
    let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        clean.replace('\n', ""),
        format!("```json\n{clean}\n```"),
        clean.replace("src/", "C:\\src\\"),
        json!(events()).to_string(),
    ];
    for file in texts.map(String::into_bytes).into_iter().chain([gzip(&clean), utf16, clean.into()])
    {
        let report = explain(file, &[]);
        assert_eq!(report["peak_requested_bytes"], 142 * MIB);
        assert_eq!(report["original_peak_reserved_bytes"], 160 * MIB);
        let site = |row: &Value| {
            (row["site"].as_str().unwrap().to_owned(), row["bytes"].as_u64().unwrap() / MIB)
        };
        let sites: Vec<_> = report["live_at_peak"].as_array().unwrap().iter().map(site).collect();
        let expected = [
            ("(from before the profiler started)", 92),
            ("train.py:8 step", 30),
            ("MmBackward0", 20),
        ];
        assert_eq!(sites, expected.map(|(site, size)| (site.to_owned(), size)));
        assert!(report["warnings"][0].as_str().unwrap().contains("shows no streams"));
    }
    assert_eq!(figures(&replay(trace(&events()), &["--verify"])), [8, 142 * MIB]);
}

#[test]
fn a_damaged_event_or_a_cut_costs_only_itself() {
    let clean = trace(&events());
    let odd = clean.replace("aten::linear", "lib = Library(\"a\", \"b\")\n(1): <module>");
    let cut = &clean[..clean.len() - 40];
    for (file, warning) in [(&*odd, "damaged events were left out (1)"), (cut, "cut off")] {
        let output = replay(file, &[]);
        assert!(figures(&output)[1] == 142 * MIB && stderr(&output).contains(warning), "{warning}");
    }
}

#[test]
fn events_that_the_profiler_missed_are_owned_up_to() {
    let output = replay(trace(&[memory(1, 0, 4, [4, 8]), memory(2, 0, 6, [50, 60])]), &[]);
    assert!(figures(&output) == [4, 6 * MIB] && stderr(&output).contains("peaks at 50 MiB"));
}

#[test]
fn a_failure_gets_the_verdict_that_the_totals_allow() {
    for (size, verdict) in
        [(300, "never_fits"), (100, "full"), (30, "fragmented"), (60, "undecided")]
    {
        let mut failure = with(memory(50, 0, size, [112, 160]), "name", "[OutOfMemory]");
        failure["args"].as_object_mut().unwrap().remove("Addr");
        let report = explain(trace(&[events(), vec![failure]].concat()), &[]);
        assert_eq!(report["verdict"], verdict);
        assert_eq!(report["failure"]["place"], "event 12");
    }
}

#[test]
fn a_trace_without_memory_says_how_to_record_one() {
    assert_fails(&replay(trace(&events()[..4]), &[]), 2, "profile_memory=True");
    assert_fails(&replay(trace(&events()), &["--gpu", "0"]), 2, "nothing for GPU 0, only for 1");
}
