//! Reading logs in RMM's format, and telling them from files that are none.

use crate::support::*;

#[test]
fn a_log_reads_the_same_however_it_was_saved() {
    let clean = [HEADER, ROWS].concat();
    let quoted: String =
        clean.lines().map(|line| format!("\"{}\"\n", line.replace(',', "\",\""))).collect();
    let reversed: String =
        clean.lines().map(|line| line.rsplit(',').collect::<Vec<_>>().join(",") + "\n").collect();
    let texts = [
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
        clean.replace('\n', "\n\n,,,,,\n"),
        clean.replace('\n', ",note\n"),
        clean.replace(',', ";"),
        clean.replace(',', "\t"),
        clean.replace(',', " , "),
        clean.replace("3000000", "\"3,000,000\"").replace("5000000", "5000000.00"),
        clean.replace(',', ";").replace("3000000", "3.000.000,00"),
        clean.to_uppercase(),
        clean.replace("allocate", "alloc").replace("free", "deallocate"),
        clean.replace("allocate", "malloc").replace("free", "dealloc"),
        clean.replace(',', " | ").replacen('\n', "\n---|---|---|---|---|---\n", 1),
        clean.replace("\n1,", "\n# a comment\n#N/A,"),
        clean.trim_end().into(),
        format!("\u{feff}{clean}"),
        format!("```csv\n{clean}```\n"),
        format!("Run 12, Tuesday\n\n{clean}"),
        format!(
            "{clean}{HEADER}1,0,allocate failure,(nil),999,0x0\n1,0,allocate,(nil),0,0\n1,0,free,0,0,0\n"
        ),
        quoted,
        reversed,
    ];
    let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let binary = [gzip(&clean), [gzip(HEADER), gzip(ROWS)].concat(), utf16];
    for log in texts.map(String::into_bytes).into_iter().chain(binary) {
        let output = replay(&log, &[]);
        assert_eq!(
            (figures(&output), &*stderr(&output)),
            ([6, 5_001_000], ""),
            "{}",
            log.escape_ascii()
        );
    }
}

#[test]
fn a_log_that_starts_late_or_is_cut_off_warns() {
    let late = replay([HEADER, ROWS, "1,0,free,0x99,700,0x0\n"].concat(), &[]);
    assert_eq!(figures(&late), [8, 5_001_700]);
    assert!(stderr(&late).contains("(1, the first on line 6)"));

    let packed = gzip([HEADER, ROWS, "1,0,allocate,0x99,70000,0x0\n"].concat());
    for cut in
        [[HEADER, ROWS, "1,0,allocate,0x99,70"].concat().as_bytes(), &packed[..packed.len() - 15]]
    {
        let output = replay(cut, &[]);
        assert_eq!(figures(&output), [6, 5_001_000]);
        assert!(stderr(&output).contains("cut off") && stderr(&output).contains("line 6"));
    }
}

#[test]
fn a_crash_may_cut_any_column_or_leave_zeros() {
    let padded = replay([HEADER, ROWS, "1,0,allo\0\0\0\0"].concat(), &[]);
    assert!(figures(&padded) == [6, 5_001_000] && stderr(&padded).contains("line 6 is cut off"));
    let log = "Action,Pointer,Stream,Size,Time\nallocate,0x1,0,4096,0\nallocate,0x2,0,40";
    let output = replay(log, &[]);
    assert!(figures(&output) == [2, 4096] && stderr(&output).contains("line 3 is cut off"));
}

#[test]
fn bad_rows_exit_with_2_and_name_the_line_and_the_cause() {
    for (row, message) in [
        ("1,0,resize,0x1,8,0", "the action \"resize\""),
        (
            "1,0,allocate,1.4E+14,8,0",
            "Pointer \"1.4E+14\" is not a hexadecimal address: a spreadsheet",
        ),
        ("1,0,allocate,0x1,-8,0", "Size \"-8\" is not a whole number"),
        ("1,0,allocate,0x1,1.024,0", "Size \"1.024\" is not a whole number of bytes: if the point"),
        ("1,0,allocate,0x1,99999999999999999999,0", "Size \"99999999999999999999\""),
        ("1,0,allocate,0x1,1,024,0", "the row has 7 fields, but the header has 6"),
        ("1,0,allocate,0x1", "the row has no Size"),
        ("\"two\nlines\",0,allocate,0x1,8,0", "the row has no Action: a quote is left open"),
        ("1,0,allocate,0x7a00,8,0", "0x7a00 is allocated again, but is live since line 3"),
        ("1,0,free,0x7a00,8,0", "0x7a00 is freed with 8 bytes, but line 3 allocated 1000"),
        (&"x".repeat(70_000), "the line is longer than"),
    ] {
        assert_fails(
            &replay(format!("{HEADER}{ROWS}{row}\n"), &[]),
            2,
            &format!("line 6: {message}"),
        );
    }
    let twice = format!("{HEADER}{ROWS}{0}{0}", "1,0,free,0x7a00,1000,0\n");
    assert_fails(&replay(twice, &[]), 2, "line 7: 0x7a00 is freed again after line 6");
}

#[test]
fn a_log_without_streams_says_so() {
    let output = replay("Action,Pointer,Size\nalloc,0x1,8\nfree,0x1,8\n", &[]);
    assert!(figures(&output) == [2, 8] && stderr(&output).contains("no Stream column"));
}

#[test]
fn a_file_that_cannot_be_used_is_named_with_the_way_to_one_that_can() {
    let pprof = gzip(b"\x0a\x04\x08\x01\x10\x02\x0a\x04\x08\x03\x10\x04\x12\0");
    let tar = [&b"run.csv"[..], &[0; 250], b"ustar"].concat();
    for (file, name, remedy) in [
        (&pprof[..], "a pprof profile", "TF_CPP_MIN_LOG_LEVEL=0"),
        (b"\x0a\xc1\x09\x12\x09/host:CPU", "an XPlane profile", "TF_CPP_MIN_LOG_LEVEL=0"),
        (b"NVIDIA Tegra Profiler Report 2025", "Nsight Systems", "_record_memory_history"),
        (
            b"[[1798526589543032, 1798526589543040], [[0, 8]]]",
            "export_memory_timeline",
            "export_chrome_trace",
        ),
        (b"| PyTorch CUDA memory summary, device ID 0 |\n", "memory_summary", "_dump_snapshot"),
        (b"step 3\nRuntimeError: CUDA error: out of memory\n", "CUDA driver", "nvidia-smi"),
        (
            b"torch.OutOfMemoryError: Allocation on device \n",
            "without its figures",
            "backend:native",
        ),
        (b"\x89PNG\r\n", "a picture", "the text of the error"),
        (&tar, "a tar archive", "unpack"),
    ] {
        let output = on_file("explain", file, &[]);
        assert_fails(&output, 2, name);
        assert!(stderr(&output).contains(remedy), "{}", stderr(&output));
    }
}

#[test]
fn bad_files_exit_with_2() {
    let clean = [HEADER, ROWS].concat();
    assert_fails(
        &tightfit(&["replay", "no-such-file.csv"]).output().unwrap(),
        2,
        "no-such-file.csv: ",
    );
    assert_fails(&replay("", &[]), 2, "line 1: found no header");
    assert_fails(&replay(ROWS, &[]), 2, "line 1: found no header");
    assert_fails(&replay("{\"weights\": []}", &[]), 2, "or the pickle of a PyTorch snapshot");
    assert_fails(&replay(HEADER, &[]), 2, "no allocations");
    assert_fails(&replay(b"PK\x03\x04\0\0", &[]), 2, "a zip archive");
    assert_fails(&replay(b"\x7fELF\0\0\x01", &[]), 2, "not text");
    assert_fails(&replay(b"\x28\xb5\x2f\xfd", &[]), 2, "zstd");
    assert_fails(&replay(gzip(gzip(&clean)), &[]), 2, "gzip twice");
    assert_fails(&replay(&clean, &["--gpu", "1"]), 2, "a log holds one device");
    assert_fails(
        &replay(clean.replace("Size", "Bytes"), &[]),
        2,
        "line 1: the header has no Size column",
    );
}
