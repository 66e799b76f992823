//! Stream-ordered allocation.

use tightfit_core::backend::{DriverPool, DriverPools};

use crate::memory::Kind;
use crate::streams::PER_THREAD;
use crate::*;

#[derive(Default)]
pub struct Pools {
    /// Each with its device.
    all: BTreeMap<usize, (i32, Box<dyn DriverPool>)>,
    /// By device.
    default: Vec<usize>,
    current: Vec<usize>,
}

impl Driver {
    fn add_pool(&mut self, device: i32) -> Answer<usize> {
        let (handle, pool) = (self.new_handle(), mock(self.gpu(device)?.create_pool(None))?);
        self.pools.all.insert(handle, (device, pool));
        Ok(handle)
    }

    pub fn add_default_pool(&mut self, device: i32) {
        let pool = self.add_pool(device).expect("the mock has pools");
        self.pools.default.push(pool);
        self.pools.current.push(pool);
    }

    fn pool(&self, handle: usize) -> Answer<&dyn DriverPool> {
        Ok(&*self.pools.all.get(&handle).ok_or(INVALID_VALUE)?.1)
    }

    fn allocate_on(&mut self, size: u64, pool: Option<usize>, stream: usize) -> Answer<u64> {
        let (device, capture) = self.stream(stream).map(|own| (own.device, own.capture))?;
        let (pool, queue) =
            (pool.unwrap_or(self.pools.current[device as usize]), self.queue(stream)?);
        if size == 0 {
            return Ok(0);
        }
        let address = mock(self.pool(pool)?.allocate(size, &queue))?;
        let kind = if capture.is_some() { Kind::Graph } else { Kind::Ordered };
        self.add_block(address, size, device, kind).pool = pool;
        Ok(address)
    }

    pub fn free_on(&mut self, address: u64, stream: usize) -> Answer {
        let (is_captured, queue) = (self.stream(stream)?.capture.is_some(), self.queue(stream)?);
        if address == 0 {
            return Ok(());
        }
        let block = *self.blocks.get(&address).ok_or(INVALID_VALUE)?;
        require(!is_captured || block.kind == Kind::Graph, INVALID_VALUE)?;
        if block.pool == 0 {
            return self.free(address);
        }
        self.blocks.remove(&address);
        // SAFETY: the mock checks it.
        mock(unsafe { self.pool(block.pool)?.free(address, block.size, &queue) })
    }
}

fn per_thread(stream: usize) -> usize {
    if stream == 0 { PER_THREAD } else { stream }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocAsync(address: Out<'_, u64>, size: u64, stream: usize) -> Code {
    answer(address, |driver| driver.allocate_on(size, None, stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocAsync_ptsz(address: Out<'_, u64>, size: u64, stream: usize) -> Code {
    cuMemAllocAsync(address, size, per_thread(stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocFromPoolAsync(
    address: Out<'_, u64>,
    size: u64,
    pool: usize,
    stream: usize,
) -> Code {
    answer(address, |driver| driver.allocate_on(size, Some(pool), stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFreeAsync(address: u64, stream: usize) -> Code {
    call(|driver| driver.free_on(address, stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFreeAsync_ptsz(address: u64, stream: usize) -> Code {
    cuMemFreeAsync(address, per_thread(stream))
}

/// The properties start with a type, handle types, and a location's type and id.
#[unsafe(no_mangle)]
extern "C" fn cuMemPoolCreate(pool: Out<'_, usize>, properties: &[i32; 4]) -> Code {
    answer(pool, |driver| driver.add_pool(properties[3]))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolDestroy(pool: usize) -> Code {
    call(|Driver { pools, .. }| {
        let device = pools.all.remove(&pool).ok_or(INVALID_VALUE)?.0 as usize;
        if pools.current[device] == pool {
            pools.current[device] = pools.default[device];
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetDefaultMemPool(pool: Out<'_, usize>, device: i32) -> Code {
    answer(pool, |driver| driver.pools.default.get(device as usize).copied().ok_or(INVALID_DEVICE))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetMemPool(pool: Out<'_, usize>, device: i32) -> Code {
    answer(pool, |driver| driver.pools.current.get(device as usize).copied().ok_or(INVALID_DEVICE))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceSetMemPool(device: i32, pool: usize) -> Code {
    call(|driver| {
        require(driver.pools.all.get(&pool).is_some_and(|own| own.0 == device), INVALID_VALUE)?;
        driver.pools.current[device as usize] = pool;
        Ok(())
    })
}

/// It keeps no peaks.
#[unsafe(no_mangle)]
extern "C" fn cuMemPoolGetAttribute(pool: usize, attribute: u32, value: Out<'_, u64>) -> Code {
    answer(value, |driver| {
        let usage = mock(driver.pool(pool)?.usage())?;
        match attribute {
            5 | 6 => Ok(usage.reserved),
            7 | 8 => Ok(usage.in_use),
            _ => Err(INVALID_VALUE),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolSetAttribute(pool: usize, _attribute: u32, _value: usize) -> Code {
    call(|driver| driver.pool(pool).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolSetAccess(pool: usize, _access: usize, _count: usize) -> Code {
    call(|driver| driver.pool(pool).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolTrimTo(pool: usize, _keep: u64) -> Code {
    call(|driver| mock(driver.pool(pool)?.trim()))
}
