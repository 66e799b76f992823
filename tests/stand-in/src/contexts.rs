//! Devices and contexts.

use std::cell::Cell;
use std::collections::BTreeSet;

use crate::*;

pub struct Context {
    device: i32,
    /// `None` unless it is primary.
    retains: Option<u32>,
    is_active: bool,
    /// The contexts whose plain allocations it may reach.
    peers: BTreeSet<usize>,
}

thread_local! {
    static CURRENT: Cell<usize> = const { Cell::new(0) };
    static DURING_WAIT: Cell<Option<extern "C" fn()>> = const { Cell::new(None) };
    static REFUSES_PEER: Cell<bool> = const { Cell::new(false) };
}

fn primary_of(device: i32) -> usize {
    0x100 + 16 * device as usize
}

impl Driver {
    pub fn add_primary(&mut self, device: i32) {
        let context = Context { device, retains: Some(0), is_active: false, peers: [].into() };
        self.contexts.insert(primary_of(device), context);
    }

    pub fn device_of(&self, context: usize) -> Answer<i32> {
        let context = self.contexts.get(&context).ok_or(INVALID_CONTEXT)?;
        require(context.is_active, CONTEXT_IS_DESTROYED).map(|()| context.device)
    }

    /// The thread's context, and its device.
    pub fn current(&self) -> Answer<(usize, i32)> {
        self.device_of(CURRENT.get()).map(|device| (CURRENT.get(), device))
    }

    fn primary(&mut self, device: i32) -> Answer<&mut Context> {
        self.gpu(device)?;
        self.contexts.get_mut(&primary_of(device)).ok_or(INVALID_DEVICE)
    }

    fn retain_primary(&mut self, device: i32) -> Answer<usize> {
        let primary = self.primary(device)?;
        (primary.retains, primary.is_active) = (primary.retains.map(|count| count + 1), true);
        Ok(primary_of(device))
    }

    fn release_primary(&mut self, device: i32) -> Answer {
        let primary = self.primary(device)?;
        let left = primary.retains.and_then(|count| count.checked_sub(1)).ok_or(INVALID_CONTEXT)?;
        primary.retains = Some(left);
        if left == 0 { self.end_context(primary_of(device)) } else { Ok(()) }
    }

    /// Mapped and stream-ordered memory belong to the device, and stay.
    fn end_context(&mut self, handle: usize) -> Answer {
        let Ok(device) = self.device_of(handle) else { return Ok(()) };
        self.wait_for(device)?;
        self.streams.end_context(handle);
        self.contexts
            .entry(handle)
            .and_modify(|own| (own.is_active, own.peers) = (false, [].into()));
        self.contexts.values_mut().for_each(|other| _ = other.peers.remove(&handle));
        self.free_blocks_of(handle)
    }
}

/// # Safety
///
/// `into` has room for the text and its end.
unsafe fn write_text(text: &std::ffi::CStr, into: *mut std::ffi::c_char) {
    // SAFETY: the caller's contract.
    unsafe { into.copy_from(text.as_ptr(), text.count_bytes() + 1) };
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<'_, i32>) -> Code {
    answer(count, |driver| Ok(driver.gpus.len() as i32))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<'_, i32>, ordinal: i32) -> Code {
    answer(device, |driver| driver.gpu(ordinal).map(|_| ordinal))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut std::ffi::c_char, room: i32, _device: i32) -> Code {
    // SAFETY: the caller has that much room.
    call(|_| require(room > 8, INVALID_VALUE).map(|()| unsafe { write_text(c"stand-in", name) }))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetPCIBusId(_id: usize, _room: i32, _device: i32) -> Code {
    INVALID_VALUE
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<'_, u64>, device: i32) -> Code {
    answer(bytes, |driver| driver.gpu(device).map(|_| CAPACITY))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<'_, i32>, attribute: u32, device: i32) -> Code {
    const TEXTURE_ALIGNMENT: u32 = 14;
    /// Registering host memory, virtual memory, and pools.
    const SUPPORTED: [u32; 3] = [99, 102, 115];
    let known =
        if attribute == TEXTURE_ALIGNMENT { 512 } else { SUPPORTED.contains(&attribute).into() };
    answer(value, |driver| driver.gpu(device).map(|_| known))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceCanAccessPeer(can: Out<'_, i32>, device: i32, peer: i32) -> Code {
    answer(can, |_| Ok((device != peer).into()))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<'_, usize>, device: i32) -> Code {
    answer(context, |driver| driver.retain_primary(device))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> Code {
    call(|driver| driver.release_primary(device))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxReset_v2(device: i32) -> Code {
    call(|driver| {
        driver.primary(device).map(drop).and_then(|()| driver.end_context(primary_of(device)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxGetState(
    device: i32,
    flags: Out<'_, u32>,
    is_active: Out<'_, i32>,
) -> Code {
    put(flags, 0);
    answer(is_active, |driver| Ok(driver.primary(device)?.is_active.into()))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v2(context: Out<'_, usize>, _flags: u32, device: i32) -> Code {
    answer(context, |driver| {
        driver.gpu(device)?;
        CURRENT.set(driver.new_handle());
        driver.contexts.insert(
            CURRENT.get(),
            Context { device, retains: None, is_active: true, peers: [].into() },
        );
        Ok(CURRENT.get())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDestroy_v2(context: usize) -> Code {
    call(|driver| {
        let is_own = driver.contexts.get(&context).is_some_and(|own| own.retains.is_none());
        require(is_own, INVALID_CONTEXT)?;
        CURRENT.set(if CURRENT.get() == context { 0 } else { CURRENT.get() });
        driver.end_context(context)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<'_, usize>) -> Code {
    answer(context, |_| Ok(CURRENT.get()))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: usize) -> Code {
    call(|driver| {
        require(context == 0 || driver.contexts.contains_key(&context), INVALID_CONTEXT)?;
        CURRENT.set(context);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(device: Out<'_, i32>) -> Code {
    answer(device, |driver| Ok(driver.current()?.1))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetFlags(flags: Out<'_, u32>) -> Code {
    answer(flags, |driver| driver.current().map(|_| 0))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetFlags(_flags: u32) -> Code {
    call(|driver| driver.current().map(drop))
}

/// The next wait for a context lasts as long as this function runs.
#[unsafe(no_mangle)]
extern "C" fn stand_in_during_wait(function: extern "C" fn()) {
    DURING_WAIT.set(Some(function));
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Code {
    DURING_WAIT.take().inspect(|function| function());
    call(|driver| {
        let (_, device) = driver.current()?;
        driver.streams.spoil_captures().and_then(|()| driver.wait_for(device))
    })
}

/// The next call to enable peer access fails.
#[unsafe(no_mangle)]
extern "C" fn stand_in_refuse_peer() {
    REFUSES_PEER.set(true);
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxEnablePeerAccess(peer: usize, _flags: u32) -> Code {
    call(|driver| {
        require(!REFUSES_PEER.take(), TOO_MANY_PEERS)?;
        let (own, device) = driver.current()?;
        require(driver.device_of(peer)? != device, INVALID_DEVICE)?;
        let is_new = driver.contexts.get_mut(&own).is_some_and(|own| own.peers.insert(peer));
        require(is_new, PEER_ACCESS_ALREADY_ENABLED)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDisablePeerAccess(peer: usize) -> Code {
    call(|driver| {
        let (own, _) = driver.current()?;
        let was_on = driver.contexts.get_mut(&own).is_some_and(|own| own.peers.remove(&peer));
        require(was_on, PEER_ACCESS_NOT_ENABLED)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetDevResource(device: i32, _resource: usize, _kind: u32) -> Code {
    call(|driver| driver.gpu(device).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevResourceGenerateDesc(description: Out<'_, usize>, _: usize, _: u32) -> Code {
    answer(description, |driver| Ok(driver.new_handle()))
}

/// It only retains the primary context, and has that one's handle.
#[unsafe(no_mangle)]
extern "C" fn cuGreenCtxCreate(green: Out<'_, usize>, _: usize, device: i32, _: u32) -> Code {
    answer(green, |driver| driver.retain_primary(device))
}

#[unsafe(no_mangle)]
extern "C" fn cuGreenCtxDestroy(green: usize) -> Code {
    call(|driver| driver.release_primary(driver.device_of(green)?))
}
