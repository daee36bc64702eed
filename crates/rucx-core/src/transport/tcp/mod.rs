//! Links over TCP. A record is a kind byte, three bytes of length, and that many bytes.
//!
//! A lone small send is written at once. Those that follow it before the next progress call are
//! gathered into one write, and their operations stay pending until then. The busiest link is read
//! directly, which saves a system call a message; the others wait in the worker's poller.

mod input;
mod output;
mod socket;

use std::sync::Arc;

use slab::Slab;

use self::input::{Input, STAGE};
use self::output::{BATCH, Output, Spares};
pub(crate) use self::socket::Socket;
use super::poller::{Poller, Source};
use super::{LaneId, Receiver, Sent, Timing};
use crate::Result;
use crate::sys::tcp_state;

const HEADER: usize = 4;
/// Some processors copy several times slower between addresses that lie a few bytes apart in their pages. The
/// kernel's buffers start a page and large allocations 16 bytes into one, so ours are used from this offset on.
const SKEW: usize = 112;
/// A record that means nothing.
const PADDING: u8 = 0xf1;
/// How many reads in a row, with no sleep between, make a link the favourite.
const READS_TO_BE_FAVOURITE: u32 = 16;
/// For how many progress calls a link that has spoken is expected to speak again.
const WARMTH: u32 = 4096;

fn header(kind: u8, length: usize) -> [u8; HEADER] {
    ((length as u32) << 8 | u32::from(kind)).to_le_bytes()
}

struct Link {
    socket: Arc<Socket>,
    lane: LaneId,
    input: Input,
    output: Output,
    /// The frames sent since the last flush. A link with any is on the `unflushed` list.
    frames: u32,
    /// The last flush found a burst, so the next frame is probably the start of another.
    bursting: bool,
    /// Somebody was told to wait, for room or for gathered bytes to leave.
    awaited: bool,
    /// The poller watches for room.
    watching_writes: bool,
}

#[derive(Default)]
pub(super) struct Tcp {
    links: Slab<Link>,
    unflushed: Vec<usize>,
    spares: Spares,
    stage: Vec<u8>,
    /// The link that is read directly, and is not in the poller.
    favourite: Option<usize>,
    /// The link that the poller reported last, and how many times in a row.
    streak: (usize, u32),
    /// How many more calls the favourite, and the links in the poller, count as active.
    favourite_warmth: u32,
    warmth: u32,
}

impl Tcp {
    pub fn adopt(&mut self, socket: Arc<Socket>, lane: LaneId, poller: &Poller) -> Result<usize> {
        poller.add(&*socket, Source::Tcp(self.links.vacant_key()), false)?;
        if self.stage.is_empty() {
            self.stage = vec![0; SKEW + STAGE];
        }
        self.warmth = WARMTH;
        let (input, output) = (Input::new(), Output::default());
        Ok(self.links.insert(Link {
            socket,
            lane,
            input,
            output,
            frames: 0,
            bursting: false,
            awaited: false,
            watching_writes: false,
        }))
    }

    pub fn close(&mut self, index: usize, poller: &Poller) -> Arc<Socket> {
        let link = self.links.remove(index);
        poller.remove(&*link.socket);
        self.favourite.take_if(|favourite| *favourite == index);
        self.unflushed.retain(|&other| other != index);
        link.socket
    }

    pub fn into_sockets(self) -> impl Iterator<Item = Arc<Socket>> {
        self.links.into_iter().map(|(_, link)| link.socket)
    }

    #[inline]
    pub fn send(
        &mut self,
        index: usize,
        kind: u8,
        length: usize,
        timing: Timing,
        fill: impl FnOnce(&mut [u8]),
    ) -> Sent {
        let link = &mut self.links[index];
        if !link.output.takes_frames() {
            link.awaited = true;
            return Sent::Blocked;
        }
        link.output.gather(kind, length, &mut self.spares, fill);
        if link.frames == 0 {
            self.unflushed.push(index);
        }
        link.frames = link.frames.saturating_add(1);
        let at_once = match timing {
            Timing::Free | Timing::Now => true,
            Timing::Soon => (link.frames == 1 && !link.bursting) || link.output.len() >= BATCH,
            Timing::WithBody => link.output.len() >= BATCH,
        };
        if at_once {
            link.output.write(&link.socket, &[], &mut self.spares);
            if link.output.len() == 0 {
                return Sent::Gone;
            }
        }
        link.awaited = true;
        if timing == Timing::Now && link.output.retract(length) { Sent::Blocked } else { Sent::Gathered }
    }

    pub fn send_body(&mut self, index: usize, bytes: &[u8]) -> usize {
        let link = &mut self.links[index];
        let taken =
            link.output.send_body(&link.socket, bytes, link.frames > 1 || link.bursting, &mut self.spares);
        if link.output.len() >= BATCH && !link.output.congested {
            link.output.write(&link.socket, &[], &mut self.spares);
        }
        if link.output.len() > 0 || link.output.congested {
            link.awaited = true;
            if link.frames == 0 {
                link.frames = 1;
                self.unflushed.push(index);
            }
        }
        taken
    }

    pub fn socket(&self, index: usize) -> &Socket {
        &self.links[index].socket
    }

    pub fn is_gathering(&self, index: usize) -> bool {
        self.links[index].output.len() > 0
    }

    /// Bytes that the peer's kernel does not have yet.
    pub fn undelivered(&self, index: usize) -> usize {
        let link = &self.links[index];
        link.output.len() + tcp_state::undelivered(&*link.socket)
    }

    /// The kernel keeps its count of unacknowledged bytes when a connection is reset or times out.
    pub fn has_delivered_data(&self, index: usize) -> bool {
        self.undelivered(index) <= self.links[index].output.trailing_control
    }

    #[inline(always)]
    pub fn needs_flush(&self) -> bool {
        !self.unflushed.is_empty()
    }

    /// Writes what has been gathered. Returns whether anybody was waiting for that.
    pub fn flush(&mut self, poller: &Poller, receiver: &mut impl Receiver) -> bool {
        let mut moved = false;
        while let Some(index) = self.unflushed.pop() {
            let link = &mut self.links[index];
            link.bursting = std::mem::take(&mut link.frames) > 1;
            if !link.output.congested {
                link.output.write(&link.socket, &[], &mut self.spares);
            }
            moved |= self.after_write(index, poller, receiver);
        }
        moved
    }

    fn after_write(&mut self, index: usize, poller: &Poller, receiver: &mut impl Receiver) -> bool {
        let link = &mut self.links[index];
        if link.watching_writes != link.output.congested {
            link.watching_writes = link.output.congested;
            poller.modify(&*link.socket, Source::Tcp(index), link.watching_writes);
            if self.favourite == Some(index) {
                self.rest(poller, receiver);
            }
            self.warmth = WARMTH;
        }
        let link = &mut self.links[index];
        let ready = !link.output.congested && std::mem::take(&mut link.awaited);
        if ready {
            receiver.writable(link.lane);
        }
        ready
    }

    /// Handles a link that the poller has reported.
    pub fn serve(
        &mut self,
        index: usize,
        readable: bool,
        poller: &Poller,
        receiver: &mut impl Receiver,
    ) -> bool {
        let Some(link) = self.links.get_mut(index) else { return false };
        self.warmth = WARMTH;
        let mut moved = false;
        if link.output.congested {
            link.output.write(&link.socket, &[], &mut self.spares);
            moved = self.after_write(index, poller, receiver);
        }
        if readable {
            moved |= self.read(index, receiver);
            self.streak = (index, if self.streak.0 == index { self.streak.1 + 1 } else { 1 });
        }
        if self.streak == (index, READS_TO_BE_FAVOURITE) {
            self.rest(poller, receiver);
            if !self.links[index].watching_writes {
                poller.remove(&*self.links[index].socket);
                (self.favourite, self.favourite_warmth, self.warmth) = (Some(index), WARMTH, 0);
            }
        }
        moved
    }

    fn read(&mut self, index: usize, receiver: &mut impl Receiver) -> bool {
        let link = &mut self.links[index];
        link.input.read(&link.socket, &mut self.stage[SKEW..], link.lane, receiver).unwrap_or_else(|error| {
            receiver.closed(link.lane, error);
            true
        })
    }

    /// Reads the favourite. Beside other traffic, which its system calls would slow, it must stay busy.
    pub fn poll_favourite(
        &mut self,
        beside_others: bool,
        poller: &Poller,
        receiver: &mut impl Receiver,
    ) -> bool {
        self.warmth = self.warmth.saturating_sub(1);
        let Some(index) = self.favourite else { return false };
        let moved = self.read(index, receiver);
        self.favourite_warmth = if moved { WARMTH } else { self.favourite_warmth.saturating_sub(1) };
        if self.favourite_warmth == 0 && (beside_others || self.warmth > 0) {
            self.rest(poller, receiver);
        }
        moved
    }

    /// Puts the favourite back into the poller.
    pub fn rest(&mut self, poller: &Poller, receiver: &mut impl Receiver) {
        self.streak.1 = 0;
        let Some(index) = self.favourite.take() else { return };
        let link = &self.links[index];
        if let Err(error) = poller.add(&*link.socket, Source::Tcp(index), link.watching_writes) {
            receiver.closed(link.lane, error);
        }
    }

    pub fn has_favourite(&self) -> bool {
        self.favourite.is_some()
    }

    pub fn has_links_in_poller(&self) -> bool {
        self.links.len() > usize::from(self.has_favourite())
    }

    /// Whether a link in the poller has spoken lately.
    pub fn is_warm(&self) -> bool {
        self.warmth > 0
    }

    pub fn tidy(&mut self) {
        self.links.iter_mut().for_each(|(_, link)| link.input.tidy());
    }
}
