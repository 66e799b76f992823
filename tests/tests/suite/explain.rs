//! The report of a live runtime, and its short form in the out-of-memory error.

use std::sync::{Arc, Mutex, OnceLock};

use tightfit::{
    AllocatorKind, OutOfMemory, Runtime, RuntimeBuilder, Stream, Verdict, gib, mib, mock,
};

use crate::rig::{free, out_of_memory, queue};

fn start(configure: impl FnOnce(RuntimeBuilder) -> RuntimeBuilder) -> (Runtime, Stream) {
    let builder = Runtime::builder(mock::Device::new()).limit(mib(512));
    crate::rig::start(configure(builder))
}

fn assert_says(text: impl ToString, words: &str) {
    assert!(text.to_string().contains(words), "{words:?} is not in: {}", text.to_string());
}

/// Works in 20 MiB, and returns 2 MiB more.
fn step(runtime: &Runtime, stream: &Stream) -> tightfit::Result<u64> {
    let work = stream.allocate(mib(20))?;
    let result = stream.allocate(mib(2));
    free(runtime, work);
    result
}

#[test]
fn a_full_pool_names_its_largest_holders_with_every_kind() {
    for &kind in AllocatorKind::ALL {
        let (runtime, stream) = start(|builder| builder.allocator(kind));
        for size in [64, 256, 64, 32, 2] {
            stream.allocate(mib(size)).unwrap();
        }
        let failure = out_of_memory(stream.allocate(mib(128)));
        let holders = "Most is held by: 1 block of 256 MiB; 2 blocks of 64 MiB; 1 block of 32 MiB";
        assert!(failure.to_string().ends_with(holders), "{failure}");
        let explanation = runtime.explain_failure(&failure);
        assert_eq!(explanation.verdict(), Verdict::Full, "{kind}");
        assert_says(&explanation, "128 MiB finds no room with 418 MiB live");
        assert_says(&explanation, "128 MiB  30.6%       2 blocks  64 MiB each");
        assert_eq!(runtime.explain().verdict(), Verdict::Healthy);
    }
}

#[test]
fn sites_are_named_where_they_are_kept() {
    let (runtime, stream) = start(|builder| builder.sites(true));
    let (_large, line) = ([100, 200].map(|size| stream.uninit::<u8>(size << 20).unwrap()), line!());
    let _small = stream.uninit::<u8>(200 << 20).unwrap();
    let site = format!("{}:{line}:", file!());
    assert_says(out_of_memory(stream.allocate(mib(20))), &format!("by: 300 MiB from {site}"));
    assert_says(runtime.explain(), &format!("300 MiB  60.0%       2 blocks  {site}"));
}

#[test]
fn a_request_beyond_the_limit_could_never_fit() {
    let (runtime, stream) = start(|builder| builder);
    stream.allocate(mib(1)).unwrap();
    let failure = out_of_memory(stream.allocate(gib(1)));
    assert!(!failure.to_string().contains("held by"));
    assert_says(runtime.explain_failure(&failure), "1 GiB could never fit in the 512 MiB");
}

#[test]
fn a_device_that_others_have_filled_is_only_full() {
    let device = mock::Device::builder().capacity(mib(512)).build();
    let [ours, theirs] = [(); 2].map(|()| Runtime::builder(device.clone()).build().unwrap());
    theirs.stream().unwrap().allocate(mib(400)).unwrap();
    let failure = out_of_memory(ours.stream().unwrap().allocate(mib(200)));
    assert_eq!(ours.explain_failure(&failure).verdict(), Verdict::Full);
}

#[test]
fn holes_that_cannot_be_joined_are_fragmentation() {
    let (runtime, stream) = start(|builder| builder);
    let blocks: Vec<u64> = (0..512).map(|_| stream.allocate(mib(1)).unwrap()).collect();
    blocks.into_iter().step_by(2).for_each(|block| free(&runtime, block));
    let failure = out_of_memory(stream.allocate(mib(100)));
    assert_eq!(runtime.explain_failure(&failure).verdict(), Verdict::Fragmented);
}

#[test]
fn frees_are_pending_for_as_long_as_another_stream_is_busy() {
    let (runtime, stream) = start(|builder| builder);
    let other = runtime.stream().unwrap();
    for (size, verdict) in [(1, Verdict::Healthy), (100, Verdict::PendingFrees)] {
        let hold = queue(&other).hold();
        let block = stream.allocate(mib(size)).unwrap();
        other.mark_use(block).unwrap();
        queue(&other).launch("work", |_| ()).unwrap();
        free(&runtime, block);
        assert_eq!(runtime.explain().verdict(), verdict);
        drop(hold);
        queue(&other).synchronize().unwrap();
        assert_eq!(runtime.explain().verdict(), Verdict::Healthy);
    }
}

#[test]
fn a_leak_shows_before_and_when_memory_runs_out() {
    let (runtime, stream) = start(|builder| builder);
    (0..60).for_each(|_| _ = step(&runtime, &stream).unwrap());
    let explanation = runtime.explain();
    assert_eq!(explanation.verdict(), Verdict::Leak);
    assert_says(&explanation, "rose 59 times, from 2 MiB to 120 MiB");
    assert_says(&explanation, "and kept:\n      118 MiB 100.0%      59 blocks  2 MiB each");
    let failure = (0..300).find_map(|_| step(&runtime, &stream).err()).unwrap();
    assert_says(failure, "Memory has grown like a leak, from 2 MiB to 462 MiB. Most is held by");
}

#[test]
fn one_forward_pass_is_no_leak_however_little_each_layer_keeps() {
    // Activations, a long sequence without weights to speak of, and checkpoints.
    for (weights, layers, work, kept) in [(40, 30, 3, 4), (1, 200, 3, 2), (90, 32, 40, 2)] {
        let (runtime, stream) = start(|builder| builder);
        (0..weights).for_each(|_| _ = stream.allocate(mib(1)).unwrap());
        for _ in 0..layers {
            let work = stream.allocate(mib(work)).unwrap();
            stream.allocate(mib(kept)).unwrap();
            free(&runtime, work);
        }
        assert_eq!(runtime.explain().verdict(), Verdict::Undecided);
        assert_says(runtime.explain(), "the layers of one pass keep blocks in the same way");
        let failure = out_of_memory(stream.allocate(mib(400)));
        assert_eq!(runtime.explain_failure(&failure).verdict(), Verdict::Full);
        assert!(!failure.to_string().contains("leak"), "{failure}");
    }
}

#[test]
fn a_leak_that_starts_late_shows_and_one_that_has_stopped_does_not() {
    let (runtime, stream) = start(|builder| builder);
    (0..90).for_each(|_| _ = stream.allocate(mib(1)).unwrap());
    let work = |steps, leaks| {
        for _ in 0..steps {
            let blocks = [(); 12].map(|()| stream.allocate(mib(4)).unwrap());
            blocks.into_iter().for_each(|block| free(&runtime, block));
            (0..leaks).for_each(|_| _ = stream.allocate(mib(2)).unwrap());
        }
        runtime.explain().verdict()
    };
    let verdicts = [work(100, 0), work(30, 1), work(30, 0)];
    assert_eq!(verdicts, [Verdict::Healthy, Verdict::Leak, Verdict::Healthy]);
}

#[test]
fn a_steady_job_and_an_empty_runtime_are_healthy() {
    let (runtime, stream) = start(|builder| builder.quarantine(mib(200)));
    assert_says(runtime.explain(), "Nothing is wrong.");
    stream.allocate(mib(100)).unwrap();
    for _ in 0..60 {
        free(&runtime, step(&runtime, &stream).unwrap());
        assert_eq!(runtime.explain().verdict(), Verdict::Healthy);
    }
}

#[test]
fn a_spill_hook_may_ask() {
    let (known, verdict) = (Arc::new(OnceLock::<Runtime>::new()), Arc::new(Mutex::new(None)));
    let hook = {
        let (known, verdict) = (Arc::downgrade(&known), verdict.clone());
        move |failure: &OutOfMemory| {
            let explanation = known.upgrade().unwrap().get().unwrap().explain_failure(failure);
            *verdict.lock().unwrap() = Some(explanation.verdict());
            false
        }
    };
    let (runtime, stream) = start(|builder| builder.spill_hook(hook));
    known.set(runtime).unwrap();
    stream.allocate(mib(500)).unwrap();
    out_of_memory(stream.allocate(mib(20)));
    assert_eq!(*verdict.lock().unwrap(), Some(Verdict::Full));
}
