//! Overflow in `replay` and `compare`, and the logs of jobs with tags.

use tightfit::{Contents, Runtime, gib, mib, mock};

use crate::support::{
    assert_fails, bundled_file, compare, explain, on_file, replay, report, stdout,
};

const JOB: &str = "Action,Pointer,Size\nallocate,0x1,734003200\nallocate,0x2,524288000\n";

#[test]
fn the_overflow_that_compare_names_is_what_replay_needs() {
    let needed = compare(JOB, &["--limit", "1GiB"])["overflow_needed_bytes"].as_u64().unwrap();
    assert!((mib(176)..mib(200)).contains(&needed));
    let text = on_file("compare", JOB, &["--limit", "1GiB"]);
    assert!(stdout(&text).contains(&format!("overflow={}MiB", needed >> 20)));
    assert!(compare(JOB, &["--limit", "2GiB"])["overflow_needed_bytes"].is_null());

    let run = |overflow: u64| replay(JOB, &["--limit=1GiB", &format!("--overflow={overflow}")]);
    let figures = report(&run(needed));
    assert_eq!([&figures["peak_reserved_bytes"], &figures["peak_host_bytes"]], [gib(1), needed]);
    assert_fails(&run(mib(100)), 1, "set overflow=176MiB");
    assert_eq!(report(&replay(JOB, &[]))["peak_host_bytes"], 0);
}

/// Its steps differ, so a plan for a whole pass has many peaks to cover.
#[test]
fn a_real_job_has_little_more_on_the_host_than_it_lacks() {
    let job = bundled_file("gnn-sampled.csv.gz");
    let figures = report(&replay(job, &["--limit=7000MiB", "--overflow=4GiB"]));
    let [peak, host] =
        ["peak_requested_bytes", "peak_host_bytes"].map(|key| figures[key].as_u64().unwrap());
    assert!((0..peak / 50).contains(&(host + mib(7000) - peak)), "{figures}");
}

#[test]
fn a_log_is_read_by_tag_and_a_sleeping_tag_takes_no_room() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.csv");
    let runtime = Runtime::builder(mock::Device::new()).limit(gib(1)).trace(&path).build().unwrap();
    let (stream, [kv, model]) =
        (runtime.stream().unwrap(), ["kv", "model"].map(|n| runtime.tag(n).unwrap()));
    let on = |tag, size: u64| stream.tagged(tag).unwrap().uninit::<u8>(size as usize).unwrap();
    let blocks = (on(&kv, mib(600)), on(&kv, mib(2)), stream.uninit::<u8>(1 << 20).unwrap());
    // SAFETY: nothing is launched.
    unsafe { kv.sleep(Contents::Discard) }.unwrap();
    drop((blocks.1, on(&model, mib(800))));
    kv.wake().unwrap();
    drop((blocks.0, blocks.2, kv, model, stream, runtime));

    let log = std::fs::read_to_string(path).unwrap();
    let figures = report(&replay(&log, &["--limit", "1GiB"]));
    assert_eq!(figures["peak_requested_bytes"], mib(801));
    assert!(explain(&log, &[]).to_string().contains("\"model\""));
    assert_fails(&replay(log.replace("wake kv", "woke kv"), &[]), 2, "\"woke kv\" is not");
}
