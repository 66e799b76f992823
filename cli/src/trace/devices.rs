//! Chooses the GPU to read, of a file that records several.

use std::collections::BTreeMap;

use tightfit::ByteSize;

/// A GPU is barely touched if the busiest holds more than this many times as much.
const BARELY: u64 = 20;

/// How much a job used a GPU.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub bytes: u64,
    pub has_failure: bool,
}

/// The device, and the words that say so if the choice was made here. `source` names the file.
pub fn choose(
    devices: &BTreeMap<u64, Load>,
    gpu: Option<u32>,
    source: &str,
) -> Result<(u64, Option<String>), String> {
    let list =
        |items: &mut dyn Iterator<Item = String>| items.take(64).collect::<Vec<_>>().join(", ");
    let names = list(&mut devices.keys().map(u64::to_string));
    if let Some(gpu) = gpu.map(u64::from) {
        let absent = || format!("{source} has nothing for GPU {gpu}, only for {names}");
        return devices.contains_key(&gpu).then_some((gpu, None)).ok_or_else(absent);
    }
    let only = |test: &dyn Fn(&Load) -> bool| {
        let mut passed = devices.iter().filter(|(_, load)| test(load));
        passed.next().filter(|_| passed.next().is_none()).map(|(device, _)| *device)
    };
    if let Some(device) = only(&|_| true) {
        return Ok((device, None));
    }
    let most = devices.values().map(|load| load.bytes).max().unwrap_or(0);
    let failed = only(&|load| load.has_failure).zip(Some("the one that ran out of memory"));
    let busy = only(&|load| load.bytes >= most / BARELY).zip(Some("the one that the job ran on"));
    let held = |(device, load): (&u64, &Load)| format!("GPU {device} {}", ByteSize(load.bytes));
    let held = list(&mut devices.iter().map(held));
    match failed.or(busy) {
        Some((device, why)) => {
            let note = format!("this is GPU {device}, {why} (held: {held}). --gpu N reads another");
            Ok((device, Some(note)))
        }
        None => {
            Err(format!("{source} holds the GPUs {names}: choose one with --gpu N (held: {held})"))
        }
    }
}
