//! Which GPUs may reach a device's mappings. The driver grants that mapping by mapping.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::{self, CUresult};
use tightfit_core::backend::DeviceResult;

use crate::driver::{Driver, call, location_of};

#[derive(Default)]
struct Grants {
    peers: BTreeMap<sys::CUdevice, sys::CUmemAccessDesc>,
    /// Sizes by address.
    mappings: BTreeMap<u64, u64>,
}

/// Its lock is kept over the driver's calls, so that every peer and mapping meet. A pool changes its
/// mappings on one thread at a time anyway.
#[derive(Default)]
pub(crate) struct PeerAccess(Mutex<Grants>);

/// # Safety
///
/// The span is mapped.
unsafe fn grant(
    driver: &Driver,
    (addr, size): (u64, u64),
    to: &sys::CUmemAccessDesc,
) -> DeviceResult<()> {
    // SAFETY: the caller's contract, and the pointer is to one description.
    unsafe { call!(driver, cuMemSetAccess(addr, size as usize, to, 1)) }
}

fn access_for(gpu: sys::CUdevice) -> sys::CUmemAccessDesc {
    sys::CUmemAccessDesc {
        location: location_of(gpu),
        flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    }
}

impl PeerAccess {
    fn grants(&self) -> MutexGuard<'_, Grants> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Opens a new mapping to its own GPU and to the peers.
    ///
    /// # Safety
    ///
    /// It is mapped until `unmap`.
    pub unsafe fn open(&self, own: &Driver, addr: u64, size: u64) -> DeviceResult<()> {
        let mut grants = self.grants();
        for to in [&access_for(own.context.cu_device())].into_iter().chain(grants.peers.values()) {
            // SAFETY: the caller's contract.
            unsafe { grant(own, (addr, size), to) }?;
        }
        grants.mappings.insert(addr, size);
        Ok(())
    }

    /// # Safety
    ///
    /// As for `VirtualMemory::unmap`.
    pub unsafe fn unmap(&self, own: &Driver, addr: u64, size: u64) -> DeviceResult<()> {
        let mut grants = self.grants();
        // SAFETY: the caller's contract.
        unsafe { call!(own, cuMemUnmap(addr, size as usize)) }?;
        grants.mappings.remove(&addr);
        Ok(())
    }

    /// Lets the streams of `peer` reach all of the own memory, and says whether the hardware can.
    pub fn enable(&self, own: &Driver, peer: &Driver) -> DeviceResult<bool> {
        let (context, mut can) = (own.context.cu_ctx(), 0);
        if own.context.ordinal() == peer.context.ordinal() {
            return Ok(context == peer.context.cu_ctx());
        }
        let devices = (peer.context.cu_device(), own.context.cu_device());
        // SAFETY: the pointer is to a local.
        unsafe { call!(peer, cuDeviceCanAccessPeer(&mut can, devices.0, devices.1)) }?;
        let mut is_enabled = can != 0;
        if is_enabled {
            peer.call("cuCtxEnablePeerAccess", || {
                // SAFETY: `own` keeps its context alive.
                match unsafe { sys::cuCtxEnablePeerAccess(context, 0) } {
                    CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => CUresult::CUDA_SUCCESS,
                    CUresult::CUDA_ERROR_TOO_MANY_PEERS
                    | CUresult::CUDA_ERROR_PEER_ACCESS_UNSUPPORTED => {
                        is_enabled = false;
                        CUresult::CUDA_SUCCESS
                    }
                    other => other,
                }
            })?;
        }
        if is_enabled { self.allow(own, devices.0).map(|()| true) } else { Ok(false) }
    }

    /// Opens all mappings to `peer`, now and from now on.
    pub fn allow(&self, own: &Driver, peer: sys::CUdevice) -> DeviceResult<()> {
        let (mut grants, to) = (self.grants(), access_for(peer));
        if grants.peers.contains_key(&peer) {
            return Ok(());
        }
        for (&addr, &size) in &grants.mappings {
            // SAFETY: a listed mapping stays until the lock is released.
            unsafe { grant(own, (addr, size), &to) }?;
        }
        grants.peers.insert(peer, to);
        Ok(())
    }
}
