//! Virtual memory. Addresses belong to the process, but each mock has its own: a range is that of the
//! device whose context was current when it was reserved.

use tightfit_core::backend::{HostPages, VirtualMemory};

use crate::memory::Kind;
use crate::*;

const ON_DEVICE: i32 = 1;

struct Page {
    device: i32,
    mock: u64,
    size: u64,
    is_on_host: bool,
    /// Its handles and its mappings.
    references: u32,
}

#[derive(Default)]
pub struct Pages {
    all: BTreeMap<u64, Page>,
    /// The device of each.
    ranges: BTreeMap<u64, i32>,
    /// For each mapping, a bit for each device that may use it.
    access: BTreeMap<u64, u64>,
}

impl Driver {
    fn page(&mut self, handle: u64) -> Answer<&mut Page> {
        self.pages.all.get_mut(&handle).ok_or(INVALID_VALUE)
    }

    fn release(&mut self, handle: u64) -> Answer {
        self.page(handle)?.references -= 1;
        let Page { device, mock: page, size, is_on_host, references: 0 } = *self.page(handle)?
        else {
            return Ok(());
        };
        self.pages.all.remove(&handle);
        let gpu = self.gpu(device)?;
        // SAFETY: the mock checks it.
        mock(unsafe {
            if is_on_host {
                gpu.release_host_page(page, size)
            } else {
                gpu.release_page(page, size)
            }
        })
    }

    fn mappings(&self, address: u64, size: u64) -> Vec<u64> {
        self.blocks.range(address..address + size).map(|(start, _)| *start).collect()
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAllocationGranularity(
    step: Out<'_, u64>,
    _properties: usize,
    _option: u32,
) -> Code {
    answer(step, |_| Ok(2 << 20))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(address: Out<'_, u64>, size: u64) -> Code {
    answer(address, |driver| {
        let (_, device) = driver.current()?;
        let address = mock(driver.gpu(device)?.reserve(size))?;
        driver.pages.ranges.insert(address, device);
        Ok(address)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressFree(address: u64, size: u64) -> Code {
    call(|driver| {
        let device = driver.pages.ranges.remove(&address).ok_or(INVALID_VALUE)?;
        // SAFETY: the mock checks it.
        mock(unsafe { driver.gpu(device)?.unreserve(address, size) })
    })
}

/// The properties start with a type, handle types, and a location's type and id.
#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(handle: Out<'_, u64>, size: u64, properties: Option<&[i32; 4]>) -> Code {
    answer(handle, |driver| {
        let [.., place, id] = *properties.ok_or(INVALID_VALUE)?;
        require(size > 0 && size.is_multiple_of(2 << 20), INVALID_VALUE)?;
        let is_on_host = place != ON_DEVICE;
        let device = if is_on_host { driver.current()?.1 } else { id };
        let gpu = driver.gpu(device)?;
        let page =
            mock(if is_on_host { gpu.create_host_page(size) } else { gpu.create_page(size) })?;
        let handle = driver.new_handle() as u64;
        driver
            .pages
            .all
            .insert(handle, Page { device, mock: page, size, is_on_host, references: 1 });
        Ok(handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRelease(handle: u64) -> Code {
    call(|driver| driver.release(handle))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRetainAllocationHandle(handle: Out<'_, u64>, address: u64) -> Code {
    answer(handle, |driver| match driver.block_at(address).map(|(_, block)| block.kind) {
        Some(Kind::Mapping { page, .. }) => {
            driver.page(page).map(|p| p.references += 1).map(|()| page)
        }
        _ => Err(INVALID_VALUE),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemMap(address: u64, size: u64, _offset: u64, handle: u64) -> Code {
    call(|driver| {
        let Page { device, mock: page, is_on_host, .. } = *driver.page(handle)?;
        // SAFETY: the mock checks it.
        mock(unsafe { driver.gpu(device)?.map(address, size, page) })?;
        driver.page(handle)?.references += 1;
        driver.add_block(address, size, device, Kind::Mapping { page: handle, is_on_host });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemUnmap(address: u64, size: u64) -> Code {
    call(|driver| {
        driver.mappings(address, size).into_iter().try_for_each(|start| {
            let block = driver.blocks[&start];
            let Kind::Mapping { page, .. } = block.kind else { return Err(INVALID_VALUE) };
            (start + block.size <= address + size).then_some(()).ok_or(INVALID_VALUE)?;
            // SAFETY: the mock checks it.
            mock(unsafe { driver.gpu(block.device)?.unmap(start, block.size) })?;
            driver.blocks.remove(&start);
            driver.pages.access.remove(&start);
            driver.release(page)
        })
    })
}

/// It takes one description: a location's type and id, and flags.
#[unsafe(no_mangle)]
extern "C" fn cuMemSetAccess(address: u64, size: u64, access: &[i32; 3]) -> Code {
    call(|driver| {
        for start in driver.mappings(address, size) {
            *driver.pages.access.entry(start).or_default() |= 1 << access[1];
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAccess(flags: Out<'_, u64>, location: &[i32; 2], address: u64) -> Code {
    answer(flags, |driver| {
        let (start, _) = driver.block_at(address).ok_or(INVALID_VALUE)?;
        Ok(driver.pages.access.get(&start).map_or(0, |devices| 3 * (devices >> location[1] & 1)))
    })
}
