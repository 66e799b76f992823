//! A loader thread feeds batches to a kernel, and another thread checks every result.
//!
//! ```sh
//! cargo run --release --example pipeline           # on the mock
//! cargo run --release --example pipeline -- cuda   # on a GPU
//! ```

use cudarc::driver::{LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use tightfit::{DeviceValue, Error, Infeed, Outfeed, Runtime, Shape, Stream, Value, cuda, mock};

const BATCHES: u32 = 100;
const LEN: u32 = 1 << 18;

type Failure = Box<dyn std::error::Error + Send + Sync>;
/// Queues `output[i] = 3 * input[i] + 1` on a stream, given the two addresses.
type Kernel = Box<dyn Fn(&Stream, u64, u64) -> Result<(), Failure>>;

fn load(infeed: &Infeed) -> Result<(), Failure> {
    // It comes before all that can fail, so however this thread ends, the next one hears of it.
    let _closer = infeed.close_on_drop();
    let shape = Shape::of::<u32>(&[LEN as usize])?.into();
    for batch in 0..BATCHES {
        let mut slot = infeed.reserve(&shape).wait()?;
        for array in slot.arrays_mut() {
            array.as_mut_slice::<u32>()?.iter_mut().zip(batch * LEN..).for_each(|(x, i)| *x = i);
        }
        slot.commit()?;
    }
    Ok(())
}

/// Only queues work. This thread never waits for a batch to arrive, or for its kernel.
fn compute(
    stream: &Stream,
    infeed: &Infeed,
    outfeed: &Outfeed,
    kernel: &Kernel,
) -> Result<(), Failure> {
    let _closers = (infeed.close_on_drop(), outfeed.close_on_drop());
    loop {
        let inputs: DeviceValue = match infeed.pop(stream).wait() {
            Err(Error::Closed) => return Ok(()),
            other => other?,
        };
        let mut outputs = stream.uninit_value(&inputs)?;
        for (output, input) in outputs.arrays_mut().zip(inputs.arrays()) {
            kernel(
                stream,
                output.address_for_write(stream)?,
                input.bytes().address_for_read(stream)?,
            )?;
        }
        outfeed.push(&outputs).wait()?;
    }
}

fn check(outfeed: &Outfeed) -> Result<(), Failure> {
    let _closer = outfeed.close_on_drop();
    for batch in 0..BATCHES {
        let Value::Array(result) = outfeed.pop().wait()? else { return Err("not an array".into()) };
        let expected = (batch * LEN..).take(LEN as usize).map(|i| 3 * i + 1);
        if !result.as_slice::<u32>()?.iter().copied().eq(expected) {
            return Err(format!("batch {batch} is wrong").into());
        }
    }
    Ok(())
}

fn on_mock() -> Result<(Runtime, Kernel), Failure> {
    let kernel = |stream: &Stream, output, input| {
        let stream = stream.backend::<mock::Stream>().ok_or("not the mock")?;
        Ok(stream.launch("affine", move |memory| {
            let values: Vec<u32> =
                memory.read::<u32>(input, LEN as usize).iter().map(|x| 3 * x + 1).collect();
            memory.write(output, &values);
        })?)
    };
    Ok((Runtime::builder(mock::Device::new()).build()?, Box::new(kernel)))
}

const AFFINE: &str = "
.version 7.0
.target sm_50
.address_size 64
.visible .entry affine(.param .u64 p_output, .param .u64 p_input) {
    .reg .b32 block, width, i, value;
    .reg .b64 output, input;
    ld.param.u64 output, [p_output];
    ld.param.u64 input, [p_input];
    mov.u32 block, %ctaid.x;
    mov.u32 width, %ntid.x;
    mov.u32 i, %tid.x;
    mad.lo.u32 i, block, width, i;
    mad.wide.u32 output, i, 4, output;
    mad.wide.u32 input, i, 4, input;
    ld.global.u32 value, [input];
    mad.lo.u32 value, value, 3, 1;
    st.global.u32 [output], value;
    ret;
}";

fn on_cuda() -> Result<(Runtime, Kernel), Failure> {
    let device = cuda::Device::new(0)?;
    let function = device.context().load_module(Ptx::from_src(AFFINE))?.load_function("affine")?;
    let kernel = move |stream: &Stream, output: u64, input: u64| {
        let stream = cuda::Stream::try_from(stream.clone())?;
        let mut launch = stream.cuda().launch_builder(&function);
        // SAFETY: both arrays have LEN elements, which is exactly the number of threads.
        unsafe { launch.arg(&output).arg(&input).launch(LaunchConfig::for_num_elems(LEN)) }?;
        Ok(())
    };
    Ok((Runtime::builder(device).build()?, Box::new(kernel)))
}

fn main() -> Result<(), Failure> {
    let (runtime, kernel) = match std::env::args().nth(1).as_deref() {
        None | Some("mock") => on_mock()?,
        Some("cuda") => on_cuda()?,
        Some(other) => return Err(format!("unknown device {other:?}: use mock or cuda").into()),
    };
    let (stream, infeed, outfeed) =
        (runtime.compute_stream()?, runtime.infeed()?, runtime.outfeed()?);
    let outcomes = std::thread::scope(|scope| {
        let threads = [scope.spawn(|| load(&infeed)), scope.spawn(|| check(&outfeed))];
        let computed = compute(&stream, &infeed, &outfeed, &kernel);
        let [loaded, checked] = threads.map(|thread| thread.join().map_err(|_| "it panicked")?);
        [("load", loaded), ("compute", computed), ("check", checked)]
    });
    // A stage that fails closes its queues, and the others fail on that. So any may hold the cause.
    let failures: Vec<String> = outcomes
        .into_iter()
        .filter_map(|(stage, outcome)| Some(format!("{stage}: {}", outcome.err()?)))
        .collect();
    if !failures.is_empty() {
        return Err(failures.join("; ").into());
    }
    println!(
        "{BATCHES} batches on {}, every result correct\n{}",
        runtime.device_info().name,
        runtime.stats()
    );
    Ok(())
}
