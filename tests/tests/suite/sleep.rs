//! Tags, and memory that leaves the device and comes back to the same addresses.

use std::sync::Arc;
use std::time::Duration;

use tightfit::Contents::{Discard, Keep};
use tightfit::backend::DeviceMemory;
use tightfit::framework::Framework;
use tightfit::{
    AllocatorKind, Array, Buffer, Contents, Error, HostArray, Report, Runtime, Slack, Stream, Tag,
    gib, mib, mock,
};

use crate::rig::{Reports, Rig, free, holds, on_both, out_of_memory, start};

on_both!(
    a_graph_replays_after_its_tag_has_slept,
    discarded_contents_read_as_zero,
    many_sleeps_leave_memory_level,
    moved_and_overflowed_pages_sleep_too,
    every_use_of_a_sleeping_buffer_is_an_error,
    the_whole_pool_sleeps_without_a_tag,
    guards_are_checked_before_a_sleep_and_raise_no_false_alarm,
    a_capture_refuses_a_sleep,
);

const MIB: usize = 1 << 20;

fn sleep(tag: &Tag, contents: Contents) {
    // SAFETY: tests launch nothing on a tag's memory while it sleeps.
    unsafe { tag.sleep(contents) }.unwrap();
}

fn tagged(runtime: &Runtime, stream: &Stream, name: &str) -> (Tag, Stream) {
    let tag = runtime.tag(name).unwrap();
    (tag.clone(), stream.tagged(&tag).unwrap())
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|i| (i / 1021) as u8).collect()
}

fn filled(stream: &Stream, len: usize, byte: u8) -> Buffer<u8> {
    let mut buffer = stream.uninit(len).unwrap();
    stream.fill_bytes(&mut buffer, byte).unwrap();
    buffer
}

#[track_caller]
fn assert_asleep<T: std::fmt::Debug>(result: tightfit::Result<T>) {
    assert!(matches!(result, Err(Error::Asleep { .. })), "{result:?}");
}

fn a_graph_replays_after_its_tag_has_slept(rig: &dyn Rig) {
    let (runtime, stream) = start(rig.builder().limit(mib(64)));
    let (tag, model) = tagged(&runtime, &stream, "model");
    let (weights, mut output) =
        (model.upload(&pattern(9 * MIB)).unwrap(), filled(&model, 9 * MIB, 0));
    let launch = rig.capture(&model, &mut || {
        let mut temporary = model.uninit(9 * MIB).unwrap();
        model.copy(&mut temporary, &weights).unwrap();
        model.copy(&mut output, &temporary).unwrap();
    });
    let held = tag.stats().reserved;
    sleep(&tag, Keep);
    assert_eq!((runtime.stats().reserved, runtime.stats().asleep), (0, held));

    let other = filled(&stream, 60 * MIB, 5);
    assert_eq!(out_of_memory(tag.wake()).requested, held);
    assert!(tag.is_asleep() && holds(&stream, &other, 5));
    drop(other);
    tag.wake().unwrap();
    launch();
    assert!(stream.download(&output).unwrap() == pattern(9 * MIB));
    assert_eq!((runtime.stats().asleep, runtime.audit()), (0, Ok(())));
}

#[test]
fn a_wake_fails_whole_while_another_process_has_the_memory() {
    let gpu = mock::Device::builder().capacity(mib(64)).build();
    let (runtime, stream) = start(gpu.builder());
    let (tag, kv) = tagged(&runtime, &stream, "kv");
    let cache = kv.upload(&pattern(40 * MIB)).unwrap();
    sleep(&tag, Keep);
    let taken = gpu.allocate(mib(40)).unwrap();
    let failure = out_of_memory(tag.wake());
    assert_eq!(
        (failure.requested, failure.ceiling, gpu.usage().bytes),
        (mib(40), mib(24), mib(40))
    );
    // SAFETY: nothing has used it.
    unsafe { gpu.release(taken, mib(40)) }.unwrap();
    tag.wake().unwrap();
    assert!(stream.download(&cache).unwrap() == pattern(40 * MIB));
}

fn discarded_contents_read_as_zero(rig: &dyn Rig) {
    let (runtime, stream) = start(rig.builder());
    let [(kv, on_kv), (weights, on_weights)] =
        ["kv", "weights"].map(|n| tagged(&runtime, &stream, n));
    let blocks =
        [&on_kv, &on_weights, &stream].map(|on| [100, 5 * MIB].map(|len| filled(on, len, 7)));
    sleep(&kv, Discard);
    assert_eq!(runtime.stats().host, 0);
    sleep(&weights, Keep);
    kv.wake().unwrap();
    assert!(weights.is_asleep() && !kv.is_asleep());
    weights.wake().unwrap();
    for (blocks, byte) in blocks.iter().zip([0, 7, 7]) {
        assert!(blocks.iter().all(|block| holds(&stream, block, byte)));
    }
}

fn many_sleeps_leave_memory_level(rig: &dyn Rig) {
    let (runtime, stream) = start(rig.builder());
    let (tag, on) = tagged(&runtime, &stream, "t");
    let (kept, mut levels) = (filled(&on, 6 * MIB, 3), Vec::new());
    for _ in 0..200 {
        let (buffer, raw) = (filled(&on, 4 * MIB, 1), on.allocate(100).unwrap());
        // The second of each changes nothing.
        [Keep, Discard].into_iter().for_each(|contents| sleep(&tag, contents));
        assert_asleep(on.allocate(100));
        drop(buffer);
        free(&runtime, raw);
        tag.wake().and_then(|()| tag.wake()).unwrap();
        let usage = runtime.device_usage().unwrap();
        levels.push((usage.bytes, usage.host_page_bytes, usage.address_bytes));
    }
    assert!(levels[1..].iter().all(|level| *level == levels[1]), "{levels:?}");
    assert!(holds(&stream, &kept, 3) && tag.stats().host > 0);
    runtime.trim().unwrap();
    assert_eq!((runtime.stats().host, tag.stats().reserved), (0, mib(6)));
}

fn moved_and_overflowed_pages_sleep_too(rig: &dyn Rig) {
    let builder = rig.builder().limit(mib(32)).overflow(mib(32)).slack(Slack::Bytes(0));
    let (runtime, stream) = start(builder.on_report(|_| ()));
    let (tag, on) = tagged(&runtime, &stream, "t");
    let row = Vec::from_iter((0..8).map(|_| filled(&on, 4 * MIB, 1)));
    let kept = Vec::from_iter(row.into_iter().step_by(2));
    let [moved, split] = [11, 12].map(|size| on.upload(&pattern(size * MIB)).unwrap());
    assert_eq!(tag.stats().host_in_use, mib(8));
    sleep(&tag, Keep);
    runtime.trim().and_then(|_| tag.wake()).unwrap();
    assert!([&moved, &split].iter().all(|b| stream.download(b).unwrap() == pattern(b.len())));
    sleep(&tag, Discard);
    tag.wake().unwrap();
    assert!(kept.iter().chain([&moved, &split]).all(|block| holds(&stream, block, 0)));
}

fn every_use_of_a_sleeping_buffer_is_an_error(rig: &dyn Rig) {
    let (runtime, stream) = start(rig.builder());
    let (tag, on) = tagged(&runtime, &stream, "kv");
    let (mut buffer, mut awake) = (filled(&on, 64, 1), filled(&stream, 64, 2));
    sleep(&tag, Keep);
    assert_eq!(
        stream.download(&buffer).unwrap_err().to_string(),
        "the tag kv is asleep: wake it first"
    );
    assert_asleep(stream.fill_bytes(&mut buffer, 0));
    assert_asleep(stream.copy(&mut awake, &buffer));
    assert_asleep(stream.copy(&mut buffer, &awake));
    assert_asleep(stream.write(&mut buffer, &[0; 64]));
    assert_asleep(stream.start_download(&buffer));
    assert_asleep(buffer.address_for_read(&stream));
    assert_asleep(buffer.address_for_write(&stream));
    assert_asleep(on.upload(&[1u8]));
    assert_asleep(runtime.private_pool().unwrap().allocate(&on, 1));
    tag.wake().unwrap();
    assert!(holds(&stream, &buffer, 1) && holds(&stream, &awake, 2));
}

fn the_whole_pool_sleeps_without_a_tag(rig: &dyn Rig) {
    let (runtime, stream) = start(rig.builder());
    let ((tag, on), moved) = (tagged(&runtime, &stream, "t"), runtime.stream().unwrap());
    runtime.give_shard(&moved);
    let blocks = [&stream, &on, &moved].map(|on| filled(on, MIB, 4));
    drop(filled(&stream, 64, 0));
    // SAFETY: nothing is launched until the wake.
    unsafe { runtime.sleep(Keep) }.unwrap();
    assert_eq!(runtime.device_usage().unwrap().bytes, 0);
    [&stream, &on, &moved].into_iter().for_each(|on| assert_asleep(on.allocate(64)));
    tag.wake().unwrap();
    assert_asleep(stream.download(&blocks[0]));
    runtime.wake().unwrap();
    assert!(blocks.iter().all(|block| holds(&stream, block, 4)));
}

fn guards_are_checked_before_a_sleep_and_raise_no_false_alarm(rig: &dyn Rig) {
    let reports = Reports::default();
    let (runtime, stream) = start(reports.attach(rig.builder()).guard(true).quarantine(mib(1)));
    let (tag, on) = tagged(&runtime, &stream, "t");
    let mut blocks = Vec::from_iter((0..4).map(|_| filled(&on, 1000, 1)));
    blocks.pop();
    sleep(&tag, Keep);
    assert_asleep(blocks[0].check());
    blocks.pop();
    runtime.check_all().and_then(|()| tag.wake()).unwrap();
    rig.poke(&stream, blocks[0].address() + 1000, 0);
    sleep(&tag, Discard);
    let [Report::Damage(damage)] = &reports.take()[..] else { panic!("not one report") };
    assert!(damage.to_string().contains("with the tag t"), "{damage}");
    tag.wake().and_then(|()| runtime.check_all()).unwrap();
    assert!(holds(&stream, &blocks[1], 0));
    drop(blocks);
    assert_eq!((runtime.check_all(), reports.take()), (Ok(()), vec![]));
}

fn a_capture_refuses_a_sleep(rig: &dyn Rig) {
    let (runtime, stream) = start(rig.builder());
    let (tag, on) = tagged(&runtime, &stream, "t");
    let mut buffer = filled(&on, 64, 1);
    let launch = rig.capture(&stream, &mut || {
        // SAFETY: it fails.
        assert_eq!(unsafe { tag.sleep(Keep) }, Err(Error::Capturing));
        stream.fill_bytes(&mut buffer, 2).unwrap();
    });
    launch();
    assert!(holds(&stream, &buffer, 2));
}

#[test]
fn a_sleep_that_cannot_keep_the_contents_changes_nothing() {
    let device = mock::Device::builder;
    for (gpu, words) in [
        (device().host_pages(false).build(), "can only discard"),
        (device().host_capacity(mib(300)).build(), "out of host memory: 64 MiB"),
    ] {
        let (runtime, stream) = start(gpu.builder());
        let (tag, on) = tagged(&runtime, &stream, "t");
        let buffer = filled(&on, 64 * MIB, 1);
        // SAFETY: it fails.
        let error = unsafe { tag.sleep(Keep) }.unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
        assert!(holds(&stream, &buffer, 1) && gpu.usage().host_page_bytes == 0);
        sleep(&tag, Discard);
    }
}

#[test]
fn figures_and_reports_are_kept_by_tag() {
    let (runtime, stream) = start(mock::Device::new().builder());
    let (tag, on) = tagged(&runtime, &stream, "kv");
    let (inside, outside) = (on.allocate(gib(1)).unwrap(), stream.allocate(mib(2)).unwrap());
    let names = [inside, outside].map(|addr| runtime.allocation(addr).unwrap().tag);
    assert_eq!(names, [Some("kv".into()), None]);
    assert_eq!((tag.stats().in_use, runtime.stats().in_use), (gib(1), gib(1) + mib(2)));
    assert!(runtime.explain().to_string().contains("kv: 1 GiB in use"));
    assert_eq!(runtime.tag("kv").unwrap().stats(), tag.stats());
}

#[test]
fn tags_have_plain_names_and_a_limit() {
    let gpu = mock::Device::new();
    let (runtime, stream) = start(gpu.builder());
    for name in ["", "a,b", "two words", "line\n", &"x".repeat(65)] {
        assert!(matches!(runtime.tag(name), Err(Error::BadSetting(_))), "{name}");
    }
    for index in 0..48 {
        let (tag, on) = tagged(&runtime, &stream, &format!("größe/{index}"));
        on.allocate(256).unwrap();
        assert_eq!(tag.stats().live_allocations, 1);
    }
    assert!(matches!(runtime.tag("more"), Err(Error::Unsupported(_))));
    assert_eq!(runtime.tags()[47].name(), "größe/47");
    let (other, stream) = start(gpu.builder().allocator(AllocatorKind::Region));
    assert!(matches!(other.tag("t"), Err(Error::Unsupported(_))));
    assert_eq!(stream.tagged(&runtime.tags()[0]), Err(Error::WrongRuntime));
}

#[test]
fn a_discard_ends_a_kept_host_copy() {
    let (runtime, stream) = start(mock::Device::new().builder());
    let tag = runtime.tag("t").unwrap();
    let host =
        HostArray::from_buffer(stream.host_pool().copy_of(&[1u8, 2]).unwrap(), &[2]).unwrap();
    let value = stream.tagged(&tag).unwrap().upload_and_keep(host.into()).unwrap();
    // SAFETY: nothing is queued.
    unsafe { tag.sleep(Discard) }.and_then(|()| tag.wake()).unwrap();
    let mut back = [9u8; 2];
    stream.read_value(&mut Array::from_mut_slice(&mut back, &[2]).unwrap().into(), &value).unwrap();
    let on_device = stream.download(value.arrays().next().unwrap().bytes()).unwrap();
    assert_eq!(back[..], on_device[..]);
}

#[test]
fn a_failed_sleep_keeps_no_host_memory() {
    let gpu = mock::Device::builder().host_capacity(mib(360)).build();
    let (runtime, stream) = start(gpu.builder());
    stream.allocate(mib(64)).unwrap();
    stream.tagged(&runtime.tag("t").unwrap()).unwrap().allocate(mib(64)).unwrap();
    // SAFETY: it fails.
    unsafe { runtime.sleep(Keep) }.unwrap_err();
    assert_eq!(gpu.usage().host_page_bytes, 0);
}

#[test]
fn a_sleep_waits_for_a_recorded_stream_of_another_device() {
    let gpus = [(); 2].map(|()| mock::Device::new());
    let runtimes = gpus.each_ref().map(|gpu| gpu.builder().build().unwrap());
    let [own, other] = runtimes.clone().map(Framework::new);
    let (far, (sender, has_run)) = (gpus[1].stream(), std::sync::mpsc::channel());
    let block =
        own.allocate(&own.stream(Arc::new(gpus[0].stream()), true).unwrap(), None, 1).unwrap();
    own.record_stream(block, &other.stream(Arc::new(far.clone()), true).unwrap()).unwrap();
    let hold = far.hold();
    far.launch("a peer's read", move |_| sender.send(()).unwrap()).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| (std::thread::sleep(Duration::from_millis(50)), drop(hold)));
        // SAFETY: nothing is queued from here on.
        unsafe { runtimes[0].sleep(Keep) }.unwrap();
        assert_eq!(has_run.try_recv(), Ok(()));
    });
}
