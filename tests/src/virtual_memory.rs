//! What virtual memory must give.

use tightfit_core::Slack;
use tightfit_core::backend::DeviceMemory;

use crate::support::{builder_on, random_bytes, read};

pub fn a_page_is_the_same_at_every_address(device: impl DeviceMemory) {
    let vm = device.virtual_memory().expect("the device has no virtual memory");
    let granule = device.info().granularity;
    let [small, large] = [1, 2].map(|n| (vm.create_page(n * granule).unwrap(), n * granule));
    let size = 3 * granule;
    let [home, view] = [(); 2].map(|()| vm.reserve(size).unwrap());
    assert!(home != 0 && home.is_multiple_of(granule));
    let mappings = [(home, small), (home + small.1, large), (view, large), (view + large.1, small)];
    let mut bytes = random_bytes(0, size as usize);
    // SAFETY: the pages and ranges are ours and idle, and are taken down in the reverse order.
    unsafe {
        mappings.iter().for_each(|&(at, (page, size))| vm.map(at, size, page).unwrap());
        device.write(home, &bytes).unwrap();
        bytes.rotate_left(granule as usize);
        assert!(read(&device, view, size) == bytes);
        mappings.iter().for_each(|&(at, (_, size))| vm.unmap(at, size).unwrap());
        [small, large].into_iter().for_each(|(page, size)| vm.release_page(page, size).unwrap());
        [home, view].into_iter().for_each(|range| vm.unreserve(range, size).unwrap());
    }
}

pub fn free_pages_move_and_live_data_stays(device: impl DeviceMemory + Clone) {
    let granule = device.info().granularity;
    let builder = builder_on(&device).page_size(granule).slack(Slack::Bytes(0));
    let runtime = builder.build().unwrap();
    let stream = runtime.stream().unwrap();
    // Sizes that are not whole pages, so that moved blocks share pages with live ones.
    let contents = |seed| random_bytes(seed, 5 * granule as usize / 2 + 256);
    let blocks: Vec<_> =
        (0..12).map(|seed| (seed, stream.upload(&contents(seed)).unwrap())).collect();
    let kept: Vec<_> = blocks.into_iter().filter(|(seed, _)| seed % 2 == 1).collect();
    let reserved = runtime.stats().reserved;
    for seed in [100, 101] {
        let large = random_bytes(seed, 6 * granule as usize + 1000);
        assert!(stream.download(&stream.upload(&large).unwrap()).unwrap() == large);
    }
    assert_eq!(runtime.stats().reserved, reserved);
    assert!(runtime.trim().unwrap() >= 6 * granule);
    for (seed, buffer) in &kept {
        assert!(stream.download(buffer).unwrap() == contents(*seed));
    }
}
