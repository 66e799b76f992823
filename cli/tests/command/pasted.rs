//! Explaining the text of an out-of-memory error.

use serde_json::{Value, json};

use crate::support::*;

const GIB: u64 = 1 << 30;

/// As since 2.1, on a GPU of 24 GiB. `more` is what stands between the free and the allocated memory.
fn pytorch([requested, free, allocated, cached]: [f64; 4], more: &str) -> String {
    format!(
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {requested:.2} GiB. GPU 1 has a \
         total capacity of 24.00 GiB of which {free:.2} GiB is free. {more}Of the allocated memory \
         {allocated:.2} GiB is allocated by PyTorch, and {cached:.2} GiB is reserved by PyTorch but \
         unallocated. If reserved but unallocated memory is large try setting it."
    )
}

fn outline(report: &Value) -> Value {
    let failure = &report["failure"];
    json!([
        report["verdict"],
        failure["requested_bytes"],
        failure["live_bytes"],
        report["device_bytes"]
    ])
}

#[test]
fn every_wording_reads_the_same_however_it_was_pasted() {
    let newest = pytorch(
        [2.0, 1.0, 16.0, 6.0],
        "Including non-PyTorch memory, this process has 23.00 GiB memory in use. ",
    );
    let oldest = "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB (GPU 1; 24.00 GiB total \
        capacity; 16.00 GiB already allocated; 1024.00 MiB free; 22.00 GiB reserved in total by PyTorch)";
    let wrapped: Vec<_> = newest.as_bytes().chunks(33).map(String::from_utf8_lossy).collect();
    for error in [
        oldest.into(),
        newest.replace("capacity", "capacty"),
        newest.replace("GPU 1", "GPU \0"),
        newest.replace("CUDA", "HIP"),
        newest.replace("16.00", "\x1b[1;36m16.00\x1b[0m"),
        wrapped.join(" │\r\n│ "),
        json!({ "evalue": wrapped.join("\n"), "image": "A".repeat(150_000) }).to_string(),
        format!("{}[rank1]: {newest}", "epoch 1, loss 0.25\n".repeat(9000)),
        format!(
            "{}\n{newest}\nI tried to allocate less. Tried to allocate 5.00 GiB",
            pytorch([9.0; 4], "")
        ),
        newest,
    ] {
        let text = format!("Traceback (most recent call last):\n{error}\nexit code 1\n");
        let report = explain(gzip(text), &[]);
        assert_eq!(outline(&report), json!(["fragmented", 2 * GIB, 16 * GIB, 23 * GIB]), "{error}");
    }
}

#[test]
fn the_figures_decide_the_verdict_and_the_advice() {
    let others = "Process 70 has 20.00 GiB memory in use. Process 71 has 3.00 GiB memory in use. ";
    let graphs = "PyTorch, with 4.00 GiB allocated in private pools (e.g., CUDA Graphs), and";
    let asynchronous = |live| {
        format!(
            "Allocation on device 0 would exceed allowed memory. (out of memory)\n\
             Currently allocated     : {live}.00 GiB\nRequested               : 2.00 GiB\n\
             Device limit            : 24.00 GiB\nFree (according to CUDA): 0 bytes\n\
             PyTorch limit (set by user-supplied memory fraction)\n    : 17179869184.00 GiB"
        )
    };
    for (text, verdict, words) in [
        (pytorch([2.0, 1.0, 22.0, 0.25], ""), "full", "lacks 768 MiB"),
        (pytorch([2.0, 1.0, 16.0, 6.0], ""), "fragmented", "up to 6 GiB that lies idle"),
        (pytorch([1.0, 0.0, 3.0, 0.0], "").replace("24.00", "4.00"), "full", "truly full"),
        (pytorch([30.0, 1.0, 16.0, 6.0], ""), "never_fits", "in the 24 GiB"),
        (pytorch([4.0, 1.0, 2.0, 0.5], others), "full", "other processes         20 GiB"),
        (pytorch([4.0, 1.0, 2.0, 0.5], others), "full", "not of the job's blocks"),
        (
            pytorch([2.0, 1.0, 22.0, 0.0], "").replace("PyTorch, and", graphs),
            "full",
            "18 GiB live and 4 GiB idle",
        ),
        (
            pytorch([2.0, 12.0, 11.0, 0.0], "12.00 GiB allowed; "),
            "full",
            "fraction, which keeps 12 GiB",
        ),
        (pytorch([2.0, 12.0, 11.0, 0.0], ""), "undecided", "the driver had 12 GiB free"),
        (asynchronous(23), "full", "lacks 1 GiB"),
        (asynchronous(3), "undecided", "the other 21 GiB"),
        (asynchronous(3), "undecided", "backend:native"),
        (asynchronous(3).replace(" 0 bytes", " 20.00 GiB"), "undecided", "driver had 20 GiB"),
        (asynchronous(23).replace(" 2.00 GiB", " 9.00 MiB"), "full", "lacks 9 MiB"),
        (pytorch([2.0, 2.01, 21.0, 0.01], ""), "full", "count on those last bytes"),
        (
            pytorch([2.0, 1.0, 16.0, 6.0], "").replace("CUDA", "HIP"),
            "fragmented",
            "try the allocator's setting expandable_segments:True.",
        ),
        (
            pytorch([2.0, 6.0, 6.0, 5.5], "12.00 GiB allowed; "),
            "fragmented",
            "12 GiB that the job can have.\n",
        ),
        ("CUDA out of memory. Tried to allocate 20.00 MiB. GPU ".into(), "undecided", "cut short"),
        (
            "CUDA out of memory. Tried to allocate more than 1EB memory.".into(),
            "never_fits",
            "any GPU",
        ),
        (
            "Allocation was preemptively rejected because of a limit. Requested size: 2.00 GiB"
                .into(),
            "undecided",
            "A request for 2 GiB",
        ),
    ] {
        assert_eq!(explain(&text, &[])["verdict"], verdict, "{text}");
        let output = on_file("explain", &text, &[]);
        for words in [words, "cannot tell whether memory leaks"] {
            assert!(stdout(&output).contains(words), "{words}: {}", stdout(&output));
        }
    }
}

#[test]
fn an_error_that_allows_no_answer_is_named() {
    let apple = |unit| {
        format!(
            "MPS backend out of memory (MPS allocated: 6.00 {unit}, other allocations: 1.00 {unit}, \
             max allowed: 7.50 {unit}). Tried to allocate 1.00 {unit} on private pool."
        )
    };
    for (text, words) in [
        (&*apple("GB"), "Apple's GPU"),
        (&apple("GiB"), "Apple's GPU"),
        ("torch.OutOfMemoryError: Allocation on device ", "backend:native"),
        ("I bfc_allocator.cc:800] InUse at 0x7f00 next 3 of size 2048", "give all of it"),
        ("Out \nof memory while trying to allocate 512 bytes.", "TF_CPP_MIN_LOG_LEVEL=0"),
    ] {
        assert_fails(&on_file("explain", text, &[]), 2, words);
    }
}

#[test]
fn a_limit_asks_about_another_device() {
    let text = pytorch([2.0, 1.0, 22.0, 0.25], "");
    for (limit, verdict) in [("1GiB", "never_fits"), ("16GiB", "full"), ("40GiB", "undecided")] {
        assert_eq!(explain(&text, &["--limit", limit])["verdict"], verdict);
    }
    assert_fails(&on_file("explain", &text, &["--gpu", "0"]), 2, "no error of GPU 0");
}

/// A pool of 8 GiB that holds two blocks of 2 GiB, each with as much free behind it.
fn dump(requested: u64, limit: u64) -> String {
    let (request, limit, chunk) = (requested * GIB, limit * GIB, 2 * GIB);
    let chunks = ["InUse", "Free "]
        .repeat(2)
        .into_iter()
        .map(|state| format!("{state} at 7f00 of size {chunk} next 4"));
    let first = format!(
        "Allocator (GPU_0_bfc) ran out of memory trying to allocate {requested}.00GiB (rounded to {request})requested by op Conv2D"
    );
    let last = [
        format!("2 Chunks of size {chunk} totalling 4.00GiB"),
        "Sum Total of in-use chunks: 4.00GiB".into(),
        format!("Total bytes in pool: {} memory_limit_: {limit} available bytes: 0", 8 * GIB),
        format!(
            "Stats: \nLimit:  {limit}\nInUse:  {}\nMaxInUse:  {}\nLargestFreeBlock:  0",
            4 * GIB,
            6 * GIB
        ),
    ];
    let line =
        |text| format!("2025-01-05 09:48:28.7: I tsl/framework/bfc_allocator.cc:1114] {text}\n");
    [first].into_iter().chain(chunks).chain(last).map(line).collect()
}

#[test]
fn the_dump_of_tensorflow_and_xla_is_explained() {
    for (requested, limit, verdict) in
        [(3, 8, "fragmented"), (5, 8, "full"), (9, 8, "never_fits"), (5, 20, "full")]
    {
        let raised = format!(
            "RESOURCE_EXHAUSTED: Out of memory while trying to allocate {} bytes.",
            requested * GIB
        );
        let report = explain(dump(requested, limit) + &raised, &[]);
        assert_eq!(outline(&report), json!([verdict, requested * GIB, 4 * GIB, 8 * GIB]));
        assert_eq!(report["failed_requests"], 1);
        assert_eq!(report["failure"]["site"], "Conv2D");
        assert_eq!(report["failure"]["largest_free_block_bytes"], 2 * GIB);
        assert_eq!(
            report["error"]["live"],
            json!([{ "block_bytes": 2 * GIB, "blocks": 2, "bytes": 4 * GIB }])
        );
        assert_eq!(report["advice"][0].as_str().unwrap().contains("nvidia-smi"), limit == 20);
    }
    let clean = explain(dump(3, 8), &[]);
    for text in [dump(3, 8).replace(' ', "\u{a0}"), dump(3, 8).replace('\n', "\x1b[0m\r\n")] {
        assert_eq!(explain(text, &[]), clean);
    }
    assert_eq!(outline(&explain(json!([dump(3, 8)]).to_string(), &[])), outline(&clean));

    let end: Vec<_> = dump(3, 8).lines().skip(3).map(String::from).collect();
    let report = explain(end.join("\n"), &[]);
    assert_eq!(outline(&report), json!(["undecided", null, 4 * GIB, 8 * GIB]));
    assert_eq!(report["failure"]["largest_free_block_bytes"], Value::Null);

    let report =
        explain("OOM when allocating tensor with shape[1024,512] and type float on GPU:0", &[]);
    assert_eq!(outline(&report), json!(["undecided", 2 * MIB, null, null]));
    assert!(report["advice"][0].as_str().unwrap().contains("TF_CPP_MIN_LOG_LEVEL=0"));
}

#[test]
fn an_error_has_every_key_of_a_recorded_job_and_cannot_be_run() {
    let text = format!("step 1\n{}", pytorch([2.0, 1.0, 22.0, 0.25], ""));
    let (pasted, recorded) = (explain(&text, &[]), explain(log([("allocate failure", 0, 1)]), &[]));
    for (own, other) in [(&pasted, &recorded), (&pasted["failure"], &recorded["failure"])] {
        other.as_object().unwrap().keys().for_each(|key| assert!(own.get(key).is_some(), "{key}"));
    }
    for command in ["replay", "compare"] {
        assert_fails(&on_file(command, &text, &[]), 2, "error (line 2), which has no allocations");
    }
}
