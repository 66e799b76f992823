//! Exported pages. The mock imports them within the one process.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use tightfit::framework::{Imported, SharedLayout};

use super::*;

/// The mapping, and the block's address in it.
fn share(torch: &Torch, addr: u64, id: u64) -> tightfit::Result<(Imported, u64)> {
    let SharedLayout { size, offset, .. } = torch.framework.shared_layout(addr, id)?;
    let mut pages = torch.framework.import(size)?;
    for index in 0.. {
        let Some((file, size)) = torch.framework.export_page(addr, id, index)? else { break };
        // SAFETY: the descriptor is new, and came with this size.
        unsafe { pages.push(OwnedFd::from_raw_fd(file).as_raw_fd(), size) }?;
    }
    assert_eq!(pages.missing(), 0);
    let start = pages.address() + offset;
    Ok((pages, start))
}

fn id_of(torch: &Torch, addr: u64) -> u64 {
    torch.runtime.allocation(addr).unwrap().id
}

fn name_of(torch: &Torch, addr: u64) -> Option<[u64; 2]> {
    torch.framework.shared_layout(addr, id_of(torch, addr)).unwrap().name
}

#[test]
fn a_shared_block_has_its_owners_bytes_also_if_its_pages_moved_or_it_has_guards() {
    for is_guarded in [false, true] {
        let torch = Torch::new(|b| b.slack(Slack::Bytes(0)).page_size(SIZE).guard(is_guarded));
        let stream = torch.stream(true);
        let blocks = [1, 2, 3, 4].map(|byte| torch.full(&stream, None, mib(7), byte));
        [1, 3].into_iter().for_each(|index| torch.free(blocks[index]));
        let moved = torch.full(&stream, None, mib(11), 5);
        assert!(torch.framework.moved_from(moved).len() > 1);
        assert_eq!(name_of(&torch, moved), None);
        for (addr, size, byte) in [(blocks[2], mib(7), 3), (moved, mib(11), 5)] {
            let (pages, start) = share(&torch, addr, id_of(&torch, addr)).unwrap();
            expect(&stream.0, start, size, byte);
            stream.0.launch("write", move |memory| memory.fill(start, size, [9; 4])).unwrap();
            drop(pages);
            expect(&stream.0, addr, size, 9);
        }
        expect(&stream.0, blocks[0], mib(7), 1);
        assert!(!is_guarded || torch.runtime.check_all().is_ok());
        torch.finish();
    }
}

#[test]
fn a_handle_to_a_freed_block_does_not_reach_its_successor() {
    let torch = Torch::new(|builder| builder);
    let stream = torch.stream(true);
    let addr = torch.full(&stream, None, SIZE, 1);
    let id = id_of(&torch, addr);
    torch.free(addr);
    assert_eq!(torch.full(&stream, None, SIZE, 2), addr);
    assert_eq!(torch.framework.export_page(addr, id, 0), Err(Error::UnknownAddress(addr)));
}

#[test]
fn a_name_for_pages_is_not_given_to_those_that_take_their_place() {
    let torch = Torch::new(|builder| builder.page_size(SIZE));
    let stream = torch.stream(true);
    let name = |addr| name_of(&torch, addr).unwrap();
    let [replaced, kept, first, second] =
        [SIZE, SIZE, 1024, 1024].map(|size| torch.full(&stream, None, size, 1));
    let old = name(replaced);
    assert!(name(first) == name(second) && name(kept) != old);
    torch.free(replaced);
    torch.runtime.trim().unwrap();
    assert_eq!(torch.full(&stream, None, SIZE, 2), replaced);
    assert_ne!(name(replaced), old);
}

#[test]
fn a_failure_at_any_call_leaks_nothing() {
    for skip in 0.. {
        let torch = Torch::new(|builder| builder.page_size(SIZE));
        let (a, b) = (torch.stream(true), torch.stream(false));
        let addr = torch.full(&a, None, 2 * SIZE, 1);
        torch.gpu.inject(skip, DeviceErrorKind::Failed);
        drop(share(&torch, addr, id_of(&torch, addr)));
        let _ = torch.framework.record_stream(addr, &b.1);
        torch.free(addr);
        let _ = torch.runtime.trim();
        let is_past_the_end = torch.gpu.cancel_faults() > 0;
        torch.runtime.trim().unwrap();
        let usage = torch.gpu.usage();
        assert_eq!((usage.bytes, usage.address_bytes), (0, 0), "call {skip}");
        torch.finish();
        if is_past_the_end {
            assert!(skip > 15);
            break;
        }
    }
}
