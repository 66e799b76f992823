//! Files that people have at hand after a failure, but that hold no answer. Each is named, with the
//! way to one that does.

use memchr::memmem::find;

pub const RECORD_SNAPSHOT: &str = "call torch.cuda.memory._record_memory_history() early in the \
    job, and torch.cuda.memory._dump_snapshot(\"oom.pickle\") where it fails";
/// The `cudaMallocAsync` backend keeps no history.
pub const RECORD_NATIVE: &str = "run the job with PYTORCH_CUDA_ALLOC_CONF=backend:native (in ComfyUI, \
    --disable-cuda-malloc), whose errors have all the figures and which can record a snapshot";
pub const RECORD_PROFILE: &str = "run torch.profiler.profile(profile_memory=True, with_stack=True), \
    and save it with export_chrome_trace";
pub const RECORD_XLA: &str = "run the job with TF_CPP_MIN_LOG_LEVEL=0, and give its standard error, \
    which then holds the allocator's dump";
const GIVE_TEXT: &str = "give the text of the error";

pub const GZIP: &[u8] = b"\x1f\x8b";

/// How they start, what they are, and what to do.
const BY_START: [(&[&[u8]], &str, &str); 9] = [
    (
        &[b"PK\x03\x04"],
        "a zip archive, a workbook or a file of torch.save",
        "unpack the archive, or save the sheet as CSV",
    ),
    (
        &[b"\x28\xb5\x2f\xfd", b"\xfd7zX", b"BZh9", b"7z\xbc"],
        "packed with zstd, xz, bzip2 or 7-Zip",
        "unpack it first",
    ),
    (&[GZIP], "packed with gzip twice", "unpack it first"),
    (
        &[b"(dp0", b"(lp0", b"}q\0", b"]q\0"],
        "a pickle of protocol 0 or 1",
        "save it with protocol 2 or later",
    ),
    (&[b"NVIDIA Tegra Profiler Report"], "a report of Nsight Systems", RECORD_SNAPSHOT),
    (&[b"SQLite format 3"], "an SQLite database, as Nsight Systems exports", RECORD_SNAPSHOT),
    (&[b"\x89PNG", b"\xff\xd8\xff", b"%PDF"], "a picture or a PDF", GIVE_TEXT),
    (&[b"PAR1"], "a Parquet file", "save the table as CSV"),
    (
        &[b"version https://git-lfs"],
        "a Git LFS pointer",
        "fetch the file itself with `git lfs pull`",
    ),
];

/// What they contain somewhere, what they are, and what to do.
const BY_PHRASE: [(&str, &str, &str); 13] = [
    (
        "CUDA error: out of memory",
        "an error of the CUDA driver, which failed outside PyTorch's allocator and gives no figures",
        "see with nvidia-smi whether other processes hold the GPU",
    ),
    (
        "DefaultCPUAllocator",
        "an error about the host's memory, and not a GPU's",
        "look at what the job keeps on the CPU, such as a data loader's batches",
    ),
    (
        "out of device memory:",
        "tightfit's own error, which holds its verdict",
        "record a log with TIGHTFIT=trace=run.csv",
    ),
    (
        "MPS backend out of memory",
        "an error of PyTorch on Apple's GPU, which does not tell live blocks from cache",
        RECORD_PROFILE,
    ),
    ("Allocation on device", "an error of cudaMallocAsync without its figures", RECORD_NATIVE),
    (
        "bfc_allocator.cc",
        "a piece of TensorFlow's or XLA's dump, without the request or the totals",
        "give all of it, from \"ran out of memory\" to the lines after \"Stats:\"",
    ),
    ("of memory while trying to allocate", "a piece of an error of XLA", RECORD_XLA),
    ("OutOfMemoryError", "an out-of-memory error without its figures", RECORD_SNAPSHOT),
    ("PyTorch CUDA memory summary", "the table of torch.cuda.memory_summary()", RECORD_SNAPSHOT),
    ("NVIDIA-SMI", "the output of nvidia-smi, which shows no blocks", RECORD_SNAPSHOT),
    (
        "MemoryViz.js",
        "a page of PyTorch's snapshot viewer",
        "give the pickle that it was made from",
    ),
    ("\"total_size\"", "a snapshot as JSON", "give the pickle of a PyTorch snapshot"),
    ("tightfit explain", "a report of tightfit", "give the file that it was made from"),
];

fn refusal(what: &str, remedy: &str) -> String {
    format!("this is {what}. Instead, {remedy}")
}

/// Refuses a file by its first bytes.
pub fn check_start(head: &[u8]) -> Result<(), String> {
    let starts = |magics: &[&[u8]]| magics.iter().any(|magic| head.starts_with(magic));
    if let Some((_, what, remedy)) = BY_START.iter().find(|(magics, ..)| starts(magics)) {
        return Err(refusal(what, remedy));
    }
    let first = &head[..head.len().min(32)];
    let (what, remedy) = match head {
        // A protocol buffer whose first field is a sample's type and unit.
        [0x0a, 4, 0x08, _, 0x10, ..] => {
            ("a pprof profile, as jax.profiler.save_device_memory_profile writes", RECORD_XLA)
        }
        // One whose first field is a plane, with its name.
        [0x0a, 0x80..=0xff, ..]
            if [&b"/host:"[..], b"/device:"].iter().any(|n| find(first, n).is_some()) =>
        {
            ("an XPlane profile of TensorFlow or JAX", RECORD_XLA)
        }
        [b'[', b'[', b'0'..=b'9', ..] if first.iter().all(|b| b"[], -0123456789".contains(b)) => {
            ("a timeline of export_memory_timeline, which has no addresses", RECORD_PROFILE)
        }
        _ if head.get(257..262) == Some(b"ustar") => ("a tar archive", "unpack it first"),
        _ => return Ok(()),
    };
    Err(refusal(what, remedy))
}

/// The refusal of a text in which nothing better is found, by the first phrase that it holds.
pub fn by_phrase(text: &[u8]) -> Option<String> {
    let found = BY_PHRASE.iter().find(|(phrase, ..)| find(text, phrase.as_bytes()).is_some());
    found.map(|(_, what, remedy)| refusal(what, remedy))
}
