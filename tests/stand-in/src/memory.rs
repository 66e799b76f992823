//! Plain allocations, what can be asked about a pointer, and the work that touches memory.

use std::ffi::c_void;

use tightfit_core::backend::{DeviceMemory, DeviceStream};

use crate::streams::cuStreamSynchronize;
use crate::*;

#[derive(Clone, Copy)]
pub struct Block {
    pub size: u64,
    pub device: i32,
    /// 0 for memory that belongs to the device.
    pub context: usize,
    /// 0 unless it is stream-ordered.
    pub pool: usize,
    pub id: u64,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Plain,
    Managed,
    Ordered,
    Graph,
    Mapping { page: u64, is_on_host: bool },
}

impl Driver {
    pub fn add_block(&mut self, address: u64, size: u64, device: i32, kind: Kind) -> &mut Block {
        let block = Block { size, device, context: 0, pool: 0, id: self.new_handle() as u64, kind };
        self.blocks.entry(address).or_insert(block)
    }

    pub fn block_at(&self, address: u64) -> Option<(u64, Block)> {
        let (start, block) = self.blocks.range(..=address).next_back()?;
        (address - start < block.size).then_some((*start, *block))
    }

    fn allocate(&mut self, size: u64, kind: Kind) -> Answer<u64> {
        let (context, device) = self.current()?;
        require(size > 0, INVALID_VALUE)?;
        self.streams.spoil_strict_captures()?;
        let address = mock(self.gpu(device)?.allocate(size))?;
        self.add_block(address, size, device, kind).context = context;
        Ok(address)
    }

    pub fn free(&mut self, address: u64) -> Answer {
        let block = *self.blocks.get(&address).ok_or(INVALID_VALUE)?;
        require(!matches!(block.kind, Kind::Mapping { .. }), INVALID_VALUE)?;
        self.wait_for(block.device)?;
        self.blocks.remove(&address);
        // SAFETY: the mock checks it.
        mock(unsafe { self.gpu(block.device)?.release(address, block.size) })
    }

    pub fn free_blocks_of(&mut self, context: usize) -> Answer {
        let own = self.blocks.iter().filter(|(_, block)| block.context == context);
        Vec::from_iter(own.map(|(address, _)| *address)).into_iter().try_for_each(|a| self.free(a))
    }

    /// The value, and its bytes. Everything about an unknown pointer is zero.
    fn attribute(&self, attribute: u32, address: u64) -> Answer<(u64, usize)> {
        let of = |(start, block): (u64, Block)| match attribute {
            1 => block.context as u64,
            2 => 2 - u64::from(matches!(block.kind, Kind::Mapping { is_on_host: true, .. })),
            3 => address,
            7 => block.id,
            8 => (block.kind == Kind::Managed).into(),
            9 => block.device as u64,
            10 => (block.kind == Kind::Plain).into(),
            11 => start,
            12 => block.size,
            17 => block.pool as u64,
            _ => 0,
        };
        require((1..=17).contains(&attribute), INVALID_VALUE)?;
        Ok((
            self.block_at(address).map_or(0, of),
            if [2, 8, 9, 10].contains(&attribute) { 4 } else { 8 },
        ))
    }
}

/// # Safety
///
/// `into` has room for that many bytes.
unsafe fn write_value(into: *mut u8, (value, bytes): (u64, usize)) {
    // SAFETY: the caller's contract.
    unsafe { into.copy_from(value.to_le_bytes().as_ptr(), bytes) };
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAlloc_v2(address: Out<'_, u64>, size: u64) -> Code {
    answer(address, |driver| driver.allocate(size, Kind::Plain))
}

/// The first version, whose addresses have 32 bits.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemAlloc(_address: Out<'_, u32>, _size: u32) -> Code {
    INVALID_CONTEXT
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocManaged(address: Out<'_, u64>, size: u64, _flags: u32) -> Code {
    answer(address, |driver| driver.allocate(size, Kind::Managed))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocPitch_v2(
    address: Out<'_, u64>,
    pitch: Out<'_, u64>,
    width: u64,
    height: u64,
    element: u32,
) -> Code {
    answer(address, |driver| {
        require([4, 8, 16].contains(&element), INVALID_VALUE)?;
        let pitch = *pitch.ok_or(INVALID_VALUE)?.write(width.next_multiple_of(512));
        driver.allocate(pitch.checked_mul(height).ok_or(OUT_OF_MEMORY)?, Kind::Plain)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFree_v2(address: u64) -> Code {
    call(|driver| match driver.blocks.get(&address).map(|block| block.kind) {
        _ if address == 0 => Ok(()),
        Some(Kind::Ordered) => driver.free_on(address, 0),
        _ => driver.streams.spoil_strict_captures().and_then(|()| driver.free(address)),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetInfo_v2(free: Out<'_, u64>, total: Out<'_, u64>) -> Code {
    call(|driver| {
        put(free, CAPACITY - driver.gpu(driver.current()?.1)?.usage().bytes);
        put(total, CAPACITY);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAddressRange_v2(
    base: Out<'_, u64>,
    size: Out<'_, u64>,
    address: u64,
) -> Code {
    call(|driver| {
        let (start, block) = driver.block_at(address).ok_or(NOT_FOUND)?;
        put(base, start);
        put(size, block.size);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuPointerGetAttribute(into: *mut u8, attribute: u32, address: u64) -> Code {
    const HOST_POINTER: u32 = 4;
    call(|driver| {
        let is_known = driver.block_at(address).is_some() && attribute != HOST_POINTER;
        require(is_known && !into.is_null(), INVALID_VALUE)?;
        // SAFETY: the caller has room for the attribute.
        driver.attribute(attribute, address).map(|value| unsafe { write_value(into, value) })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuPointerGetAttributes(
    count: u32,
    attributes: *const u32,
    into: *const *mut u8,
    address: u64,
) -> Code {
    call(|driver| {
        require(count > 0 && !attributes.is_null() && !into.is_null(), INVALID_VALUE)?;
        // SAFETY: both arrays are that long, and the caller has room for each attribute.
        (0..count as usize).try_for_each(|index| unsafe {
            driver
                .attribute(*attributes.add(index), address)
                .map(|v| write_value(*into.add(index), v))
        })
    })
}

/// The handle names the start of the allocation, as the driver's does.
/// Only `CU_POINTER_ATTRIBUTE_SYNC_MEMOPS` can be set, which changes nothing here.
#[unsafe(no_mangle)]
extern "C" fn cuPointerSetAttribute(_value: usize, _attribute: u32, address: u64) -> Code {
    const NOT_SUPPORTED: Code = 801;
    call(|driver| {
        let (_, block) = driver.block_at(address).ok_or(INVALID_VALUE)?;
        require(!matches!(block.kind, Kind::Mapping { .. }), NOT_SUPPORTED)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcGetMemHandle(handle: Out<'_, [u64; 8]>, address: u64) -> Code {
    answer(handle, |driver| {
        let (start, block) = driver.block_at(address).ok_or(INVALID_VALUE)?;
        require(block.kind == Kind::Plain, INVALID_VALUE).map(|()| [start; 8])
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostRegister_v2(_start: usize, _size: usize, _flags: u32) -> Code {
    call(|_| Ok(()))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostUnregister(_start: usize) -> Code {
    call(|_| Ok(()))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(address: u64, byte: u8, size: u64, stream: usize) -> Code {
    call(|driver| match driver.stream(stream)?.capture {
        Some(_) => Ok(()),
        // SAFETY: the mock checks it.
        None => mock(unsafe { driver.queue(stream)?.fill(address, size, byte) }),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, size: u64, stream: usize) -> Code {
    // SAFETY: the mock checks it.
    call(|driver| mock(unsafe { driver.queue(stream)?.copy(to, from, size) }))
}

/// As for pageable memory, the source may change once the call has returned.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(
    to: u64,
    from: *const c_void,
    size: usize,
    stream: usize,
) -> Code {
    // SAFETY: the caller has that many bytes there.
    let bytes = unsafe { std::slice::from_raw_parts(from.cast::<u8>(), size) }.to_vec();
    call(|driver| {
        mock(driver.queue(stream)?.launch("upload", move |memory| memory.write(to, &bytes)))
    })
}

/// As for pageable memory, it blocks.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(
    to: *mut c_void,
    from: u64,
    size: usize,
    stream: usize,
) -> Code {
    let to = to.expose_provenance();
    let download = move |memory: &mut tightfit_mock::Memory<'_>| {
        let (to, bytes) =
            (std::ptr::with_exposed_provenance_mut::<u8>(to), memory.read(from, size));
        // SAFETY: the caller has room there, and waits for this.
        unsafe { to.copy_from(bytes.as_ptr(), size) };
    };
    match call(|driver| mock(driver.queue(stream)?.launch("download", download))) {
        0 => cuStreamSynchronize(stream),
        error => error,
    }
}
