//! A program that knows only cudarc. It hands a slice of growing size from one stream to another.

mod rounds;

use std::error::Error;

use cudarc::driver::CudaContext;

pub fn run() -> Result<(), Box<dyn Error>> {
    let context = CudaContext::new(0)?;
    let streams = [context.new_stream()?, context.new_stream()?];
    let numbers: Vec<u32> = (0..1 << 16).collect();
    rounds::serve(|| {
        let mut slice = streams[0].clone_htod(&numbers)?;
        for (step, stream) in streams.iter().cycle().take(10).enumerate() {
            let mut larger = stream.alloc_zeros::<u32>(numbers.len() << (step + 1))?;
            stream.memcpy_dtod(&slice, &mut larger.slice_mut(slice.len()..))?;
            slice = larger;
        }
        let end = streams[1].clone_dtoh(&slice.slice(slice.len() - numbers.len()..))?;
        streams[1].synchronize()?;
        Ok(end.into_iter().map(f64::from).sum())
    })
}
