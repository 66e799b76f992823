//! Runs programs under the command, on the stand-in driver or the real one.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::OnceLock;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Driver {
    StandIn,
    Real,
}

/// Where there is no Rust, `scripts/gpu.sh` names a folder with the command and the C cases in this.
pub fn kit() -> Option<PathBuf> {
    std::env::var_os("TIGHTFIT_RUN_KIT").map(PathBuf::from)
}

/// Makes a file in the tests' folder. Test runners may start a process for each test.
pub fn made(name: &str, make: impl FnOnce(&Path)) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("run");
    std::fs::create_dir_all(&folder).unwrap();
    let fresh = tempfile::tempdir_in(&folder).unwrap();
    make(&fresh.path().join(name));
    std::fs::rename(fresh.path().join(name), folder.join(name)).unwrap();
    folder.join(name)
}

/// The folder that has it under the driver's names.
pub fn stand_in() -> &'static Path {
    static LIBRARY: OnceLock<PathBuf> = OnceLock::new();
    let link = |name| {
        let built = std::env::current_exe().unwrap().with_file_name("libtightfit_stand_in.so");
        made(name, |path| std::os::unix::fs::symlink(built, path).unwrap())
    };
    LIBRARY.get_or_init(|| ["libcuda.so", "libcuda.so.1"].map(link)[0].clone()).parent().unwrap()
}

impl Driver {
    pub fn command(self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_remove("TIGHTFIT").env("CUDA_VISIBLE_DEVICES", "0");
        if self == Self::StandIn {
            command.env("LD_LIBRARY_PATH", stand_in()).env("TIGHTFIT_CACHE", stand_in());
        }
        command
    }

    /// `tightfit run`, up to the program's name.
    pub fn run(self, options: &[&str]) -> Command {
        let built = || env!("CARGO_BIN_EXE_tightfit").into();
        let mut command = self.command(kit().map_or_else(built, |kit| kit.join("tightfit")));
        command.arg("run").args(options).arg("--");
        command
    }
}

/// What a command that must succeed wrote to standard output and standard error.
#[track_caller]
pub fn succeeds(command: &mut Command) -> (String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
    assert!(status.success(), "{command:?}: {status}\n{stdout}\n{stderr}");
    (stdout, stderr)
}

/// Runs the calling test again, in a process that `start` gives its name to. Returns `None` in that
/// one, and otherwise its standard error.
pub fn again(start: impl FnOnce(PathBuf) -> Command) -> Option<String> {
    const IS_AGAIN: &str = "TIGHTFIT_TEST_AGAIN";
    std::env::var_os(IS_AGAIN).is_none().then(|| {
        let (mut command, thread) =
            (start(std::env::current_exe().unwrap()), std::thread::current());
        command.args(["--exact", thread.name().unwrap(), "--include-ignored"]).env(IS_AGAIN, "1");
        let (output, said) = succeeds(&mut command);
        assert!(output.contains("1 passed"), "{output}");
        said
    })
}
