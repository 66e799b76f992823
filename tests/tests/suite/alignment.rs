//! `RuntimeBuilder::alignment` on every kind of allocator, with regions as close together as the
//! driver puts them.

use tightfit::{AllocatorKind, Error, RuntimeBuilder, mock};

use crate::rig::{Rig, free, queue, start};

const SIZES: [u64; 3] = [1000, 3000, 5000];
const ORDERS: [[usize; 3]; 6] = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
const ALIGNMENTS: [u64; 5] = [4096, 2048, 1024, 512, 256];

type Configure = fn(RuntimeBuilder) -> RuntimeBuilder;

/// Declares a module of tests for each way to configure an allocator. Attributes go on the test of
/// frees.
macro_rules! on_allocators {
    ($($(#[$mark:meta])* $name:ident: $configure:expr;)+) => {$(
        mod $name {
            use super::*;

            #[test]
            fn every_block_is_aligned() {
                for alignment in ALIGNMENTS {
                    check_addresses($configure, alignment);
                }
            }

            #[test]
            $(#[$mark])*
            fn a_free_releases_its_own_block_and_no_other() {
                for alignment in ALIGNMENTS {
                    ORDERS.into_iter().for_each(|order| check_frees($configure, alignment, order));
                }
            }
        }
    )+};
}

on_allocators! {
    best_fit: |builder| builder;
    best_fit_in_regions: |builder| builder.virtual_memory(false);
    region: |builder| builder.allocator(AllocatorKind::Region);
    cuda_malloc: |builder| builder.allocator(AllocatorKind::CudaMalloc);
    cuda_malloc_async: |builder| builder.allocator(AllocatorKind::CudaMallocAsync);
}

fn packed_device() -> mock::Device {
    mock::Device::builder().pack_regions(true).build()
}

fn check_addresses(configure: Configure, alignment: u64) {
    let gpu = packed_device();
    let (_runtime, stream) = start(configure(gpu.builder()).alignment(alignment));
    for size in [1, 1000, 3000, 4096, 5000, 70_000, 3_000_000] {
        let buffer = stream.zeros::<u8>(size as usize).unwrap();
        for addr in [stream.allocate(size).unwrap(), buffer.address()] {
            assert_eq!(addr % alignment, 0, "{size} bytes at {addr:#x}, aligned to {alignment}");
        }
    }
    assert_eq!(gpu.check(), Ok(()));
}

fn check_frees(configure: Configure, alignment: u64, order: [usize; 3]) {
    let (gpu, case) = (packed_device(), format!("alignment {alignment}, order {order:?}"));
    let (runtime, stream) = start(configure(gpu.builder()).alignment(alignment));
    let blocks = SIZES.map(|size| stream.allocate(size).unwrap());
    (0..3).for_each(|i| gpu.fill(&stream, blocks[i], SIZES[i], i as u8));

    for (done, &freed) in order.iter().enumerate() {
        free(&runtime, blocks[freed]);
        // Whatever the free let go of is overwritten, or given back to the device.
        let successor = stream.allocate(SIZES[freed]).unwrap();
        gpu.fill(&stream, successor, SIZES[freed], 0xFF);
        free(&runtime, successor);
        runtime.trim().unwrap();
        for &live in &order[done + 1..] {
            let (addr, size, pattern) = (blocks[live], SIZES[live], [live as u8; 4]);
            let is_intact =
                move |memory: &mut mock::Memory<'_>| assert!(memory.is_filled(addr, size, pattern));
            queue(&stream).launch("check a neighbour", is_intact).unwrap();
        }
        assert_eq!((gpu.check(), runtime.audit()), (Ok(()), Ok(())), "{case}");
    }
    let stats = runtime.stats();
    assert_eq!((stats.in_use, stats.reserved, gpu.usage().bytes), (0, 0, 0), "{case}");
}

#[test]
fn an_alignment_that_blocks_cannot_have_is_refused() {
    for kind in AllocatorKind::ALL {
        for alignment in [0, 768, 8192] {
            let built = packed_device().builder().allocator(*kind).alignment(alignment).build();
            assert!(matches!(built, Err(Error::BadSetting(_))), "{kind}, {alignment}");
        }
    }
}
