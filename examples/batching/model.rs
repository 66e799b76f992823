//! One layer of attention: its kernels for a GPU and for the mock, and what they should give.

use cudarc::driver::{LaunchConfig, PushKernelArg, sys};
use tightfit::{Buffer, Stream, cuda, mock};

use crate::Failure;

pub const SLOTS: usize = 192;
pub const WIDTH: usize = 128;

/// A sequence's address, tokens and id.
pub type Row = [u64; 3];
type Prefill = Box<dyn Fn(Row) -> Result<(), Failure>>;
type Graph = Box<dyn Fn() -> Result<(), Failure>>;

const KEY: u32 = 0;
const VALUE: u32 = 1;
const QUERY: u32 = 2;

fn features(id: u64, token: u64, head: usize, kind: u32) -> impl Iterator<Item = f32> {
    let first = ((token as u32 * 64 + head as u32) * 4 + kind) * WIDTH as u32;
    (first..).take(WIDTH).map(move |at| {
        let x = (id as u32).wrapping_mul(0x9E37_79B1).wrapping_add(at);
        let x = (x ^ x >> 16).wrapping_mul(0x7FEB_352D);
        ((x ^ x >> 15).wrapping_mul(0x846C_A68B) >> 8) as f32 / 4_194_304.0 - 2.0
    })
}

/// One head's keys and values for these tokens.
fn entries(id: u64, tokens: std::ops::Range<u64>, head: usize) -> Vec<f32> {
    tokens
        .flat_map(|token| features(id, token, head, KEY).chain(features(id, token, head, VALUE)))
        .collect()
}

fn attend(entries: &[f32], [_, tokens, id]: Row, head: usize) -> Vec<f32> {
    let query = Vec::from_iter(features(id, tokens - 1, head, QUERY));
    let (mut sums, mut total) = (vec![0.0; WIDTH], 0.0);
    for (key, value) in entries.chunks(2 * WIDTH).map(|entry| entry.split_at(WIDTH)) {
        let score: f32 = query.iter().zip(key).map(|(a, b)| a * b).sum();
        let weight = (score / (WIDTH as f32).sqrt()).exp();
        sums.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
        total += weight;
    }
    sums.into_iter().map(|sum| sum / total).collect()
}

/// It works from the sequence's id alone, so it fails if a cache has lost any token.
pub fn check(found: &[f32], row @ [_, tokens, id]: Row, head: usize) -> Result<(), Failure> {
    let expected = attend(&entries(id, 0..tokens, head), row, head);
    let is_right =
        found.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 1e-4);
    if is_right { Ok(()) } else { Err(format!("sequence {id} is wrong at token {tokens}").into()) }
}

pub struct Model {
    pub heads: usize,
    stream: Stream,
    rows: Buffer<Row>,
    output: Buffer<f32>,
    prefill: Prefill,
    step: Graph,
}

impl Model {
    pub fn new(stream: &Stream) -> Result<Self, Failure> {
        let on_gpu = cuda::Stream::try_from(stream.clone()).ok();
        let heads = if on_gpu.is_some() { 32 } else { 1 };
        let (rows, mut output) = (stream.zeros(SLOTS)?, stream.zeros(SLOTS * heads * WIDTH)?);
        let (prefill, step) = match on_gpu {
            Some(stream) => for_cuda(stream, heads as u32, &rows, &mut output)?,
            None => for_mock(stream, &rows, &mut output)?,
        };
        Ok(Self { heads, stream: stream.clone(), rows, output, prefill, step })
    }

    pub fn floats_in_token(&self) -> usize {
        self.heads * 2 * WIDTH
    }

    pub fn prefill(&self, row: Row) -> Result<(), Failure> {
        (self.prefill)(row)
    }

    /// Appends each row's last token, and returns its attention.
    pub fn decode(&mut self, rows: &[Row]) -> Result<Vec<f32>, Failure> {
        let parts = self.rows.as_view_mut().split_at(rows.len());
        let (mut used, mut idle) = parts.ok_or("there are more rows than slots")?;
        used.write(&self.stream, rows)?;
        idle.fill_bytes(&self.stream, 0)?;
        (self.step)()?;
        let output = self.output.view(..rows.len() * self.heads * WIDTH);
        Ok(output.ok_or("there are more rows than slots")?.download(&self.stream)?)
    }
}

fn for_cuda(
    stream: cuda::Stream,
    heads: u32,
    rows: &Buffer<Row>,
    output: &mut Buffer<f32>,
) -> Result<(Prefill, Graph), Failure> {
    let queue = stream.cuda().clone();
    let module =
        queue.context().load_module(cudarc::nvrtc::compile_ptx(include_str!("attention.cu"))?)?;
    let (prefill, decode) = (module.load_function("prefill")?, module.load_function("decode")?);
    let grid = move |blocks| LaunchConfig {
        grid_dim: (blocks, heads, 1),
        block_dim: (WIDTH as u32, 1, 1),
        shared_mem_bytes: 0,
    };

    queue.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    let (rows, output) = (rows.address_for_read(&stream)?, output.address_for_write(&stream)?);
    // SAFETY: both buffers have room for every slot, and a row's cache for its tokens.
    unsafe { queue.launch_builder(&decode).arg(&rows).arg(&output).launch(grid(SLOTS as u32)) }?;
    let graph =
        queue.end_capture(sys::CUgraphInstantiate_flags(0))?.ok_or("nothing was captured")?;

    let prefill = move |[cache, tokens, id]: Row| {
        // SAFETY: the cache has room for that many tokens.
        unsafe { queue.launch_builder(&prefill).arg(&cache).arg(&id).launch(grid(tokens as u32)) }?;
        Ok(())
    };
    Ok((Box::new(prefill), Box::new(move || Ok(graph.launch()?))))
}

fn for_mock(
    stream: &Stream,
    rows: &Buffer<Row>,
    output: &mut Buffer<f32>,
) -> Result<(Prefill, Graph), Failure> {
    const ENTRY: u64 = 2 * WIDTH as u64 * 4;
    let queue = stream.backend::<mock::Stream>().ok_or("not the mock")?.clone();
    queue.begin_capture()?;
    let (rows, output) = (rows.address_for_read(stream)?, output.address_for_write(stream)?);
    queue.launch("decode", move |memory| {
        let used = memory.read::<Row>(rows, SLOTS).into_iter().take_while(|row| row[1] > 0);
        for (slot, row @ [cache, tokens, id]) in (0..).zip(used) {
            memory.write(cache + (tokens - 1) * ENTRY, &entries(id, tokens - 1..tokens, 0));
            let all = memory.read::<f32>(cache, tokens as usize * 2 * WIDTH);
            memory.write(output + slot * ENTRY / 2, &attend(&all, row, 0));
        }
    })?;
    let graph = queue.end_capture()?;
    let prefill = move |[cache, tokens, id]: Row| {
        Ok(queue
            .launch("prefill", move |memory| memory.write(cache, &entries(id, 0..tokens, 0)))?)
    };
    Ok((Box::new(prefill), Box::new(move || Ok(graph.launch()?))))
}
