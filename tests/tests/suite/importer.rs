//! The far side of a shared block: it maps the pages whose descriptors come over a socket, and fills them.
#![cfg(target_os = "linux")]

use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

use sendfd::{RecvWithFd, SendWithFd};
use tightfit::framework::Framework;

use crate::process::{as_child, complaints};
use crate::rig::{Cuda, Rig, start};

const MOST_PAGES: usize = 64;

/// A message has a block's offset in its pages, its length, the byte, and the size of each page.
pub struct Importer(Mutex<UnixStream>);

impl Importer {
    /// The mock's descriptors mean nothing to another process.
    pub fn in_thread(rig: &dyn Rig, test: impl FnOnce(Self)) {
        let (near, far) = UnixStream::pair().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| serve(rig, far));
            test(Self(Mutex::new(near)));
        });
    }

    pub fn in_process(test: impl FnOnce(Self)) {
        let stdin = || std::io::stdin().as_fd().try_clone_to_owned().unwrap().into();
        let mut child = as_child(&[], || serve(&Cuda::new(), stdin()));
        let (near, far) = UnixStream::pair().unwrap();
        child.stdin(OwnedFd::from(far));
        std::thread::scope(|scope| {
            scope.spawn(move || assert_eq!(complaints(&mut child), ""));
            test(Self(Mutex::new(near)));
        });
    }

    /// Returns once the block is filled and its pages are unmapped again. No work may be using it.
    pub fn fill(&self, pages: &[(OwnedFd, u64)], (offset, len): (u64, u64), byte: u8) {
        let words = [offset, len, byte.into()].into_iter().chain(pages.iter().map(|page| page.1));
        let message: Vec<u8> = words.flat_map(u64::to_ne_bytes).collect();
        let files: Vec<RawFd> = pages.iter().map(|page| page.0.as_raw_fd()).collect();
        let mut socket = self.0.lock().unwrap();
        assert_eq!(socket.send_with_fd(&message, &files).unwrap(), message.len());
        socket.read_exact(&mut [0]).expect("the importer has failed");
    }
}

fn serve(rig: &dyn Rig, mut socket: UnixStream) {
    let (runtime, stream) = start(rig.builder());
    let framework = Framework::new(runtime);
    let (mut message, mut files) = ([0; 8 * (3 + MOST_PAGES)], [0; MOST_PAGES]);
    while let (len @ 1.., count) = socket.recv_with_fd(&mut message, &mut files).unwrap() {
        let words = message[..len].as_chunks().0.iter().copied().map(u64::from_ne_bytes);
        let [offset, len, byte, ref sizes @ ..] = *words.collect::<Vec<_>>() else { panic!() };
        assert_eq!(sizes.len(), count);
        let mut pages = framework.import(sizes.iter().sum()).unwrap();
        for (&file, &size) in files.iter().zip(sizes) {
            // SAFETY: the descriptor is new, and came with this size.
            unsafe { pages.push(OwnedFd::from_raw_fd(file).as_raw_fd(), size) }.unwrap();
        }
        rig.fill(&stream, pages.address() + offset, len, byte as u8);
        drop(pages);
        socket.write_all(&[0]).unwrap();
    }
}
