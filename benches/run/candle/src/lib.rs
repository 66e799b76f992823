//! A small decoder in candle, with a key-value cache that grows by `cat`.

#[path = "../../../../preload/examples/job/rounds.rs"]
mod rounds;

use candle_core::{D, Device, Result, Tensor};

const WIDTH: usize = 1024;
const LAYERS: usize = 12;
const BATCH: usize = 32;
const TOKENS: usize = 8;

struct Layer {
    attention: [Tensor; 4],
    up: Tensor,
    down: Tensor,
}

fn weights(rows: usize, columns: usize, seed: usize, gpu: &Device) -> Result<Tensor> {
    let numbers =
        Tensor::arange(0, (rows * columns) as u32, gpu)?.to_dtype(candle_core::DType::F32)?;
    numbers.affine(0.37, seed as f64)?.sin()?.affine(0.02, 0.0)?.reshape((rows, columns))
}

fn normalized(x: &Tensor) -> Result<Tensor> {
    x.broadcast_div(&x.sqr()?.mean_keepdim(D::Minus1)?.affine(1.0, 1e-6)?.sqrt()?)
}

impl Layer {
    fn new(seed: usize, gpu: &Device) -> Result<Self> {
        let [q, k, v, o] = [0, 1, 2, 3].map(|part| weights(WIDTH, WIDTH, 4 * seed + part, gpu));
        let (up, down) =
            (weights(WIDTH, 4 * WIDTH, seed, gpu)?, weights(4 * WIDTH, WIDTH, seed, gpu)?);
        Ok(Self { attention: [q?, k?, v?, o?], up, down })
    }

    fn forward(&self, x: &Tensor, cache: &mut [Vec<Tensor>; 2]) -> Result<Tensor> {
        let input = normalized(x)?;
        let project = |part: usize| input.matmul(&self.attention[part])?.unsqueeze(1);
        cache[0].push(project(1)?);
        cache[1].push(project(2)?);
        let (keys, values) = (Tensor::cat(&cache[0], 1)?, Tensor::cat(&cache[1], 1)?);
        *cache = [vec![keys.clone()], vec![values.clone()]];
        let scores = project(0)?.matmul(&keys.t()?)?.tanh()?.exp()?;
        let shares = scores.broadcast_div(&scores.sum_keepdim(D::Minus1)?)?;
        let x = (x + shares.matmul(&values)?.squeeze(1)?.matmul(&self.attention[3])?)?;
        &x + normalized(&x)?.matmul(&self.up)?.silu()?.matmul(&self.down)?
    }
}

pub fn run() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let gpu = Device::new_cuda(0)?;
    let layers = (0..LAYERS).map(|seed| Layer::new(seed, &gpu)).collect::<Result<Vec<_>>>()?;
    rounds::serve(|| {
        let (mut x, mut caches) = (weights(BATCH, WIDTH, 7, &gpu)?, vec![[vec![], vec![]]; LAYERS]);
        for _ in 0..TOKENS {
            x = layers
                .iter()
                .zip(&mut caches)
                .try_fold(x, |x, (layer, cache)| layer.forward(&x, cache))?;
        }
        Ok(x.to_vec2::<f32>()?.concat().iter().map(|value| f64::from(value.abs())).sum())
    })
}
