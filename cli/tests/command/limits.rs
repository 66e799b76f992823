//! What the command does when it is given too little memory.

use std::process::Command;

use crate::support::*;

#[test]
fn a_cap_on_memory_ends_in_a_refusal_and_not_in_an_abort() {
    // Two million tuples, one inside the other, take over 100 MB.
    let file = saved([&b"\x80\x04)"[..], &vec![0x85; 2_000_000], b"."].concat());
    let capped = |kilobytes: &str| {
        let script = "ulimit -v $0 && exec \"$1\" explain \"$2\"";
        let mut shell = Command::new("sh");
        shell.args(["-c", script, kilobytes, env!("CARGO_BIN_EXE_tightfit")]).arg(file.path());
        shell.output().unwrap()
    };
    assert_fails(&capped("80000"), 2, "more memory than this process may have");
    assert_fails(&capped("3000000"), 2, "segment 1: it has no \"address\"");
}

#[test]
fn the_limit_on_size_can_be_lifted() {
    // Its zeros take no room on disk.
    let file = saved(b"PK\x03\x04");
    file.as_file().set_len(9 << 30).unwrap();
    let run = |options: &[&str]| tightfit(&["explain"]).arg(file.path()).args(options).output();
    assert_fails(&run(&[]).unwrap(), 2, "limit of 8 GiB, which --no-limits lifts");
    assert_fails(&run(&["--no-limits"]).unwrap(), 2, "a zip archive");
}
