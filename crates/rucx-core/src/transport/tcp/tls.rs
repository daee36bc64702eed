//! A link's bytes within TLS, once its handshake has set that up.

use std::io::{self, BufRead, IoSlice, Write};

use rustls::Connection;

use super::Socket;
use crate::transport::peer_lost;
use crate::{Error, ErrorKind, Result};

/// How much is encrypted for one system call. It stays in the cache, and the peer decrypts it while the next is made.
const BATCH: usize = 63 << 10;
/// A record's header, its inner type and its tag, and the most that it holds.
const RECORD_OVERHEAD: usize = 5 + 1 + 16;
const LARGEST_RECORD: usize = 16 << 10;

pub(super) struct Tls {
    session: Box<Connection>,
    /// The bytes of records that wait for room in the socket.
    unsent: usize,
    /// The bytes that TLS has added to the link's own, since this was last taken.
    overhead: usize,
}

/// Gives the socket's writes the form that rustls wants.
struct Sink<'a>(&'a Socket, bool);

impl Write for Sink<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        Ok(self.0.write(parts, self.1))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Tls {
    pub fn new(mut session: Box<Connection>) -> Self {
        session.set_buffer_limit(Some(BATCH));
        Self { session, unsent: 0, overhead: 0 }
    }

    /// Whether records wait for room in the socket.
    pub fn has_unsent(&self) -> bool {
        self.unsent > 0
    }

    pub fn unsent(&self) -> usize {
        self.unsent
    }

    pub fn take_overhead(&mut self) -> usize {
        std::mem::take(&mut self.overhead)
    }

    /// Encrypts and writes the parts until the socket is full. Returns how many bytes it took, of which the last
    /// may be [unsent](Self::has_unsent).
    pub fn write(&mut self, socket: &Socket, mut parts: &mut [IoSlice<'_>], more_follows: bool) -> usize {
        let (total, mut taken) = (parts.iter().map(|part| part.len()).sum(), 0);
        loop {
            while self.session.wants_write() {
                match self.session.write_tls(&mut Sink(socket, more_follows || taken < total)) {
                    // The record of a change of keys has not been counted, and must not be left behind.
                    Ok(count @ 1..) => self.unsent = self.unsent.saturating_sub(count).max(1),
                    _ => return taken,
                }
            }
            self.unsent = 0;
            if taken == total {
                return taken;
            }
            match self.session.writer().write_vectored(parts) {
                Ok(count @ 1..) => {
                    IoSlice::advance_slices(&mut parts, count);
                    let overhead = RECORD_OVERHEAD * count.div_ceil(LARGEST_RECORD);
                    (self.unsent, self.overhead, taken) =
                        (count + overhead, self.overhead + overhead, taken + count);
                }
                _ => return taken,
            }
        }
    }

    /// Shows `deliver` the contents of each record that these bytes from the socket complete.
    pub fn decrypt(&mut self, mut bytes: &[u8], mut deliver: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        while !bytes.is_empty() {
            // No link ends by TLS's own notice.
            if self.session.read_tls(&mut bytes).map_err(damaged)? == 0 {
                return Err(peer_lost());
            }
            let result = self.session.process_new_packets();
            let mut reader = self.session.reader();
            while let Ok(contents @ [_, ..]) = reader.fill_buf() {
                let length = contents.len();
                deliver(contents)?;
                reader.consume(length);
            }
            result.map_err(damaged)?;
        }
        Ok(())
    }
}

pub(crate) fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Protocol, format!("an encrypted record was damaged or forged on its way ({cause})"))
}
