//! The receiving half of a TCP link: many small records a read, large bodies read into place.

use std::io::IoSliceMut;

use rustix::io::Errno;
use rustix::net::RecvFlags;

use super::{HEADER, Socket, Tls};
use crate::transport::{BODY, LARGEST_FRAME, LaneId, Receiver};
use crate::{Error, Result};

/// The size of the worker's one buffer for reading.
pub(super) const READ_BUFFER: usize = 128 << 10;
/// From this size on, a read of its own costs a body less than a copy.
const LARGE_BODY: usize = 16 << 10;
/// What a read of scattered data takes beyond its record: enough for the next chunk's headers, but few of its bytes.
const NEXT_HEADERS: usize = 256;
/// How many reads a link gets in one progress call.
const READS_A_POLL: usize = 16;

pub(super) struct Input {
    /// The start of a record whose end has not come.
    partial: Vec<u8>,
    /// How much of the current body record has not come.
    body_left: usize,
}

impl Input {
    pub fn new() -> Self {
        Self { partial: Vec::new(), body_left: 0 }
    }

    /// Delivers what has come, and returns whether anything had.
    pub fn read(
        &mut self,
        socket: &Socket,
        buffer: &mut [u8],
        lane: LaneId,
        receiver: &mut impl Receiver,
    ) -> Result<bool> {
        for round in 0..READS_A_POLL {
            // All links share the buffer, so a partial record is kept aside between reads.
            let kept = self.partial.len();
            buffer[..kept].copy_from_slice(&self.partial);
            let tail = &mut buffer[kept..READ_BUFFER];
            let (mut result, mut asked, mut placed) = (None, tail.len(), 0);
            if self.body_left >= LARGE_BODY {
                let body_left = self.body_left;
                // What follows the record goes to the read buffer, in the same call.
                let mut read_in_place = |parts: &mut [IoSliceMut<'_>], length: usize| {
                    asked = length + parts.last().map_or(0, |tail| tail.len());
                    let count = rustix::io::readv(socket, parts);
                    placed = count.map_or(0, |count| count.min(length));
                    result = Some(count);
                    placed
                };
                let mut is_scattered = false;
                receiver.place_runs(lane, body_left, &mut |rooms| {
                    let length = rooms.iter().map(|room| room.len()).sum();
                    let tail = &mut tail[..if length < body_left { 0 } else { NEXT_HEADERS }];
                    let mut parts = rooms;
                    parts.push(IoSliceMut::new(tail));
                    is_scattered = true;
                    read_in_place(&mut parts, length)
                });
                if !is_scattered {
                    receiver.place(lane, &mut |room| {
                        if room.len() < LARGE_BODY {
                            return 0;
                        }
                        let length = room.len().min(body_left);
                        let tail = if length < body_left { &mut [][..] } else { &mut *tail };
                        read_in_place(
                            &mut [IoSliceMut::new(&mut room[..length]), IoSliceMut::new(tail)],
                            length,
                        )
                    });
                }
                self.body_left -= placed;
            }
            let count = match result.unwrap_or_else(|| {
                rustix::net::recv(socket, tail, RecvFlags::empty()).map(|(count, _)| count)
            }) {
                Ok(0) => return Err(socket.cause(None)),
                Ok(count) => count,
                Err(Errno::AGAIN | Errno::INTR) => return Ok(round > 0),
                Err(error) => return Err(socket.cause(Some(error))),
            };
            self.parse(&buffer[..kept + count - placed], lane, receiver)?;
            // The socket is empty, and asking again would only cost a system call.
            if count < asked {
                break;
            }
        }
        Ok(true)
    }

    /// Likewise. Every byte has to be copied out of its TLS record, so none is read into place.
    pub fn read_encrypted(
        &mut self,
        socket: &Socket,
        tls: &mut Tls,
        buffer: &mut [u8],
        lane: LaneId,
        receiver: &mut impl Receiver,
    ) -> Result<bool> {
        for round in 0..READS_A_POLL {
            let count = match rustix::net::recv(socket, &mut *buffer, RecvFlags::empty()) {
                Ok((0, _)) => return Err(socket.cause(None)),
                Ok((count, _)) => count,
                Err(Errno::AGAIN | Errno::INTR) => return Ok(round > 0),
                Err(error) => return Err(socket.cause(Some(error))),
            };
            tls.decrypt(&buffer[..count], |bytes| {
                if self.partial.is_empty() {
                    return self.parse(bytes, lane, receiver);
                }
                let joined = [&self.partial, bytes].concat();
                self.parse(&joined, lane, receiver)
            })?;
            if count < buffer.len() {
                break;
            }
        }
        Ok(true)
    }

    #[inline(always)]
    fn parse(&mut self, mut bytes: &[u8], lane: LaneId, receiver: &mut impl Receiver) -> Result<()> {
        loop {
            if self.body_left > 0 && !bytes.is_empty() {
                let (piece, rest) = bytes.split_at(self.body_left.min(bytes.len()));
                receiver.body(lane, piece);
                (self.body_left, bytes) = (self.body_left - piece.len(), rest);
            }
            let Some((&header, rest)) = bytes.split_first_chunk::<HEADER>() else { break };
            let (kind, length) = (header[0], (u32::from_le_bytes(header) >> 8) as usize);
            if kind == BODY {
                (self.body_left, bytes) = (length, rest);
            } else if length > LARGEST_FRAME {
                return Err(Error::protocol(format_args!("a frame of {length} bytes is too long")));
            } else if let Some((frame, rest)) = rest.split_at_checked(length) {
                if kind < BODY {
                    receiver.frame(lane, kind, frame);
                }
                bytes = rest;
            } else {
                break;
            }
        }
        self.partial.clear();
        self.partial.extend_from_slice(bytes);
        Ok(())
    }

    pub fn trim(&mut self) {
        self.partial.shrink_to_fit();
    }
}
