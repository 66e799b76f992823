//! Any bytes as a file, as the rest of each kind of text, and as a choice among its well-formed parts.
#![no_main]

include!("../readers/modules.rs");

const HEADER: &str = "Action,Pointer,Size,Stream\n";

const LIFETIMES: &str = "start,end,size\n";
const PROFILE: &str = r#"{"deviceProperties":[{"id":0,"totalGlobalMem":4096}],"traceEvents":["#;
const RECORDING: &str =
    "tightfit recording\t1\nlibrary\t1\t0\t0\tjob\ncode\t1\t1\t9\nstack\t1\t1\n";
/// The parts of errors. `@` is a size and `#` a number.
const PHRASES: [&str; 16] = [
    "Tried to allocate @. GPU # has a total capacity of @ of which @ is free. ",
    "Tried to allocate @ (GPU #; @ total capacity; @ already allocated; @ free; ",
    "@ reserved in total by PyTorch) ",
    "Process # has @ memory in use. ",
    "@ allowed; ",
    "@ is allocated by PyTorch, and @ is reserved by PyTorch but unallocated. ",
    "with @ allocated in private pools ",
    "Currently allocated : @\nRequested : @\nDevice limit : @\nFree (according to CUDA): @\n",
    "\nAllocator (GPU_#_bfc) ran out of memory trying to allocate @\n",
    "Free  at 7f of size #\n",
    "] # Chunks of size # totalling\n",
    "Total bytes in pool: # memory_limit_: #\n",
    "\nLimit: #\nInUse: #\n",
    "Out of memory while trying to allocate # bytes\n",
    " total allocation: @\n",
    "OOM when allocating tensor with shape[#,#] and type half\n",
];

/// Small, huge or in between.
fn number(byte: u8) -> u64 {
    u64::from(byte).rotate_right(byte.into())
}

fn row(pair: &[u8]) -> String {
    let action = ["allocate", "allocate", "free", "allocate failure"][usize::from(pair[0] % 4)];
    format!("{action},{:x},{},{}\n", number(pair[1]), number(pair[1]) >> 3, pair[0] / 64)
}

fn lifetime(pair: &[u8]) -> String {
    format!("{},{},{}\n", pair[0] % 16, pair[0] % 16 + pair[0] / 64, number(pair[1]))
}

fn event(bytes: &[u8]) -> String {
    let (kind, time, size) = (usize::from(bytes[0] % 4), bytes[1] % 32, number(bytes[2]) as i64);
    let name = ["[memory]", "[OutOfMemory]", "aten::mm", "a.py(1): f"][kind];
    let category = ["", "", "cpu_op", "python_function"][kind];
    let (other, total) = (bytes[1] / 32, number(bytes[3]));
    let args = format!(r#""Addr":{},"Bytes":{size},"Total Allocated":{total}"#, number(other));
    let args = format!(r#"{args},"Total Reserved":{total},"Device Type":1"#);
    let when = format!(r#""ts":{time},"dur":{other},"tid":{}"#, bytes[0] / 128);
    format!(r#"{{"name":"{name}","cat":"{category}",{when},"args":{{{args}}}}},"#)
}

fn recorded(bytes: &[u8]) -> String {
    let (source, at) = (["pool", "driver", "mapped"][usize::from(bytes[0] / 86)], number(bytes[1]));
    let size = number(bytes[2]);
    match bytes[0] % 5 {
        0 | 1 => format!("allocate\t{source}\t0\t{at}\t{size}\t{}\t1\n", bytes[0] % 3),
        2 => format!("free\t{source}\t0\t{at}\n"),
        3 => format!("held\t0\t{at}\t{size}\n"),
        _ => format!("fail\t0\t{size}\t0\t{at}\t{at}\t1\n"),
    }
}

fn phrase(bytes: &[u8]) -> String {
    let mut numbers = bytes[1..].iter().cycle().map(|byte| number(*byte));
    let fill = |c| match c {
        '@' => format!("{} bytes", numbers.next().unwrap()),
        '#' => numbers.next().unwrap().to_string(),
        _ => c.into(),
    };
    PHRASES[usize::from(bytes[0] % 16)].chars().map(fill).collect()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    type Part = fn(&[u8]) -> String;
    let kinds: [(_, _, Part); 5] = [
        (HEADER, 2, row),
        (LIFETIMES, 2, lifetime),
        (PROFILE, 4, event),
        ("", 5, phrase),
        (RECORDING, 3, recorded),
    ];
    let (start, width, part) = kinds[bytes.len() % 5];
    readers::check(&[start.as_bytes(), bytes].concat());
    let parts: String = bytes.chunks_exact(width).map(part).collect();
    readers::check([start, &parts].concat().as_bytes());
});
