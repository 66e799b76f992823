//! tightfit on a Cortex-M4 with no operating system. `scripts/long.sh firmware` runs it under QEMU, and
//! compares its log with `expected.txt`.
#![no_std]
#![no_main]

mod sram;

use cortex_m as _;
use defmt::info;
use defmt_semihosting as _;
use sram::Sram;
use tightfit::backend::DeviceMemory;
use tightfit::{Array, Error, Result, Runtime, kib};

#[global_allocator]
static HEAP: embedded_alloc::LlffHeap = embedded_alloc::LlffHeap::empty();

fn allocate(runtime: &Runtime) -> Result<()> {
    let stream = runtime.stream()?;
    let (samples, mut copy) = (stream.upload(&[3u16, 1, 4])?, stream.zeros::<u16>(3)?);
    stream.copy(&mut copy, &samples)?;
    info!("copied {}, with {} bytes in use", stream.download(&copy)?[..], runtime.stats().in_use);
    if let Err(Error::OutOfMemory(failure)) = stream.allocate(kib(33)) {
        info!("{} bytes: {}", failure.requested, failure.kind);
    }
    Ok(())
}

/// The free finds the damage, and the default handler logs it.
fn overrun(runtime: &Runtime) -> Result<()> {
    let buffer = runtime.stream()?.zeros::<u8>(100)?;
    // SAFETY: it is one byte too many, as from a DMA transfer gone wrong, and lands in the guard.
    Ok(unsafe { Sram.write(buffer.address(), &[7; 101]) }?)
}

fn queue(runtime: &Runtime) -> Result<()> {
    let (stream, infeed, outfeed) = (runtime.stream()?, runtime.infeed()?, runtime.outfeed()?);
    for item in [10u32, 20, 30] {
        let pushed = infeed.push(&Array::from_slice(&[item], &[])?.into()).now();
        info!("pushed {}: {}", item, pushed.is_ok());
    }
    infeed.close();
    while let Ok(value) = infeed.pop(&stream).wait() {
        outfeed.push(&value).wait()?;
        for array in outfeed.pop().wait()?.arrays() {
            info!("got {}", array.as_slice::<u32>()?);
        }
    }
    Ok(())
}

fn run() -> Result<()> {
    let runtime = Runtime::builder(Sram).guard(true).poison(true).leaks(true).build()?;
    [allocate, overrun, queue].iter().try_for_each(|step| step(&runtime))?;
    runtime.trim()?;
    info!("{} bytes reserved after a trim", runtime.stats().reserved);
    Ok(())
}

#[cortex_m_rt::entry]
fn main() -> ! {
    // SAFETY: this is the only call, and nothing has been allocated yet.
    unsafe {
        embedded_alloc::init!(HEAP, 160 << 10);
    }
    let outcome = run().inspect_err(|error| defmt::error!("{}", defmt::Display2Format(error)));
    semihosting::process::exit(outcome.is_err().into())
}

#[panic_handler]
fn panic(why: &core::panic::PanicInfo<'_>) -> ! {
    defmt::error!("{}", defmt::Display2Format(why));
    semihosting::process::exit(2)
}
