//! Cases that need a process of their own: exit, fork, and machines without a working driver.
//!
//! Each test runs itself again as a child, and the child does the real work.
#![cfg(target_os = "linux")]

use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

use tightfit::{Buffer, DeviceErrorKind, HostPools, cuda, mock};

use crate::rig::{Cuda, Rig};

const IS_CHILD: &str = "TIGHTFIT_TEST_CHILD";

/// In the child, runs `case` and exits. In the parent, gives the command that runs this test as a
/// child, behind the words of `launcher`.
pub fn as_child(launcher: &[&str], case: impl FnOnce()) -> Command {
    if std::env::var_os(IS_CHILD).is_some() {
        case();
        println!("the case ran");
        std::process::exit(0);
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new("env");
    command.args(launcher).arg(std::env::current_exe().unwrap());
    command.args([&test, "--exact", "--include-ignored", "--nocapture"]).env(IS_CHILD, "1");
    command
}

/// The standard error of a child that must succeed.
pub fn complaints(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.code(), Some(0), "{stderr}");
    assert!(String::from_utf8_lossy(&output.stdout).contains("the case ran"));
    stderr
}

/// Runs `case` in a child, and expects a silent success.
fn in_child(prepare: impl FnOnce(&mut Command), case: impl FnOnce()) {
    let mut command = as_child(&[], case);
    prepare(&mut command);
    assert_eq!(complaints(&mut command), "");
}

/// The variable alone turns it all on, and nothing is ever dropped.
fn reports_and_the_trace_survive_exit<R: Rig>(rig: fn() -> R) {
    const LINE: u32 = line!() + 4;
    let mut child = as_child(&[], || {
        let rig = rig();
        let stream = rig.builder().guard(false).build().unwrap().stream().unwrap();
        let [kept, freed] = [stream.zeros::<u8>(1001), stream.zeros(77)].map(Result::unwrap);
        rig.poke(&stream, kept.address() - 1, 1);
        rig.poke(&stream, freed.address() + 77, 2);
        drop(freed);
        std::mem::forget(kept);
    });
    let folder = tempfile::tempdir().unwrap();
    let said =
        complaints(child.env("TIGHTFIT", "Guard, leaks, trace=Run.csv").current_dir(&folder));
    let site = format!("{}:{LINE}:", file!());
    for words in
        ["write past the end of 77 bytes", "write before the start of 1001 bytes", " in 1 from"]
    {
        assert!(said.lines().any(|line| line.contains(words) && line.contains(&site)), "{said}");
    }
    assert_eq!(std::fs::read_to_string(folder.path().join("Run.csv")).unwrap().lines().count(), 4);
}

#[test]
fn reports_and_the_trace_survive_exit_on_the_mock() {
    reports_and_the_trace_survive_exit(mock::Device::new);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn reports_and_the_trace_survive_exit_on_cuda() {
    reports_and_the_trace_survive_exit(Cuda::new);
}

#[test]
fn the_variable_configures_the_process_registry() {
    let case = || {
        let code = tightfit::Registry::builder().settings(&"limit=1GiB,poison".parse().unwrap());
        let registry = tightfit::init_registry(code.clone()).unwrap();
        assert!(std::ptr::eq(registry, tightfit::registry().unwrap()));
        assert!(tightfit::init_registry(code).is_err());
        let runtime = registry.runtime(0).unwrap();
        assert_eq!((runtime.device_info().ordinal, runtime.stats().limit), (1, Some(6 << 30)));
        let stream = runtime.stream().unwrap();
        assert_eq!(stream.download(&stream.uninit::<u8>(1).unwrap()), Ok(vec![0xFF]));
        let own = mock::Device::new().builder().ignore_environment().build().unwrap();
        assert_eq!(own.stats().limit, None);
    };
    in_child(|child| _ = child.env("TIGHTFIT", "backend=mock,devices=1,limit=6GiB"), case);
}

#[test]
fn a_bad_variable_is_named() {
    let case = || {
        let errors = [mock::Device::new().builder().build().err(), tightfit::registry().err()];
        assert!(
            errors.iter().all(|e| e.as_ref().unwrap().to_string().contains("variable TIGHTFIT"))
        );
    };
    in_child(|child| _ = child.env("TIGHTFIT", "poisson"), case);
}

#[test]
#[ignore = "needs a CUDA GPU and compute-sanitizer"]
fn compute_sanitizer_sees_an_overrun_under_cuda_malloc_only() {
    let mut child = as_child(&["compute-sanitizer"], || {
        let gpu = Cuda::new();
        let stream = gpu.builder().build().unwrap().stream().unwrap();
        gpu.poke(&stream, stream.allocate(1001).unwrap() + 1001, 1);
        let _ = stream.synchronize();
    });
    let mut said = |settings| {
        String::from_utf8(child.env("TIGHTFIT", settings).output().unwrap().stdout).unwrap()
    };
    let (pooled, exact) = (said("allocator=best-fit"), said("allocator=cuda-malloc"));
    assert!(
        pooled.contains("the case ran") && pooled.contains("ERROR SUMMARY: 0 errors"),
        "{pooled}"
    );
    assert!(
        ["Invalid __global__ write of size 1", "001 bytes"]
            .iter()
            .all(|words| exact.contains(words)),
        "{exact}"
    );
}

fn exit_and_fork(rig: &dyn Rig) {
    static KEPT: OnceLock<Buffer<u8>> = OnceLock::new();
    let runtime = rig.builder().build().unwrap();
    let (a, b) = (runtime.stream().unwrap(), runtime.stream().unwrap());
    KEPT.set(rig.builder().build().unwrap().stream().unwrap().zeros(1 << 30).unwrap()).unwrap();
    let mut inherited = a.zeros::<u8>(1 << 20).unwrap();
    b.fill_bytes(&mut inherited, 3).unwrap();
    let mut status = -1;
    // SAFETY: the only other thread of ours is the test harness's, which waits and holds no lock.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            drop((inherited, a, b, runtime));
            libc::_exit(0);
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(status, 0);
    assert!(a.download(&inherited).unwrap() == vec![3; 1 << 20]);
}

#[test]
fn a_static_runtime_and_a_forked_child_exit_cleanly_on_the_mock() {
    in_child(|_| (), || exit_and_fork(&mock::Device::new()));
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn a_static_runtime_and_a_forked_child_exit_cleanly_on_cuda() {
    in_child(|_| (), || exit_and_fork(&Cuda::new()));
}

fn expect_unavailable(cause: &str) {
    let error = cuda::Device::new(0).unwrap_err();
    assert_eq!(error.kind(), DeviceErrorKind::Unavailable);
    assert!(error.to_string().contains(cause), "{error}");
}

/// On a machine without a driver this is the missing library, and with one the missing device.
#[test]
fn no_driver_or_no_device_is_a_quiet_error() {
    in_child(
        |child| _ = child.env("CUDA_VISIBLE_DEVICES", ""),
        || expect_unavailable("no usable device"),
    );
}

/// Builds the library `name` in `folder`, and has the child look there first.
fn provide(child: &mut Command, folder: &Path, name: &str, source: &str, flags: &[&str]) {
    std::fs::write(folder.join("stub.c"), source).unwrap();
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "stub.c", "-o", name]).args(flags).current_dir(folder);
    assert!(cc.status().unwrap().success());
    let rest = std::env::var("LD_LIBRARY_PATH").unwrap_or_default();
    child.env("LD_LIBRARY_PATH", format!("{}:{rest}", folder.display()).trim_end_matches(':'));
}

/// Puts a library that was built from `source` in the driver's place.
fn with_fake_driver(source: &str, cause: &str) {
    let folder = tempfile::tempdir().unwrap();
    let build = |child: &mut Command| provide(child, folder.path(), "libcuda.so", source, &[]);
    in_child(build, || expect_unavailable(cause));
}

/// Each library lacks a different call, so the error tells which was taken.
#[test]
fn the_driver_in_the_process_comes_before_a_stub() {
    let folder = tempfile::tempdir().unwrap();
    let build = |child: &mut Command| {
        provide(child, folder.path(), "libcuda.so", "int other;", &[]);
        provide(child, folder.path(), "libcuda.so.1", "int cuInit() { return 0; }", &[]);
        child.env("LD_PRELOAD", "libcuda.so.1");
    };
    in_child(build, || expect_unavailable("lacks cuMemAddressReserve"));
}

/// A library whose calls all return `status`.
fn driver_that_returns(status: u32) -> String {
    let names = [
        "cuInit",
        "cuDriverGetVersion",
        "cuGetErrorName",
        "cuMemAddressReserve",
        "cuUserObjectCreate",
        "cuStreamGetCaptureInfo_v2",
    ];
    names.map(|name| format!("int {name}() {{ return {status}; }}")).concat()
}

/// As in a toolkit, the stub's file has the short name, and the stub calls itself by the driver's.
fn provide_stub(child: &mut Command, folder: &Path) {
    provide(child, folder, "libcuda.so", &driver_that_returns(34), &["-Wl,-soname,libcuda.so.1"]);
}

/// This driver finds no device, so the error tells whose `cuInit` cudarc called.
#[test]
fn a_driver_that_can_be_loaded_comes_before_a_stub() {
    let folder = tempfile::tempdir().unwrap();
    let build = |child: &mut Command| {
        provide_stub(child, folder.path());
        provide(child, folder.path(), "libcuda.so.1", &driver_that_returns(100), &[]);
    };
    in_child(build, || expect_unavailable("(100)"));
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn the_gpu_works_with_a_stub_on_the_library_path() {
    let folder = tempfile::tempdir().unwrap();
    let case = || {
        let runtime = tightfit::Runtime::builder(cuda::Device::new(0).unwrap()).build().unwrap();
        let stream = runtime.stream().unwrap();
        assert_eq!(stream.download(&stream.upload(&[7u8; 9]).unwrap()).unwrap(), [7; 9]);
    };
    in_child(|child| provide_stub(child, folder.path()), case);
}

/// The real driver, behind a library that denies `CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED`.
#[test]
#[ignore = "needs a CUDA GPU"]
fn a_gpu_that_cannot_pin_says_so_and_still_copies() {
    let source = r#"
        #include <dlfcn.h>
        int cuDeviceGetAttribute(int *value, int what, int device) {
            int (*real)(int *, int, int) = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), __func__);
            return what == 99 ? *value = 0 : real(value, what, device);
        }"#;
    let folder = tempfile::tempdir().unwrap();
    let build = |child: &mut Command| {
        // Linking to this makes the driver a dependency, wherever it is installed.
        provide(child, folder.path(), "name.so", "", &["-Wl,-soname,libcuda.so.1"]);
        let flags = ["-Wl,--no-as-needed", "./name.so", "-ldl"];
        provide(child, folder.path(), "libcuda.so", source, &flags);
    };
    in_child(build, || {
        let device = cuda::Device::new(0).unwrap();
        let pool = HostPools::builder().device(device.clone()).build().pinned(None);
        assert_eq!(pool.why_plain(), Some("the device cannot pin memory"));
        let stream = tightfit::Runtime::builder(device).build().unwrap().stream().unwrap();
        let data: Vec<u32> = (0..16 << 20).collect();
        assert!(stream.download(&stream.upload(&data).unwrap()).unwrap() == data);
    });
}

#[test]
fn a_stub_without_a_driver_is_a_quiet_error() {
    let folder = tempfile::tempdir().unwrap();
    // It also hides the driver, on a machine that has one.
    let build = |child: &mut Command| {
        provide_stub(child, folder.path());
        provide(child, folder.path(), "libcuda.so.1", &driver_that_returns(34), &[]);
    };
    in_child(build, || expect_unavailable("a toolkit's stub"));
}

#[test]
fn a_library_without_the_calls_is_a_quiet_error() {
    with_fake_driver("int cuInit() { return 0; }", "lacks cuMemAddressReserve");
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn a_kernel_fault_wakes_every_waiter() {
    let case = || {
        let gpu = Cuda::new();
        crate::faults::every_waiter_hears(&gpu, |stream| {
            // Loading a kernel waits for the device, so it runs once before the stream is held.
            gpu.poke(stream, stream.zeros::<u8>(1).unwrap().address(), 0);
            stream.synchronize().unwrap();
            let hold = gpu.hold(stream);
            gpu.poke(stream, 0, 0);
            Box::new(move || drop(hold))
        });
    };
    in_child(|_| (), case);
}
