//! Runs the command, and makes up files for it.

use std::io::Write;
use std::process::{Command, Output};

use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};

pub const MIB: u64 = 1 << 20;

pub const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream\n";
pub const ROWS: &str = "1,00:00:00.1,allocate,0x7f00,3000000,0x0
1,00:00:00.2,allocate,0x7a00,1000,0x55
1,00:00:00.3,free,0x7f00,3000000,0x0
1,00:00:00.4,allocate,0x7f00,5000000,0x0
";

/// Each trace with its operations, its peak, and the limit in percent of it that PyTorch needs with
/// expandable segments.
pub const TRACES: [(&str, u64, u64, u64); 7] = [
    ("convnext-prefetch", 43826, 8539785696, 102),
    ("gnn-sampled", 27556, 8193872216, 102),
    ("gpt2-varlen", 68796, 13260432000, 101),
    ("llama-generate", 78080, 5818212105, 105),
    ("llama-lora-recompute", 64006, 7893381664, 102),
    ("resnet50-fixed", 16266, 6106098075, 101),
    ("table-queries", 14878, 4795414379, 109),
];

pub fn tightfit(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tightfit"));
    command.args(arguments).env("CUDA_VISIBLE_DEVICES", "");
    command
}

pub fn saved(contents: impl AsRef<[u8]>) -> tempfile::NamedTempFile {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(contents.as_ref()).unwrap();
    file
}

pub fn on_file(command: &str, contents: impl AsRef<[u8]>, options: &[&str]) -> Output {
    tightfit(&[command]).arg(saved(contents).path()).args(options).output().unwrap()
}

pub fn replay(contents: impl AsRef<[u8]>, options: &[&str]) -> Output {
    on_file("replay", contents, &[&["--json"], options].concat())
}

pub fn explain(contents: impl AsRef<[u8]>, options: &[&str]) -> Value {
    report(&on_file("explain", contents, &[&["--json"], options].concat()))
}

pub fn compare(contents: impl AsRef<[u8]>, options: &[&str]) -> Value {
    report(&on_file("compare", contents, &[&["--json"], options].concat()))
}

pub fn bundled_file(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/../traces/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

pub fn stdout(output: &Output) -> &str {
    assert_eq!(output.status.code(), Some(0), "{}", stderr(output));
    std::str::from_utf8(&output.stdout).unwrap()
}

pub fn report(output: &Output) -> Value {
    serde_json::from_str(stdout(output)).unwrap()
}

pub fn figures(output: &Output) -> [u64; 2] {
    ["ops", "peak_requested_bytes"].map(|key| report(output)[key].as_u64().unwrap())
}

pub fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

pub fn assert_fails(output: &Output, status: i32, message: &str) {
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(status), &b""[..]), "{message}");
    assert!(stderr(output).contains(message), "{message}: {}", stderr(output));
}

pub fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::none());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

/// A log of actions, addresses and sizes, the last two in `unit`.
pub fn log_in(unit: u64, rows: impl IntoIterator<Item = (&'static str, u64, u64)>) -> String {
    let row = |(action, at, size): (_, u64, u64)| {
        format!("1,0,{action},{:#x},{},0\n", (1 << 40) + at * unit, size * unit)
    };
    let rows: String = rows.into_iter().map(row).collect();
    format!("Thread,Time,Action,Pointer,Size,Stream\n{rows}")
}

pub fn log(rows: impl IntoIterator<Item = (&'static str, u64, u64)>) -> String {
    log_in(MIB, rows)
}

/// Each step works in 20 MiB, and keeps 3 MiB if it leaks.
pub fn training(steps: u64, leaks: bool) -> Vec<(&'static str, u64, u64)> {
    let step = |step: u64| {
        let at = 200 + step * 3;
        let kept = [("allocate", 100, 20), ("allocate", at, 3), ("free", 100, 20)];
        kept.into_iter().chain((!leaks).then_some(("free", at, 3)))
    };
    [("allocate", 0, 100)].into_iter().chain((0..steps).flat_map(step)).collect()
}

pub fn pickle(value: Value) -> Vec<u8> {
    serde_pickle::to_vec(&value, Default::default()).unwrap()
}

pub fn snapshot(segments: &[Value], history: &[Value]) -> Vec<u8> {
    pickle(json!({ "segments": segments, "device_traces": [history] }))
}

/// Addresses and sizes are MiB, here and below.
pub fn event(action: &str, at: u64, size: u64) -> Value {
    json!({ "action": action, "addr": at * MIB, "size": size * MIB, "stream": 0 })
}

pub fn oom(size: u64, device_free: u64) -> Value {
    json!({ "action": "oom", "size": size * MIB, "device_free": device_free * MIB, "stream": 0 })
}

pub const LIVE: &str = "active_allocated";
pub const PENDING: &str = "active_pending_free";
pub const FREE: &str = "inactive";

pub fn segment(at: u64, blocks: &[(&str, u64)]) -> Value {
    let total: u64 = blocks.iter().map(|(_, size)| size * MIB).sum();
    let block = |(state, size): &(&str, u64)| json!({ "state": state, "size": size * MIB });
    let blocks: Vec<Value> = blocks.iter().map(block).collect();
    json!({ "device": 0, "address": at * MIB, "total_size": total, "blocks": blocks })
}

pub fn with(mut entry: Value, key: &str, value: impl Into<Value>) -> Value {
    entry[key] = value.into();
    entry
}

/// Files and functions, from the inside out.
pub fn frames(stack: &[(&str, &str)]) -> Value {
    stack.iter().map(|(file, name)| json!({ "filename": file, "line": 7, "name": name })).collect()
}
