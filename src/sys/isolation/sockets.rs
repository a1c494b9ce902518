//! Passing descriptors between processes, and TCP sockets in a reaper's network namespace.

use std::ffi::c_int;
use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use crate::sys::check_errno;
use crate::sys::child::close;

pub(super) const AF_INET: c_int = 2;
pub(super) const MSG_DONTWAIT: c_int = 0x40;
const MSG_CMSG_CLOEXEC: c_int = 0x4000_0000;
const SOCK_STREAM_NONBLOCK: c_int = 1 | 0o4000;
const EINPROGRESS: i32 = 115;

unsafe extern "C" {
    pub(super) fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int;
    fn connect(fd: c_int, address: *const SocketAddress, length: u32) -> c_int;
    fn sendmsg(fd: c_int, message: *const MessageHeader, flags: c_int) -> isize;
    fn recvmsg(fd: c_int, message: *mut MessageHeader, flags: c_int) -> isize;
}

/// A `struct sockaddr_in`: the family, the port and the address in network order, and padding.
#[repr(C)]
struct SocketAddress(u16, u16, [u8; 4], [u8; 8]);

/// A `struct msghdr`.
#[repr(C)]
struct MessageHeader {
    _name: [usize; 2],
    /// A `struct iovec`: an address and a length.
    iov: *mut [usize; 2],
    iov_count: usize,
    rights: *mut ScmRights,
    rights_length: usize,
    _flags: c_int,
}

/// A `struct cmsghdr` with one descriptor.
#[repr(C)]
struct ScmRights {
    length: usize,
    socket_level_and_rights: [c_int; 2],
    fd: c_int,
}

/// Calls `transfer` with a one-byte message that carries `fd`; returns its descriptor afterwards.
fn transfer_descriptor(
    fd: c_int,
    transfer: &dyn Fn(&mut MessageHeader) -> isize,
) -> io::Result<c_int> {
    let (mut byte, mut rights) =
        (0u8, ScmRights { length: 20, socket_level_and_rights: [1, 1], fd });
    let mut part = [&raw mut byte as usize, 1];
    check_errno(transfer(&mut MessageHeader {
        _name: [0; 2],
        iov: &mut part,
        iov_count: 1,
        rights: &mut rights,
        rights_length: size_of::<ScmRights>(),
        _flags: 0,
    }))?;
    Ok(rights.fd)
}

/// Sends `fd` over the Unix socket `channel`. Does not allocate.
pub(super) fn send_descriptor(channel: RawFd, fd: c_int) -> io::Result<()> {
    // SAFETY: the message points to live buffers of the stated sizes.
    transfer_descriptor(fd, &|message| unsafe { sendmsg(channel, message, 0) }).map(drop)
}

/// Receives one descriptor from `channel`, with the `recvmsg` flags `flags`.
pub(super) fn receive_descriptor(channel: &UnixStream, flags: c_int) -> io::Result<OwnedFd> {
    let (channel, flags) = (channel.as_raw_fd(), flags | MSG_CMSG_CLOEXEC);
    // SAFETY: the message points to live buffers of the stated sizes.
    match transfer_descriptor(-1, &|message| unsafe { recvmsg(channel, message, flags) })? {
        -1 => Err(io::Error::other("the message contains no descriptor")),
        // SAFETY: the kernel has just created this descriptor, and nothing else owns it.
        fd => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
    }
}

/// In the reaper: answers one request on `channel` with a new TCP socket or, on failure, a bare
/// byte. Returns false at EOF. Does not allocate.
pub(super) fn serve_socket_request(channel: RawFd) -> bool {
    let mut byte = [0u8];
    // SAFETY: the byte is live, and this function owns the new descriptor.
    unsafe {
        if crate::sys::read(channel, byte.as_mut_ptr().cast(), 1) != 1 {
            return false;
        }
        let fd = socket(AF_INET, SOCK_STREAM_NONBLOCK, 0);
        if send_descriptor(channel, fd).is_err() {
            crate::sys::write(channel, byte.as_ptr().cast(), 1);
        }
        close(fd);
    }
    true
}

/// Starts a non-blocking connection to the loopback `port` of the reaper behind `channel`. A socket
/// stays in the network namespace that created it. Requests are interchangeable, so threads can
/// share `channel`.
pub fn connect_in_namespace(mut channel: &UnixStream, port: u16) -> io::Result<TcpStream> {
    channel.write_all(&[0])?;
    let fd = receive_descriptor(channel, 0)?;
    let address = SocketAddress(AF_INET as u16, port.to_be(), Ipv4Addr::LOCALHOST.octets(), [0; 8]);
    // SAFETY: `address` is a live `struct sockaddr_in` of the stated length.
    match check_errno(unsafe { connect(fd.as_raw_fd(), &address, size_of_val(&address) as u32) }) {
        Err(error) if error.raw_os_error() != Some(EINPROGRESS) => Err(error),
        _ => Ok(fd.into()),
    }
}
