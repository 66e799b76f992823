//! Well-formed pickles whose history and segments may contradict each other in any way.
#![no_main]

include!("../readers/modules.rs");

const ACTIONS: [&str; 8] = [
    "alloc",
    "free_requested",
    "free_completed",
    "segment_alloc",
    "segment_free",
    "segment_map",
    "segment_unmap",
    "oom",
];
const STATES: [&str; 3] = ["active_allocated", "active_pending_free", "inactive"];

fn text(text: &str) -> Vec<u8> {
    [&[0x8c, text.len() as u8], text.as_bytes()].concat()
}

/// Small, huge or in between.
fn number(byte: u8) -> Vec<u8> {
    let value = if byte == 255 { u64::MAX } else { u64::from(byte % 16) << (byte / 16 * 4) };
    [&[0x8a, 9][..], &value.to_le_bytes(), &[0]].concat()
}

fn list(items: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    [b"](".to_vec(), items.into_iter().flatten().collect(), b"e".to_vec()].concat()
}

fn dict<const N: usize>(pairs: [(&str, Vec<u8>); N]) -> Vec<u8> {
    let items = pairs.into_iter().flat_map(|(key, value)| [text(key), value].concat());
    [b"}(".to_vec(), items.collect(), b"u".to_vec()].concat()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut history, mut segments) = (Vec::new(), Vec::new());
    for record in bytes.chunks_exact(3) {
        let (kind, at, size) = (usize::from(record[0] % 11), number(record[1]), number(record[2]));
        let (other, pool) = (number(record[0]), list([number(0), number(record[0] / 192)]));
        if let Some(action) = ACTIONS.get(kind) {
            let action = ("action", text(action));
            let (free, pool) = (("device_free", other), ("pool_id", pool));
            history.push(dict([action, ("addr", at), ("size", size), free, pool]));
        } else {
            let blocks = list([dict([("state", text(STATES[kind - 8])), ("size", size)])]);
            let (blocks, pool) = (("blocks", blocks), ("segment_pool_id", pool));
            segments.push(dict([("address", at), ("total_size", other), blocks, pool]));
        }
    }
    let root = dict([("segments", list(segments)), ("device_traces", list([list(history)]))]);
    readers::check(&[b"\x80\x04", &root[..], b"."].concat());
});
