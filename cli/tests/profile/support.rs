//! Builds the programs, and runs them under the command in a folder of their own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;

use serde_json::Value;

pub const MIB: u64 = 1 << 20;
pub const TIGHTFIT: &str = env!("CARGO_BIN_EXE_tightfit");

/// Holds the stand-in under the driver's name, and what is built.
static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("profile");
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    let stand_in = std::env::current_exe().unwrap().with_file_name("libtightfit_stand_in.so");
    std::os::unix::fs::symlink(stand_in, folder.join("libcuda.so.1")).unwrap();
    folder
});

/// Optimized, so that it has inlined functions and no frame pointers.
pub static JOB: LazyLock<PathBuf> = LazyLock::new(|| build("job.cpp", "job", "-O2 -g -pthread"));

pub fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/profile/programs").join(name)
}

pub fn build(file: &str, name: &str, options: &str) -> PathBuf {
    let mut compiler = Command::new(if file.ends_with(".c") { "cc" } else { "c++" });
    compiler.arg(source(file)).args(options.split(' ')).arg("-o").arg(BUILT.join(name));
    succeeded(&compiler.arg(BUILT.join("libcuda.so.1")).arg("-ldl").output().unwrap());
    BUILT.join(name)
}

/// The site of the line that ends in `@mark`.
pub fn marked(file: &str, mark: &str, function: &str) -> String {
    let text = fs::read_to_string(source(file)).unwrap();
    let line = text.lines().position(|line| line.ends_with(&format!("@{mark}"))).unwrap() + 1;
    format!("{file}:{line} {function}")
}

pub fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

#[track_caller]
pub fn succeeded(output: &Output) -> String {
    assert!(output.status.success(), "{}: {}", output.status, stderr(output));
    String::from_utf8_lossy(&output.stdout).into()
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in: {text}");
}

/// The site, the blocks and the whole MiB of each group.
pub fn groups(list: &Value) -> Vec<(String, u64, u64)> {
    let group = |group: &Value| {
        let [blocks, bytes] = ["blocks", "bytes"].map(|key| group[key].as_u64().unwrap());
        (group["site"].as_str().unwrap().into(), blocks, bytes / MIB)
    };
    list.as_array().unwrap().iter().map(group).collect()
}

pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn run(&self, options: &[&str], program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(TIGHTFIT);
        command.arg("run").args(options).arg("--").arg(program.as_ref()).current_dir(&self.0);
        command
            .env("LD_LIBRARY_PATH", &*BUILT)
            .env("TIGHTFIT_CACHE", &*BUILT)
            .env("CUDA_VISIBLE_DEVICES", "0")
            .env_remove("TIGHTFIT");
        command
    }

    pub fn report(&self, program: impl AsRef<Path>, mode: &str) -> Output {
        self.run(&["--report", "out.html"], program).arg(mode).output().unwrap()
    }

    pub fn page(&self) -> String {
        fs::read_to_string(self.join("out.html")).unwrap()
    }

    /// Those beside the page that have this extension.
    pub fn files(&self, extension: &str) -> Vec<PathBuf> {
        let all = fs::read_dir(self.join("out.tightfit")).unwrap().map(|file| file.unwrap().path());
        all.filter(|path| path.extension().unwrap() == extension).collect()
    }

    /// Of the only recording.
    pub fn explain(&self) -> Value {
        let [recording] = &self.files("tsv")[..] else { panic!("{:?}", self.files("tsv")) };
        let output = Command::new(TIGHTFIT).args(["explain", "--json"]).arg(recording).output();
        serde_json::from_str(&succeeded(&output.unwrap())).unwrap()
    }

    pub fn never_freed(&self) -> Vec<(String, u64, u64)> {
        groups(&self.explain()["process"]["never_freed"])
    }
}
