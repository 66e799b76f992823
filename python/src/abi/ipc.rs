//! Hands a block's pages to another process, as file descriptors over a Unix socket.
//!
//! A handle names its owner's socket and the block. The pages are exported only when somebody opens it,
//! so a handle holds no file. `pidfd_getfd` would need no thread, but most containers forbid it.
//!
//! The client sends the handle. The server answers with one message for each page: its size, and its
//! descriptor. A message without a descriptor is the text of an error.

mod mapping;

use std::ffi::c_int;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use mapping::Mapping;
use rustix::io::retry_on_intr;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::rand::{GetRandomFlags, getrandom};
use tightfit::framework::{Imported, SharedLayout};
use tightfit::{Error, Result};
use tightfit_capi::gpu::Gpu;
use tightfit_capi::status::{Out, Status, answer, give_up, given};

/// For each message. The owner may be stopped, or be gone and have left its socket to a child.
const PATIENCE: Duration = Duration::from_secs(60);

/// Anyone can list the sockets' names, so only the secret shows that a handle came from here.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct Server {
    name: [u8; 16],
    secret: [u8; 16],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Handle {
    /// The owner's device, and its pool's name for the pages. All zero if they have none.
    pages: [u64; 3],
    server: Server,
    address: u64,
    id: u64,
    /// Of the pages together, and of the block's start in them.
    size: u64,
    offset: u64,
}

impl Handle {
    fn request(&self) -> Vec<u8> {
        [&self.server.secret[..], &self.address.to_le_bytes(), &self.id.to_le_bytes()].concat()
    }
}

fn socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

fn limit_waits(socket: &OwnedFd) -> io::Result<()> {
    let limit = |way| Ok(set_socket_timeout(socket, way, Some(PATIENCE))?);
    [Timeout::Recv, Timeout::Send].into_iter().try_for_each(limit)
}

fn send(socket: &OwnedFd, bytes: &[u8], file: Option<&OwnedFd>) -> io::Result<()> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, files) = (SendAncillaryBuffer::new(&mut room), file.map(OwnedFd::as_fd));
    if files.is_some() {
        control.push(SendAncillaryMessage::ScmRights(files.as_slice()));
    }
    retry_on_intr(|| {
        net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)
    })?;
    Ok(())
}

fn receive(socket: &OwnedFd) -> io::Result<(Vec<u8>, Option<OwnedFd>)> {
    let (mut bytes, mut room) =
        ([0; 1024], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let (mut control, flags) = (RecvAncillaryBuffer::new(&mut room), RecvFlags::CMSG_CLOEXEC);
    let got = retry_on_intr(|| {
        net::recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags)
    })?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok((bytes[..got.bytes].into(), file))
}

impl Server {
    fn address(&self) -> io::Result<SocketAddrUnix> {
        let name = format!("tightfit-{:032x}", u128::from_le_bytes(self.name));
        Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
    }

    /// This process's, which starts with the first handle.
    fn own() -> io::Result<Self> {
        static OWN: Mutex<Option<Server>> = Mutex::new(None);
        let mut own = OWN.lock().unwrap_or_else(PoisonError::into_inner);
        own.map_or_else(|| Self::start().map(|server| *own.insert(server)), Ok)
    }

    fn start() -> io::Result<Self> {
        let (mut server, listener) = (Self { name: [0; 16], secret: [0; 16] }, socket()?);
        for bytes in [&mut server.name, &mut server.secret] {
            getrandom(bytes, GetRandomFlags::empty())?;
        }
        net::bind(&listener, &server.address()?)?;
        net::listen(&listener, 128)?;
        let thread = || std::thread::Builder::new().name("tightfit-ipc".into());
        thread().spawn(move || {
            loop {
                match net::accept_with(&listener, SocketFlags::CLOEXEC) {
                    // A thread each, so that a client that stalls holds up no other.
                    Ok(client) => _ = thread().spawn(move || server.serve(&client)),
                    // Out of files, which another thread may close.
                    Err(_) => std::thread::sleep(Duration::from_millis(10)),
                }
            }
        })?;
        Ok(server)
    }

    fn serve(&self, client: &OwnedFd) -> io::Result<()> {
        limit_waits(client)?;
        let (request, _) = receive(client)?;
        let Some(([address, id], [])) = request.strip_prefix(&self.secret).map(<[u8]>::as_chunks)
        else {
            return send(client, b"the handle is not one of its owner's", None);
        };
        let (address, id) = (u64::from_le_bytes(*address), u64::from_le_bytes(*id));
        for index in 0.. {
            match Gpu::with_owner(address, |gpu| gpu.framework.export_page(address, id, index)) {
                Ok(Some((descriptor, size))) => {
                    // SAFETY: the descriptor is new, and ours to close.
                    let page = unsafe { OwnedFd::from_raw_fd(descriptor) };
                    send(client, &size.to_le_bytes(), Some(&page))?;
                }
                Ok(None) => break,
                Err(Error::UnknownAddress(_)) => {
                    return send(client, b"its owner has freed it", None);
                }
                Err(error) => return send(client, error.to_string().as_bytes(), None),
            }
        }
        Ok(())
    }
}

fn open(gpu: &Gpu, handle: &Handle) -> Result<Imported> {
    let fail = |why: &str| Error::Unsupported(format!("cannot open a shared block: {why}").into());
    let unreachable = |error: io::Error| {
        fail(&format!(
            "its owner does not answer ({error}). It must still be running, in this network namespace"
        ))
    };
    let connect = || {
        let socket = socket()?;
        limit_waits(&socket)?;
        let address = handle.server.address()?;
        retry_on_intr(|| net::connect(&socket, &address))?;
        send(&socket, &handle.request(), None).map(|()| socket)
    };
    let (socket, mut pages) = (connect().map_err(unreachable)?, gpu.framework.import(handle.size)?);
    while pages.missing() > 0 {
        let (bytes, page) = receive(&socket).map_err(unreachable)?;
        match (<[u8; 8]>::try_from(&*bytes), page) {
            (Ok(size), Some(page)) => {
                // SAFETY: the descriptor is open, and its owner has exported it with this size.
                unsafe { pages.push(page.as_raw_fd(), u64::from_le_bytes(size)) }?
            }
            (Ok(_), None) => return Err(fail("this process has too many open files")),
            _ if bytes.is_empty() => return Err(unreachable(io::ErrorKind::UnexpectedEof.into())),
            _ => return Err(fail(&String::from_utf8_lossy(&bytes))),
        }
    }
    Ok(pages)
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_ipc_share(block: usize, handle: Out<'_, Handle>) -> Status {
    let address = block as u64;
    let share = |gpu: &Gpu| {
        let id = gpu.runtime.allocation(address).ok_or(Error::UnknownAddress(address))?.id;
        let SharedLayout { size, offset, name } = gpu.framework.shared_layout(address, id)?;
        let pages = name.map_or([0; 3], |[home, era]| [gpu.ordinal as u64, home, era]);
        let fail = |error| Error::Unsupported(format!("cannot share a block: {error}").into());
        Ok(Handle { pages, server: Server::own().map_err(fail)?, address, id, size, offset })
    };
    answer("handle", handle, || Gpu::with_owner(address, share))
}

#[unsafe(no_mangle)]
extern "C" fn tightfit_ipc_open(
    device: c_int,
    handle: &Handle,
    mapping: Out<'_, *const Mapping>,
    block: Out<'_, usize>,
) -> Status {
    answer("mapping", mapping, || {
        let key =
            (handle.pages != [0; 3]).then_some((handle.server, handle.pages, handle.size, device));
        let pages = Mapping::find(key, || open(Gpu::open(device)?, handle))?;
        given("block", block)?.write((pages.address() + handle.offset) as usize);
        Ok(Arc::into_raw(pages))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tightfit_ipc_close(mapping: *const Mapping) {
    // SAFETY: it came from `tightfit_ipc_open`, and is closed once for each time that it did.
    give_up(unsafe { Arc::from_raw(mapping) }, |_| Ok(()));
}
