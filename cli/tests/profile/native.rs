//! What the report and the guards say of compiled programs.

use std::fs;

use crate::support::*;

fn line(mark: &str, function: &str) -> String {
    marked("job.cpp", mark, function)
}

#[test]
#[ignore = "needs a C++ compiler"]
fn the_report_has_the_peak_its_holders_and_the_leak_by_their_lines() {
    let folder = Folder::new();
    let output = folder.report(&*JOB, "train");
    assert_eq!(succeeded(&output), "done\n");
    let (report, leak) = (folder.explain(), (line("leak", "model::remember"), 10, 40));
    let holders =
        [(line("weights", "train"), 1, 100), leak.clone(), (line("scratch", "train"), 1, 32)];
    assert_eq!(groups(&report["live_at_peak"]), holders);
    assert_eq!(folder.never_freed(), std::slice::from_ref(&leak));
    assert_eq!((&report["verdict"], &report["warnings"]), (&"leak".into(), &serde_json::json!([])));
    // The stand-in's GPU holds nothing but the pool.
    assert!(report["original_peak_reserved_bytes"].as_u64() >= Some(172 * MIB));
    assert_eq!(report["process"]["peak_gpu_used_bytes"], report["original_peak_reserved_bytes"]);
    for text in [stderr(&output), folder.page()] {
        for part in ["Never freed", "172 MiB", "outside the pool", &leak.0] {
            assert_has(&text, part);
        }
    }
    assert_has(&folder.page(), &line("inlined", "train"));
}

#[test]
#[ignore = "needs a C++ compiler"]
fn without_lines_a_site_is_a_function_or_else_an_offset() {
    let [plain, stripped] = [Folder::new(), Folder::new()];
    let program = build("job.cpp", "plain", "-O1 -pthread -no-pie");
    succeeded(&plain.report(&program, "train"));
    assert_eq!(groups(&plain.explain()["live_at_peak"]), [("train".into(), 12, 172)]);

    let mut strip = std::process::Command::new("strip");
    succeeded(&strip.arg(&program).arg("-o").arg(stripped.join("bare")).output().unwrap());
    succeeded(&stripped.report("./bare", "train"));
    let holders = groups(&stripped.explain()["live_at_peak"]);
    assert_eq!(holders.iter().map(|group| group.2).collect::<Vec<_>>(), [100, 40, 32]);
    assert!(holders.iter().all(|group| group.0.starts_with("bare+0x")), "{holders:?}");
}

#[test]
#[ignore = "needs a C++ compiler"]
fn libraries_that_come_and_go_keep_their_own_names() {
    let folder = Folder::new();
    for (name, mib) in [("first", 6), ("second", 2)] {
        let options = format!("-g -O1 -shared -fPIC -DNAME={name} -DMIB={mib}");
        let file = format!("{name}.so");
        fs::copy(build("plugin.c", &file, &options), folder.join(&file)).unwrap();
    }
    succeeded(&folder.report(&*JOB, "plugins"));
    // The recording has their names by now.
    fs::remove_file(folder.join("first.so")).unwrap();
    let site = |name| marked("plugin.c", "plugin", name);
    assert_eq!(folder.never_freed(), [(site("first"), 1, 6), (site("second"), 1, 2)]);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn threads_lose_no_row() {
    let folder = Folder::new();
    succeeded(&folder.report(&*JOB, "threads"));
    let [(site, 4, 4)] = &folder.never_freed()[..] else { panic!("{:?}", folder.never_freed()) };
    assert_has(site, &line("thread", ""));
    let rows = fs::read_to_string(&folder.files("tsv")[0]).unwrap();
    assert_eq!(rows.lines().filter(|row| row.starts_with("free\t")).count(), 4 * 3001);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn pages_that_the_program_maps_count_outside_the_pool() {
    let folder = Folder::new();
    succeeded(&folder.report(&*JOB, "pages"));
    let report = folder.explain();
    assert_eq!(report["peak_requested_bytes"], 36 * MIB);
    assert_eq!(report["process"]["outside_pool_bytes"], 26 * MIB);
    assert_eq!(report["process"]["passed_on_bytes"], 26 * MIB);
    assert_eq!(folder.never_freed()[0], (line("pages", "pages"), 1, 20));
}

#[test]
#[ignore = "needs a C++ compiler"]
fn each_process_and_gpu_has_a_page_and_the_largest_is_the_report() {
    let folder = Folder::new();
    let mut command = folder.run(&["--report", "out.html"], &*JOB);
    let output = command.arg("family").env("CUDA_VISIBLE_DEVICES", "0,1").output().unwrap();
    assert_eq!(succeeded(&output), "done\ndone\n");
    assert_has(&folder.page(), &line("leak", "model::remember"));
    assert_has(&stderr(&output), "on GPU 0, with a peak of 1 MiB");
    assert_has(&stderr(&output), "on GPU 1, with a peak of 2 MiB");
    // What the forked children freed is still the parent's.
    let others = folder.files("html").into_iter().map(|page| fs::read_to_string(page).unwrap());
    assert_eq!(others.filter(|page| page.contains("Never freed")).count(), 2);

    succeeded(&folder.report(&*JOB, "idle"));
    assert!(!folder.join("out.html").exists() && !folder.join("out.tightfit").exists());
}

#[test]
#[ignore = "needs a C++ compiler"]
fn a_guard_names_the_line_that_allocated() {
    let output = Folder::new().run(&["--guard"], &*JOB).arg("overrun").output().unwrap();
    assert_has(&stderr(&output), "write past the end of 1000 bytes");
    assert_has(&stderr(&output), &line("overrun", "overrun"));
}
