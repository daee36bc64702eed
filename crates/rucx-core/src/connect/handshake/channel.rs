//! A socket during its handshake: records in both directions, and over a Unix socket descriptors too.
//!
//! Over TCP it never reads past a record, since what follows the last one belongs to the link. A same-host peer sends
//! nothing after its last record until this side's worker has the link, so there one read takes all that has come.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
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
use crate::sys::{fork, limit, ready};
use crate::transport::tcp::damaged;
use crate::{Error, ErrorKind, Result};

const MAX_RECORD: usize = 8 << 10;
const MAX_FILES: usize = 4;
const CONTROL: usize = rustix::cmsg_space!(ScmRights(MAX_FILES));

/// The wait before another try, when a Unix socket has no room for a connection or for descriptors.
const RETRY_DELAY: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Medium {
    Tcp,
    /// A context's Unix socket.
    Unix,
    /// One end of a socket pair, whose other end a `UdConnectionManager` relays as datagrams.
    Ud,
}

pub(crate) struct Channel {
    pub socket: Descriptor,
    pub medium: Medium,
    /// Its path drops large packets, so it keeps to small ones.
    pub has_small_packets: bool,
    pub tls: Option<Box<rustls::Connection>>,
    /// The descriptors that have come.
    pub files: Vec<Descriptor>,
    /// What goes out with the next write.
    pub(super) unsent: Vec<u8>,
    unread: VecDeque<u8>,
}

pub(crate) fn new_socket(domain: Domain) -> Result<Descriptor> {
    let socket =
        fork::postpone(|| Socket::new(domain, Type::STREAM.nonblocking(), None).map(Descriptor::new));
    socket.map_err(|error| Error::system("opening a socket", error))
}

/// Turns an IPv4 address that a dual-stack socket reports back into itself.
pub(crate) fn canonical(address: io::Result<SockAddr>) -> Option<SocketAddr> {
    let mut address = address.ok()?.as_socket()?;
    address.set_ip(address.ip().to_canonical());
    Some(address)
}

fn hung_up() -> Error {
    Error::new(ErrorKind::PeerLost, "it hung up during the handshake")
}

fn write_failed(error: Errno) -> Error {
    Error::system("writing the handshake", error)
}

impl Channel {
    pub fn new(socket: Descriptor, medium: Medium) -> Self {
        let (files, unsent, unread) = Default::default();
        Self { socket, medium, has_small_packets: false, tls: None, files, unsent, unread }
    }

    pub async fn connect(socket: Descriptor, to: &SockAddr, medium: Medium) -> Result<Self> {
        let failed = |error| Error::system("connecting", error);
        // Calling `connect` again reports how the attempt in progress has ended.
        while let Err(error) = SockRef::from(&socket).connect(to) {
            match error.raw_os_error() {
                Some(libc::EISCONN) => break,
                Some(libc::EINPROGRESS | libc::EALREADY) => {
                    ready(socket.as_fd(), Interest::WRITABLE).await.map_err(failed)?;
                }
                Some(libc::EAGAIN) => tokio::time::sleep(RETRY_DELAY).await,
                _ => return Err(failed(error)),
            }
        }
        Ok(Self::new(socket, medium))
    }

    pub fn local(&self) -> Option<SocketAddr> {
        canonical(SockRef::from(&self.socket).local_addr())
    }

    pub fn remote(&self) -> Option<SocketAddr> {
        canonical(SockRef::from(&self.socket).peer_addr())
    }

    /// Whether it is a TCP connection that leaves this host. One to an address of the host's own comes from that address.
    pub fn leaves_host(&self) -> bool {
        self.medium == Medium::Tcp
            && self
                .local()
                .zip(self.remote())
                .is_some_and(|(local, remote)| local.ip() != remote.ip() && !remote.ip().is_loopback())
    }

    /// The most bytes in a packet, or 0 if packets cross no network.
    pub(super) fn segment_between_hosts(&self) -> u16 {
        if self.leaves_host() { SockRef::from(&self.socket).tcp_mss().unwrap_or(0) as u16 } else { 0 }
    }

    pub(super) fn queue_record(&mut self, proof: &[u8], body: &[u8]) {
        self.unsent.extend(((proof.len() + body.len()) as u16).to_le_bytes());
        self.unsent.extend(proof.iter().chain(body));
    }

    /// Sends without waiting: a whole handshake fits in any socket's buffer.
    pub fn flush(&mut self) -> Result<()> {
        if let Some(session) = &mut self.tls {
            let plain = std::mem::take(&mut self.unsent);
            session.writer().write_all(&plain).map_err(damaged)?;
            while session.wants_write() {
                session.write_tls(&mut self.unsent).map_err(damaged)?;
            }
        }
        self.try_flush(&[]).map_err(write_failed)
    }

    /// Runs the handshake of TLS. All that follows goes through that session.
    pub(super) async fn start_tls(
        &mut self,
        session: Box<rustls::Connection>,
    ) -> Result<&rustls::Connection> {
        self.tls = Some(session);
        loop {
            self.flush()?;
            if !self.tls.as_ref().is_some_and(|session| session.is_handshaking()) {
                return Ok(self.tls.as_ref().expect("it was set above"));
            }
            self.read_tls_record().await?;
        }
    }

    /// Reads exactly one, since the next may belong to the link.
    async fn read_tls_record(&mut self) -> Result<()> {
        const HEADER: usize = 5;
        let (mut record, mut filled) = (vec![0; HEADER], 0);
        while filled < record.len() {
            filled += self.read_socket(&mut record[filled..]).await?;
            if filled == HEADER {
                record.resize(HEADER + usize::from(u16::from_be_bytes([record[3], record[4]])), 0);
            }
        }
        let (session, mut rest) =
            (self.tls.as_mut().expect("only a channel with TLS has its records"), &record[..]);
        while !rest.is_empty() && session.read_tls(&mut rest).map_err(damaged)? > 0 {}
        session.process_new_packets().map(drop).map_err(damaged)
    }

    /// The descriptors that all of a user's processes have on their way count against the sender's soft limit,
    /// so this may have to raise that, or to wait for peers to take theirs.
    pub async fn flush_with(&mut self, files: &[BorrowedFd<'_>]) -> Result<()> {
        if files.is_empty() {
            return self.flush();
        }
        loop {
            match self.try_flush(files) {
                Err(Errno::TOOMANYREFS) if limit::double_limit() => {}
                Err(Errno::TOOMANYREFS) => tokio::time::sleep(RETRY_DELAY).await,
                result => return result.map_err(write_failed),
            }
        }
    }

    fn try_flush(&mut self, files: &[BorrowedFd<'_>]) -> Result<(), Errno> {
        let mut space = [MaybeUninit::uninit(); CONTROL];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(files));
        }
        let bytes = [IoSlice::new(&self.unsent)];
        let count = rustix::net::sendmsg(&self.socket, &bytes, &mut control, SendFlags::NOSIGNAL)?;
        self.unsent.drain(..count);
        if self.unsent.is_empty() { Ok(()) } else { Err(Errno::NOBUFS) }
    }

    /// Reads at least one byte.
    pub async fn read(&mut self, room: &mut [u8]) -> Result<usize> {
        while let Some(session) = &mut self.tls {
            match session.reader().read(room) {
                Ok(count @ 1..) => return Ok(count),
                Ok(0) => return Err(hung_up()),
                Err(_) => self.read_tls_record().await?,
            }
        }
        self.read_socket(room).await
    }

    async fn read_socket(&mut self, room: &mut [u8]) -> Result<usize> {
        let failed = |error: io::Error| Error::system("reading the handshake", error);
        loop {
            match self.try_read(room) {
                Ok(0) => return Err(hung_up()),
                Ok(count) => return Ok(count),
                Err(Errno::AGAIN) => ready(self.socket.as_fd(), Interest::READABLE).await.map_err(failed)?,
                Err(error) => return Err(failed(error.into())),
            }
        }
    }

    fn try_read(&mut self, room: &mut [u8]) -> Result<usize, Errno> {
        if self.medium != Medium::Unix {
            return rustix::io::read(&self.socket, room);
        }
        if self.unread.is_empty() {
            self.read_ahead()?;
        }
        Ok(self.unread.read(room).unwrap_or(0))
    }

    fn read_ahead(&mut self) -> Result<(), Errno> {
        let (mut room, mut space) = ([0; 256], [MaybeUninit::uninit(); CONTROL]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut parts = [IoSliceMut::new(&mut room)];
        let read = rustix::net::recvmsg(&self.socket, &mut parts, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(files) = message {
                self.files.extend(files.map(Descriptor::new));
                self.files.truncate(MAX_FILES);
            }
        }
        self.unread.extend(&room[..read.bytes]);
        // The kernel drops the descriptors that would exceed our limit.
        if read.flags.contains(ReturnFlags::CTRUNC) { Err(Errno::MFILE) } else { Ok(()) }
    }

    pub(super) async fn fill(&mut self, room: &mut [u8]) -> Result<()> {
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
        if length > MAX_RECORD {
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
