//! Parts of buffers, casts, and the way to raw memory and back.

use tightfit::{Array, Buffer, ElementType, Error, Shaped, mock};

use crate::rig::{Rig, free, on_both, queue, start};

on_both!(
    a_part_is_copied_in_all_three_directions,
    halves_overlap_and_the_whole_waits_for_both,
    halves_in_a_graph_keep_the_buffer,
    casts_keep_the_bytes_or_refuse,
    a_buffer_becomes_raw_behind_its_users_and_comes_back,
);

fn a_part_is_copied_in_all_three_directions(rig: &dyn Rig) {
    let (_, stream) = start(rig.builder());
    let mut all = stream.upload(&[0u16, 1, 2, 3, 4, 5, 6, 7]).unwrap();
    all.view_mut(3..4).unwrap().write(&stream, &[30]).unwrap();
    let (left, mut right) = all.as_view_mut().split_at(4).unwrap();
    right.view_mut(..2).unwrap().copy_from(&stream, left.as_view().view(2..).unwrap()).unwrap();
    let pinned = stream.host_pool().copy_of(&[70u16]).unwrap();
    let pinned = right.view_mut(3..).unwrap().start_write(&stream, pinned).unwrap().wait().unwrap();
    all.view_mut(..1).unwrap().fill_bytes(&stream, 1).unwrap();
    assert_eq!(stream.download(&all).unwrap(), [257, 1, 2, 30, 2, 30, 6, 70]);
    assert_eq!(
        all.view(6..7).unwrap().start_read(&stream, pinned).unwrap().wait().unwrap()[..],
        [6]
    );
    assert_eq!(all.view(8..).unwrap().download(&stream), Ok(vec![]));
    assert!(all.view(..9).is_none() && all.as_view_mut().split_at(9).is_none());
    assert!(matches!(
        all.view_mut(..2).unwrap().write(&stream, &[1]),
        Err(Error::LengthMismatch { .. })
    ));
}

fn halves_overlap_and_the_whole_waits_for_both(rig: &dyn Rig) {
    let (runtime, own) = start(rig.builder());
    let [slow, fast] = [(); 2].map(|()| runtime.stream().unwrap());
    let (mut all, mut copy) = (own.zeros::<u8>(6).unwrap(), own.zeros::<u8>(6).unwrap());
    own.download(&all).unwrap();
    let hold = rig.hold(&slow);
    let (first, mut last) = all.as_view_mut().split_at(4).unwrap();
    let (mut first, _) = first.split_at(2).unwrap();
    // Both addresses are taken before either kernel is queued.
    let (a, b) = (first.address_for_write(&slow).unwrap(), last.address_for_write(&fast).unwrap());
    rig.fill(&slow, a, 2, 1);
    rig.fill(&fast, b, 2, 2);
    assert_eq!(last.as_view().download(&fast).unwrap(), [2, 2]);
    own.copy(&mut copy, &all).unwrap();
    drop((all, hold));
    assert_eq!(own.download(&copy).unwrap(), [1, 1, 0, 0, 2, 2]);
}

#[test]
fn a_drop_waits_for_the_work_on_a_half_and_a_half_for_that_on_the_whole() {
    for seed in 0..20 {
        let gpu = mock::Device::builder().seed(seed).build();
        let (runtime, own) = start(gpu.builder());
        let [reader, writer] = [(); 2].map(|()| runtime.stream().unwrap());
        let mut all = own.zeros::<u8>(8).unwrap();
        let addr = all.address_for_read(&reader).unwrap();
        queue(&reader)
            .launch("read", move |memory| assert!(memory.is_filled(addr, 8, [0; 4])))
            .unwrap();
        all.as_view_mut().split_at(4).unwrap().1.fill_bytes(&writer, 1).unwrap();
        drop(all);
        own.zeros::<u8>(8).unwrap();
        assert_eq!(gpu.check(), Ok(()));
    }
}

fn halves_in_a_graph_keep_the_buffer(rig: &dyn Rig) {
    let (runtime, stream) = start(rig.builder());
    let mut all = stream.upload(&[1u8, 2, 0, 0]).unwrap();
    let launch = rig.capture(&stream, &mut || {
        let (left, mut right) = all.as_view_mut().split_at(2).unwrap();
        right.copy_from(&stream, left.as_view()).unwrap();
    });
    launch();
    assert_eq!(runtime.stream().unwrap().download(&all).unwrap(), [1, 2, 1, 2]);
    let rejected = all.into_raw().unwrap_err();
    assert!(rejected.error().to_string().contains("a graph uses"));
    assert_eq!(rejected.into_value().map(|all| all.len()), Some(4));
    assert_eq!(runtime.stats().pending, 256);
}

fn casts_keep_the_bytes_or_refuse(rig: &dyn Rig) {
    let (_, stream) = start(rig.builder());
    let mut bytes = stream.upload(&[1u8, 0, 2, 0, 3, 0]).unwrap();
    assert!(
        [1..5, 0..3].into_iter().all(|range| bytes.view(range).unwrap().cast::<u16>().is_none())
    );
    assert!(bytes.as_view().cast::<()>().is_none());
    bytes.view_mut(4..).unwrap().cast::<u16>().unwrap().write(&stream, &[9]).unwrap();
    let halves = bytes.cast::<u32>().unwrap_err().cast::<u16>().unwrap();
    assert_eq!(stream.download(&halves).unwrap(), [1, 2, 9]);

    let small = [1.5, -2.0].map(float8::F8E4M3::from_f32);
    assert_eq!(stream.download(&stream.upload(&small).unwrap()).unwrap(), small);
    let array = Array::from_slice(&small, &[2]).unwrap();
    assert_eq!((array.shape().to_string(), ElementType::F8E5M2.size()), ("f8e4m3[2]".into(), 1));
}

fn a_buffer_becomes_raw_behind_its_users_and_comes_back(rig: &dyn Rig) {
    let (runtime, own) = start(rig.builder());
    let (other, mut buffer) = (runtime.stream().unwrap(), own.zeros::<u8>(4).unwrap());
    let hold = rig.hold(&other);
    other.fill_bytes(&mut buffer, 1).unwrap();
    let addr = buffer.into_raw().unwrap();
    rig.fill(&own, addr, 2, 2);
    // SAFETY: the block is ours, and all its work is behind `own`.
    let back = |stream, len| unsafe { Buffer::<u8>::from_raw(stream, addr, len) };
    assert!(back(&other, 4).is_err() && back(&own, 5).is_err());
    let buffer = back(&own, 4).unwrap();
    assert_eq!(back(&own, 4).unwrap_err(), Error::UnknownAddress(addr));
    drop(hold);
    assert_eq!(other.download(&buffer).unwrap(), [2, 2, 1, 1]);
    free(&runtime, buffer.into_raw().unwrap());
    assert_eq!((runtime.stats().live_allocations, runtime.audit()), (0, Ok(())));
}

#[test]
fn halves_let_finished_streams_go() {
    use tightfit::backend::DeviceStream;
    let held = [false, true].map(|by_halves| {
        let (runtime, own) = start(mock::Device::new().builder());
        let (mut all, mut backends) = (own.zeros::<u8>(8).unwrap(), Vec::new());
        let mut write = |stream: &_| match by_halves {
            true => all.as_view_mut().split_at(4).unwrap().0.fill_bytes(stream, 1).unwrap(),
            false => all.view_mut(..4).unwrap().fill_bytes(stream, 1).unwrap(),
        };
        for _ in 0..100 {
            let stream = runtime.stream().unwrap();
            write(&stream);
            backends.push(queue(&stream).clone());
        }
        for _ in 0..3 {
            write(&own);
            runtime.synchronize().and_then(|()| runtime.trim()).unwrap();
        }
        let _ = runtime.trim();
        backends.iter().filter(|backend| !backend.is_unique()).count()
    });
    assert_eq!(held[1], held[0]);
}

#[test]
fn a_buffer_made_in_a_graph_does_not_become_raw() {
    let gpu = mock::Device::new();
    let ((_, stream), mut made) = (start(gpu.builder()), None);
    let _launch = gpu.capture(&stream, &mut || made = Some(stream.zeros::<u8>(64).unwrap()));
    assert!(made.unwrap().into_raw().is_err());
}
