//! A socket during its handshake: records in both directions, and between neighbours descriptors too.
//!
//! It never reads past a record, since what follows the last one belongs to the link.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use socket2::{Domain, SockAddr, SockRef, Socket, Type};
use tokio::io::Interest;

use crate::sys::fork::Descriptor;
use crate::sys::ready;
use crate::{Error, ErrorKind, Result};

const LONGEST_RECORD: usize = 8 << 10;
const MOST_FILES: usize = 2;
const CONTROL: usize = rustix::cmsg_space!(ScmRights(MOST_FILES));

pub(super) struct Channel {
    pub socket: Descriptor,
    /// The descriptors that have come.
    pub files: Vec<Descriptor>,
    /// The socket only leads to a porter, which carries the bytes as datagrams.
    pub is_bridged: bool,
}

pub(super) fn new_socket(domain: Domain) -> Result<Descriptor> {
    let socket = Socket::new(domain, Type::STREAM.nonblocking(), None);
    socket.map(Descriptor::new).map_err(|error| Error::system("opening a socket", error))
}

/// Turns an IPv4 address that a dual-stack socket reports back into itself.
pub(super) fn plain(address: io::Result<SockAddr>) -> Option<SocketAddr> {
    let mut address = address.ok()?.as_socket()?;
    address.set_ip(address.ip().to_canonical());
    Some(address)
}

impl Channel {
    pub fn new(socket: Descriptor) -> Self {
        Self { socket, files: Vec::new(), is_bridged: false }
    }

    pub async fn connect(socket: Descriptor, to: &SockAddr) -> Result<Self> {
        let failed = |error| Error::system("connecting", error);
        while let Err(error) = SockRef::from(&socket).connect(to) {
            match error.raw_os_error() {
                Some(libc::EISCONN) => break,
                Some(libc::EINPROGRESS | libc::EALREADY) => {
                    ready(socket.as_fd(), Interest::WRITABLE).await.map_err(failed)?;
                }
                // A Unix socket's queue is full.
                Some(libc::EAGAIN) => tokio::time::sleep(Duration::from_millis(5)).await,
                _ => return Err(failed(error)),
            }
        }
        Ok(Self::new(socket))
    }

    pub fn local(&self) -> Option<SocketAddr> {
        plain(SockRef::from(&self.socket).local_addr())
    }

    pub fn remote(&self) -> Option<SocketAddr> {
        plain(SockRef::from(&self.socket).peer_addr())
    }

    /// Sends without waiting: a whole handshake fits in any socket's buffer.
    pub fn write(&self, bytes: &[u8], files: &[BorrowedFd<'_>]) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); CONTROL];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(files));
        }
        match rustix::net::sendmsg(&self.socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL) {
            Ok(count) if count == bytes.len() => Ok(()),
            result => Err(Error::system("writing the handshake", result.err().unwrap_or(Errno::NOBUFS))),
        }
    }

    pub fn send(&self, record: &[u8], files: &[BorrowedFd<'_>]) -> Result<()> {
        self.write(&[&(record.len() as u16).to_le_bytes(), record].concat(), files)
    }

    /// Reads at least one byte.
    pub async fn read(&mut self, room: &mut [u8]) -> Result<usize> {
        loop {
            let error = match self.try_read(room) {
                Ok(0) => return Err(Error::new(ErrorKind::PeerLost, "it hung up during the handshake")),
                Ok(count) => return Ok(count),
                Err(Errno::AGAIN) => ready(self.socket.as_fd(), Interest::READABLE).await.err(),
                Err(error) => Some(error.into()),
            };
            if let Some(error) = error {
                return Err(Error::system("reading the handshake", error));
            }
        }
    }

    fn try_read(&mut self, room: &mut [u8]) -> Result<usize, Errno> {
        let mut space = [MaybeUninit::uninit(); CONTROL];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let read = rustix::net::recvmsg(
            &self.socket,
            &mut [IoSliceMut::new(room)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(files) = message {
                self.files.extend(files.map(Descriptor::new));
                self.files.truncate(MOST_FILES);
            }
        }
        if read.flags.contains(ReturnFlags::CTRUNC) { Err(Errno::MFILE) } else { Ok(read.bytes) }
    }

    async fn fill(&mut self, room: &mut [u8]) -> Result<()> {
        let mut filled = 0;
        while filled < room.len() {
            filled += self.read(&mut room[filled..]).await?;
        }
        Ok(())
    }

    pub async fn receive(&mut self) -> Result<Vec<u8>> {
        let mut length = [0; 2];
        self.fill(&mut length).await?;
        let length = usize::from(u16::from_le_bytes(length));
        if length > LONGEST_RECORD {
            return Err(Error::protocol("a record of its handshake is too long"));
        }
        let mut record = vec![0; length];
        self.fill(&mut record).await?;
        Ok(record)
    }

    /// The newest descriptor that has come.
    pub fn take_file(&mut self) -> Result<Descriptor> {
        self.files.pop().ok_or_else(|| Error::protocol("its handshake lacks a descriptor"))
    }
}
