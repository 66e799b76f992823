//! What a program can ask about a pointer. The driver would describe the page or region that it is in,
//! which may even be the host's. The program means its block.

use std::cell::LazyCell;
use std::sync::Once;

use tightfit::AllocatorKind;
use tightfit::framework::Block;

use crate::driver::{self, Code, INVALID_VALUE, NOT_FOUND, NOT_SUPPORTED, Pointer, SUCCESS};
use crate::hooks::Pass;
use crate::pool::{self, Pool};
use crate::say;

/// `CUpointer_attribute`
const CONTEXT: u32 = 1;
const MEMORY_TYPE: u32 = 2;
const DEVICE_POINTER: u32 = 3;
const HOST_POINTER: u32 = 4;
const SYNC_MEMOPS: u32 = 6;
const BUFFER_ID: u32 = 7;
const DEVICE_ORDINAL: u32 = 9;
const HAS_IPC_HANDLE: u32 = 10;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;
const POOL_HANDLE: u32 = 17;

/// `CU_MEMORYTYPE_DEVICE`
const ON_DEVICE: u32 = 2;

enum Value {
    Narrow(u32),
    Wide(u64),
    /// The attribute is a block's, and no block is there.
    Missing,
    /// A boolean has no stated width. So the driver answers, and its first byte is cleared.
    False,
    /// The driver's answer holds.
    Same,
}

/// `block` is looked for only if the attribute needs it.
fn value_of(attribute: u32, address: u64, pool: &Pool, block: impl Fn() -> Option<Block>) -> Value {
    let of_block =
        |part: &dyn Fn(Block) -> u64| block().map(part).map_or(Value::Missing, Value::Wide);
    match attribute {
        CONTEXT => Value::Wide(pool.context as u64),
        MEMORY_TYPE => Value::Narrow(ON_DEVICE),
        DEVICE_POINTER => Value::Wide(address),
        HOST_POINTER => Value::Missing,
        // The driver counts its own ids up from 1.
        BUFFER_ID => of_block(&|block| (pool.serial + 1) << 48 | block.id),
        DEVICE_ORDINAL => Value::Narrow(pool.device as u32),
        HAS_IPC_HANDLE if !block().is_some_and(|block| is_drivers_own(pool, block)) => Value::False,
        RANGE_START => of_block(&|block| block.address),
        RANGE_SIZE => of_block(&|block| block.size),
        POOL_HANDLE => {
            of_block(&|block| if block.is_ordered { pool.default_pool as u64 } else { 0 })
        }
        _ => Value::Same,
    }
}

/// # Safety
///
/// `to` has room for the attribute that has this value.
unsafe fn store(value: &Value, to: Pointer<u8>) {
    // SAFETY: the caller's contract.
    unsafe {
        match *value {
            Value::Narrow(value) => to.cast().set(value),
            Value::Wide(value) => to.cast().set(value),
            Value::Missing => to.cast().set(0u64),
            Value::False => to.set(0),
            Value::Same => {}
        }
    }
}

/// # Safety
///
/// `to` has room for the attribute.
pub unsafe fn attribute(pass: impl Pass, to: Pointer<u8>, attribute: u32, address: u64) -> Code {
    let Some(pool) = pool::holding(address).filter(|_| !to.is_null()) else { return pass() };
    match value_of(attribute, address, &pool, || pool.heap.block_at(address)) {
        Value::Same => return pass(),
        Value::False if pass() != SUCCESS => return INVALID_VALUE,
        Value::Missing => return INVALID_VALUE,
        // SAFETY: the caller's contract.
        value => unsafe { store(&value, to) },
    }
    SUCCESS
}

/// This call gives zeros where the other fails.
///
/// # Safety
///
/// If the call succeeds, both arrays have `count` elements, and there is room for each attribute.
pub unsafe fn attributes(
    pass: impl Pass,
    count: u32,
    attributes: Pointer<u32>,
    values: Pointer<Pointer<u8>>,
    address: u64,
) -> Code {
    let code = pass();
    if let Some(pool) = pool::holding(address).filter(|_| code == SUCCESS) {
        let (block, count) = (LazyCell::new(|| pool.heap.block_at(address)), count as usize);
        // SAFETY: the caller's contract.
        unsafe {
            for (attribute, to) in attributes.elements(count).zip(values.elements(count)) {
                store(&value_of(attribute, address, &pool, || *block), to);
            }
        }
    }
    code
}

pub fn range(pass: impl Pass, base: Pointer<u64>, size: Pointer<u64>, address: u64) -> Code {
    let Some(pool) = pool::holding(address) else { return pass() };
    let Some(block) = pool.heap.block_at(address) else { return NOT_FOUND };
    base.set(block.address);
    size.set(block.size);
    SUCCESS
}

/// RDMA libraries ask that copies of a block be synchronous. For pages the driver has that only as a
/// flag of the whole context.
pub fn set_attribute(pass: impl Pass, value: Pointer<u8>, attribute: u32, address: u64) -> Code {
    /// `CU_CTX_SYNC_MEMOPS`
    const FOR_CONTEXT: u32 = 0x80;
    let code = pass();
    match pool::holding(address).filter(|_| code == NOT_SUPPORTED && attribute == SYNC_MEMOPS) {
        None => code,
        Some(_) if value.get() == Some(0) => SUCCESS,
        Some(pool) => driver::add_flag(pool.context, FOR_CONTEXT).map_or(code, |()| SUCCESS),
    }
}

/// Whether the block is one plain allocation of the driver's.
fn is_drivers_own(pool: &Pool, block: Block) -> bool {
    let runtime = pool.heap.runtime();
    let is_whole = runtime.describe(block.address).is_some_and(|at| at.address == block.address);
    runtime.allocator() == AllocatorKind::CudaMalloc && is_whole && !block.is_ordered
}

/// A handle opens at the start of the driver's allocation, so it is right only for a block that is one.
/// With `virtual_memory=off` the driver would give one, and the other process would get the wrong bytes.
pub fn ipc_handle(pass: impl Pass, address: u64) -> Code {
    static TOLD: Once = Once::new();
    let Some(pool) = pool::holding(address) else { return pass() };
    let block = pool.heap.block_at(address);
    // The driver has no such handle for a stream-ordered block either.
    let Some(block) = block.filter(|block| !block.is_ordered) else { return INVALID_VALUE };
    if is_drivers_own(&pool, block) {
        return pass();
    }
    TOLD.call_once(|| {
        say("a block of the pool has no IPC handle: set TIGHTFIT=allocator=cuda-malloc, without guards or overflow");
    });
    NOT_SUPPORTED
}
