//! Runs the program as a child, for when something is left to do after it, and stands in for it meanwhile:
//! signals that are sent here go there, and in the end this process ends as the program did.

use std::io;
use std::mem::MaybeUninit;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::ptr::null_mut;

use libc::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, c_int, sigset_t};

const FORWARDED: [c_int; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];

fn set_of(signals: impl IntoIterator<Item = c_int>) -> sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: the first call initializes the set.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        signals.into_iter().for_each(|signal| _ = libc::sigaddset(set.as_mut_ptr(), signal));
        set.assume_init()
    }
}

/// Returns the mask as it was.
fn mask(how: c_int, signals: &sigset_t) -> sigset_t {
    let mut before = set_of([]);
    // SAFETY: both pointers are to sets.
    unsafe { libc::sigprocmask(how, signals, &mut before) };
    before
}

pub fn run(program: &mut Command) -> io::Result<ExitStatus> {
    let awaited = set_of(FORWARDED.into_iter().chain([SIGCHLD]));
    let before = mask(libc::SIG_BLOCK, &awaited);
    // SAFETY: no handler is installed, and both calls in the closure are safe between fork and exec.
    unsafe {
        // If it is ignored, the child's status is lost.
        libc::signal(SIGCHLD, libc::SIG_DFL);
        program.pre_exec(move || {
            libc::sigprocmask(libc::SIG_SETMASK, &before, null_mut());
            // This one cannot be forwarded.
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            Ok(())
        });
    }
    let mut child = program.spawn()?;
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        forward_next(&awaited, child.id(), None);
    };
    // One that came too late for the program must not cost the report.
    while forward_next(&awaited, 0, Some(&libc::timespec { tv_sec: 0, tv_nsec: 0 })) {}
    mask(libc::SIG_SETMASK, &before);
    Ok(status)
}

/// Takes the next signal, and returns whether there was one. A `child` of 0 gets none.
fn forward_next(awaited: &sigset_t, child: u32, timeout: Option<&libc::timespec>) -> bool {
    let (mut facts, timeout) =
        (MaybeUninit::zeroed(), timeout.map_or(std::ptr::null(), std::ptr::from_ref));
    // SAFETY: the pointers are to locals or null, and zeros are valid facts. The child has not been
    // waited for, so its id is still its own.
    unsafe {
        let signal = libc::sigtimedwait(awaited, facts.as_mut_ptr(), timeout);
        // The terminal has sent its own to the program too.
        let is_from_terminal = facts.assume_init().si_code == libc::SI_KERNEL && signal != SIGHUP;
        if child != 0 && FORWARDED.contains(&signal) && !is_from_terminal {
            libc::kill(child as i32, signal);
        }
        signal > 0
    }
}

/// Returns the program's exit status, or dies of its signal.
pub fn end_as(status: ExitStatus) -> u8 {
    let Some(signal) = status.signal() else { return status.code().unwrap_or(1) as u8 };
    mask(libc::SIG_UNBLOCK, &set_of([signal]));
    // SAFETY: no handler is installed, and the pointer is to a local.
    unsafe {
        // A core file of this process would take the place of the program's.
        libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
    128 + signal as u8
}
