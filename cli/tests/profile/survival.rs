//! What is left when a program, the command or the disk fails.

use std::fs;

use crate::support::*;

fn leak() -> (String, u64, u64) {
    (marked("job.cpp", "leak", "model::remember"), 10, 40)
}

#[test]
#[ignore = "needs a C++ compiler"]
fn a_program_that_runs_out_of_memory_and_aborts_has_its_report() {
    let folder = Folder::new();
    let mut run = folder.run(&["--limit", "1GiB", "--report", "out.html"], &*JOB);
    let output = run.arg("exhaust").output().unwrap();
    assert!(!output.status.success());
    let (report, site) = (folder.explain(), marked("job.cpp", "exhaust", "exhaust"));
    assert_eq!(
        (&report["verdict"], &report["device_bytes"]),
        (&"full".into(), &(1024 * MIB).into())
    );
    assert_eq!(report["failure"]["site"], site);
    assert_has(&stderr(&output), &format!("from {site}"));
    assert_has(&folder.page(), &format!("from {site}"));
}

#[test]
#[ignore = "needs a C++ compiler"]
fn a_killed_program_has_its_report() {
    let folder = Folder::new();
    assert!(!folder.report(&*JOB, "killed").status.success());
    assert_has(&folder.page(), &leak().0);
    assert_eq!(folder.never_freed(), [leak()]);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn explain_opens_what_a_killed_command_leaves_and_trusts_no_other_build() {
    let folder = Folder::new();
    succeeded(
        &std::process::Command::new("cp").arg(&*JOB).arg(folder.join("job")).output().unwrap(),
    );
    folder.report("./job", "all-killed");
    assert!(!folder.join("out.html").exists());
    assert_eq!(folder.never_freed(), [leak()]);

    let program = fs::File::open(folder.join("job")).unwrap();
    program.set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_has(&folder.never_freed()[0].0, "job+0x");
    assert_has(&folder.explain()["warnings"].to_string(), "changed or gone since the run: job");
}

#[test]
#[ignore = "needs a C++ compiler"]
fn a_file_that_cannot_grow_ends_the_recording_and_not_the_program() {
    // In blocks of 512 bytes: room for one window of the file, and for none.
    for (blocks, is_recorded) in [("600", true), ("1", false)] {
        let folder = Folder::new();
        let mut run = folder.run(&["--report", "out.html"], "sh");
        let script = format!("ulimit -f {blocks}; exec \"$0\" churn");
        let output = run.args(["-c", &script]).arg(&*JOB).output().unwrap();
        assert_eq!(succeeded(&output), "done\n");
        assert_has(&stderr(&output), "is not recorded any further: file too large");
        assert_eq!(folder.join("out.html").exists(), is_recorded);
        assert!(!is_recorded || folder.page().contains("the recording stops early"));
    }
}

#[test]
fn a_bad_name_for_the_report_is_refused_before_the_program_starts() {
    let folder = Folder::new();
    fs::write(folder.join("train.py"), "kept").unwrap();
    fs::create_dir(folder.join("busy.tightfit")).unwrap();
    let other_run = fs::File::open(folder.join("busy.tightfit")).unwrap();
    other_run.lock().unwrap();
    for (name, why) in [
        ("train.py", "name an .html file"),
        ("absent/out.html", "cannot make absent/out.tightfit"),
        ("busy.html", "another run is writing busy.html"),
    ] {
        let output = folder.run(&["--report", name], "echo").output().unwrap();
        assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0));
        assert_has(&stderr(&output), why);
    }
    assert_eq!(fs::read(folder.join("train.py")).unwrap(), b"kept");
}

#[test]
#[ignore = "needs a C++ compiler"]
fn a_child_that_is_forked_during_an_allocation_can_load_libraries() {
    // Guards take each stack too, and write no recording.
    succeeded(&Folder::new().run(&["--guard"], &*JOB).arg("forks").output().unwrap());
}
