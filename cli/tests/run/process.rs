//! The program as a process: it gets what the command was given, and the command ends as it does.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use crate::support::{Driver, succeeds};

/// Runs `check` with and without a report, since only with one the command stays.
fn both_ways(check: impl Fn(&dyn Fn(&str) -> Command)) {
    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("page.html");
    for options in [&[][..], &["--report", page.to_str().unwrap()]] {
        check(&|script| {
            let mut command = Driver::StandIn.run(options);
            command.args(["sh", "-c", script, "sh"]).stdin(Stdio::piped()).stdout(Stdio::piped());
            command.stderr(Stdio::piped());
            command
        });
    }
}

fn refused(command: &mut Command, status: i32, words: &str) {
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(status) && said.contains(words), "{output:?}");
}

#[test]
fn arguments_streams_and_the_status_pass_through() {
    both_ways(|shell| {
        let mut command = shell(r#"printf '%s|' "$@"; cat; echo oops >&2; exit 42"#);
        let mut child = command.args(["--limit", "a b", "--", ""]).spawn().unwrap();
        child.stdin.take().unwrap().write_all(b"input").unwrap();
        let output = child.wait_with_output().unwrap();
        assert_eq!(
            (output.status.code(), &output.stdout[..]),
            (Some(42), &b"--limit|a b|--||input"[..])
        );
        assert!(output.stderr.starts_with(b"oops\n"));
    });
}

#[test]
fn signals_reach_the_program_and_end_the_command_as_they_end_it() {
    both_ways(|shell| {
        for (trap, signal, ending) in [
            ("trap 'exit 9' TERM", libc::SIGTERM, (Some(9), None)),
            (":", libc::SIGUSR1, (None, Some(libc::SIGUSR1))),
            (":", libc::SIGKILL, (None, Some(libc::SIGKILL))),
        ] {
            let mut child = shell(&format!("{trap}; echo ready; while :; do sleep 0.02; done"))
                .spawn()
                .unwrap();
            let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
            assert_eq!(lines.next().unwrap().unwrap(), "ready");
            // SAFETY: the child has not been waited for, so the id is its own.
            unsafe { libc::kill(child.id() as i32, signal) };
            let status = child.wait().unwrap();
            assert_eq!((status.code(), status.signal()), ending);
            assert!(lines.next().is_none(), "the program has ended too");
        }
    });
}

#[test]
fn options_follow_the_variable_and_children_inherit_both() {
    let mut command = Driver::StandIn.run(&["--limit", "1GiB", "--overflow", "4MiB", "--guard"]);
    command.args([
        env!("CARGO_BIN_EXE_tightfit"),
        "run",
        "sh",
        "-c",
        "printenv TIGHTFIT LD_PRELOAD",
    ]);
    let (output, _) =
        succeeds(command.env("TIGHTFIT", "limit=2GiB,poison").env("LD_PRELOAD", "libm.so.6"));
    let (settings, preload) = output.split_once('\n').unwrap();
    assert_eq!(settings, "limit=2GiB,poison,limit=1073741824,overflow=4194304,guard");
    assert!(preload.starts_with("libm.so.6:/") && preload.matches(':').count() == 1, "{preload}");
}

#[test]
fn a_program_without_cuda_gets_no_driver_no_thread_and_no_message() {
    let (output, said) =
        succeeds(Driver::StandIn.run(&[]).args(["cat", "/proc/self/maps", "/proc/self/status"]));
    assert!(output.contains("libtightfit_preload") && output.contains("Threads:\t1\n"), "{output}");
    assert!(!output.contains("stand_in") && said.is_empty(), "{output}{said}");
}

#[test]
fn a_damaged_library_is_written_anew() {
    let cache = tempfile::tempdir().unwrap();
    let run = || {
        succeeds(
            Driver::StandIn
                .run(&[])
                .args(["printenv", "LD_PRELOAD"])
                .env("TIGHTFIT_CACHE", cache.path()),
        )
    };
    let (library, _) = run();
    std::fs::write(library.trim(), "cut short").unwrap();
    assert_eq!(run(), (library, String::new()));
}

#[test]
fn what_cannot_run_says_why() {
    let run = |options: &[&str]| Driver::StandIn.run(options);
    refused(run(&[]).arg("/no/such/program"), 127, "cannot run /no/such/program");
    refused(run(&[]).arg("/dev/null"), 126, "cannot run /dev/null");
    refused(&mut run(&[]), 2, "<PROGRAM>");
    refused(run(&["--limit", "24"]).arg("true"), 2, "give a unit");
    refused(run(&[]).arg("true").env("TIGHTFIT", "gaurd"), 2, "did you mean");
    for cache in ["/dev/null/cache", "/a cache"] {
        refused(run(&[]).arg("true").env("TIGHTFIT_CACHE", cache), 2, "Set TIGHTFIT_CACHE");
    }
}
