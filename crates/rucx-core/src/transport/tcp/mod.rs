//! Links over TCP. A record is a kind byte, three bytes of length, and that many bytes.
//!
//! The frames of a [`Burst`] are gathered into one write, and their operations stay pending until then. One *hot* link is read without asking `epoll`, which saves a
//! system call a message. Every other link is in the poller.

mod burst;
mod input;
mod output;
mod socket;
#[cfg(test)]
pub(super) mod tests;
mod tls;

use std::io::IoSlice;
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;

use self::burst::Burst;
use self::input::{Input, READ_BUFFER};
use self::output::{BATCH, BufferPool, Output};
pub(crate) use self::socket::Socket;
use self::tls::Tls;
pub(crate) use self::tls::damaged;
use super::poller::{Poller, hangs_up_within};
use super::{LaneId, Linger, LinkId, Polling, Receiver, Sent, Timing, Transport};
use crate::Result;
use crate::sys::tcp_state;

const HEADER: usize = 4;
/// Some processors copy several times slower between addresses that lie a few bytes apart in their pages. The
/// kernel's buffers start a page and large allocations 16 bytes into one, so ours are used from this offset on.
const SKEW: usize = 112;
/// How many reads in a row, with no sleep between, make a link the hot one.
const READS_TO_BE_HOT: u32 = 16;
/// For how many progress calls after a link's last traffic more is expected.
const ACTIVE_POLLS: u32 = 4096;

pub(crate) struct NewLink {
    pub socket: Arc<Socket>,
    pub tls: Option<Box<rustls::Connection>>,
}

struct Link {
    socket: Arc<Socket>,
    lane: LaneId,
    input: Input,
    output: Output,
    burst: Burst,
    /// It is on the `unflushed` list.
    is_unflushed: bool,
    /// A writable event is due once the output is written.
    awaited: bool,
    /// The poller watches for room to write.
    watching_writes: bool,
}

pub(super) struct Tcp {
    links: Slab<Link>,
    unflushed: Vec<usize>,
    pool: BufferPool,
    read_buffer: Vec<u8>,
    poller: Poller,
    hot: Option<usize>,
    /// The link that the poller reported last, and how many times in a row.
    streak: (usize, u32),
    /// What is left of [`ACTIVE_POLLS`] for the hot link, and for those in the poller.
    hot_polls: u32,
    epoll_polls: u32,
}

impl Tcp {
    pub fn new(poller: Poller) -> Self {
        Self {
            links: Slab::new(),
            unflushed: Vec::new(),
            pool: BufferPool::default(),
            read_buffer: Vec::new(),
            poller,
            hot: None,
            streak: (0, 0),
            hot_polls: 0,
            epoll_polls: 0,
        }
    }

    /// Watches for room while the socket is full, and otherwise reports the link as writable if that is due.
    fn after_write(&mut self, index: usize, receiver: &mut impl Receiver) -> bool {
        let link = &mut self.links[index];
        if link.watching_writes != link.output.congested {
            link.watching_writes = link.output.congested;
            self.poller.modify(&*link.socket, LinkId::Tcp(index as u32), link.watching_writes);
            if self.hot == Some(index) {
                // Only the poller tells of room.
                self.demote_hot(receiver);
            }
            self.epoll_polls = ACTIVE_POLLS;
        }
        let link = &mut self.links[index];
        let is_writable = !link.output.congested && std::mem::take(&mut link.awaited);
        if is_writable {
            receiver.writable(link.lane);
        }
        is_writable
    }

    #[inline]
    fn after_body(&mut self, index: usize) {
        let link = &mut self.links[index];
        if link.output.len() >= BATCH && !link.output.congested {
            link.output.flush(&link.socket, &mut self.pool);
        }
        if link.output.len() == 0 {
            // What waited before has left with this body, whose end may now wait in the kernel.
            link.burst.set_waiting(false);
        }
        link.burst.set_waiting(link.output.is_holding() && !link.output.congested);
        if link.output.is_holding() || link.output.congested {
            link.awaited = true;
            // The flush writes the rest, or has the poller watch for room.
            if !std::mem::replace(&mut link.is_unflushed, true) {
                self.unflushed.push(index);
            }
        }
    }

    fn read(&mut self, index: usize, receiver: &mut impl Receiver) -> bool {
        let (Link { input, output, socket, lane, .. }, buffer) =
            (&mut self.links[index], &mut self.read_buffer[SKEW..]);
        let moved = match &mut output.tls {
            Some(tls) => input.read_encrypted(socket, tls, buffer, *lane, receiver),
            None => input.read(socket, buffer, *lane, receiver),
        };
        moved.unwrap_or_else(|error| {
            receiver.closed(*lane, error);
            true
        })
    }

    /// Puts the hot link back into the poller.
    fn demote_hot(&mut self, receiver: &mut impl Receiver) {
        self.streak.1 = 0;
        let Some(index) = self.hot.take() else { return };
        let link = &self.links[index];
        if let Err(error) = self.poller.add(&*link.socket, LinkId::Tcp(index as u32), link.watching_writes) {
            receiver.closed(link.lane, error);
        }
    }
}

impl Transport for Tcp {
    type NewLink = NewLink;

    fn adopt(&mut self, NewLink { socket, tls }: NewLink, lane: LaneId) -> Result<usize> {
        self.poller.add(&*socket, LinkId::Tcp(self.links.vacant_key() as u32), false)?;
        if self.read_buffer.is_empty() {
            self.read_buffer = vec![0; SKEW + READ_BUFFER];
        }
        self.epoll_polls = ACTIVE_POLLS;
        Ok(self.links.insert(Link {
            socket,
            lane,
            input: Input::new(),
            output: Output::new(tls.map(Tls::new)),
            burst: Burst::new(),
            is_unflushed: false,
            awaited: false,
            watching_writes: false,
        }))
    }

    fn close(&mut self, index: usize, linger: Option<&dyn Linger>) {
        let link = self.links.remove(index);
        self.poller.remove(&*link.socket);
        self.hot.take_if(|hot| *hot == index);
        self.unflushed.retain(|&other| other != index);
        if let Some(linger) = linger {
            linger.socket(link.socket);
        }
    }

    fn close_all(&mut self, linger: &dyn Linger) {
        self.links.drain().for_each(|link| linger.socket(link.socket));
    }

    #[inline]
    fn send(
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
        link.output.gather(kind, length, &mut self.pool, fill);
        if !std::mem::replace(&mut link.is_unflushed, true) {
            self.unflushed.push(index);
        }
        link.burst.add_frame();
        let at_once = match timing {
            Timing::Free | Timing::Now => true,
            Timing::Soon => link.burst.is_due() || link.output.len() >= BATCH,
            Timing::WithBody => link.output.len() >= BATCH,
        };
        if at_once {
            link.output.flush(&link.socket, &mut self.pool);
        }
        // The body that follows at once decides for its frame.
        if timing != Timing::WithBody {
            link.burst.set_waiting(!at_once);
        }
        if !link.output.has_unwritten() {
            return Sent::Gone;
        }
        link.awaited = true;
        // Once the kernel has a part of the frame, the rest must follow whatever the caller asked for.
        if timing == Timing::Now && link.output.retract(length) { Sent::Blocked } else { Sent::Gathered }
    }

    fn send_body(&mut self, index: usize, bytes: &[u8]) -> usize {
        let link = &mut self.links[index];
        let in_burst = !link.burst.is_due();
        let taken = link.output.send_body(&link.socket, bytes, in_burst, &mut self.pool);
        self.after_body(index);
        taken
    }

    fn send_runs(&mut self, index: usize, runs: &[IoSlice<'_>]) -> usize {
        let link = &mut self.links[index];
        let taken = link.output.send_runs(&link.socket, runs, &mut self.pool);
        self.after_body(index);
        taken
    }

    fn expect_body(&mut self, index: usize, length: usize) {
        self.links[index].output.expected_body = length;
    }

    #[inline]
    fn is_gathering(&self, index: usize) -> bool {
        self.links[index].output.is_holding()
    }

    /// Bytes that the peer's kernel does not have yet.
    fn undelivered(&self, index: usize) -> usize {
        let link = &self.links[index];
        link.output.len()
            + link.output.tls.as_ref().map_or(0, Tls::unsent)
            + tcp_state::undelivered(&*link.socket)
    }

    fn has_delivered_data(&self, index: usize) -> bool {
        // The kernel keeps its count of unacknowledged bytes when a connection is reset or times out.
        self.undelivered(index) <= self.links[index].output.trailing_control
    }

    fn has_hung_up(&self, index: usize) -> bool {
        hangs_up_within(&*self.links[index].socket, Duration::ZERO)
    }

    fn rate(&self, index: usize) -> Option<u64> {
        tcp_state::delivery_rate(&*self.links[index].socket)
    }

    fn set_timeout(&self, index: usize, timeout: Duration) {
        self.links[index].socket.set_timeout(timeout);
    }

    fn pace(&self, index: usize) {
        let _ = socket2::SockRef::from(&*self.links[index].socket).set_tcp_notsent_lowat(256 << 10);
    }

    fn poll_io(&mut self, receiver: &mut impl Receiver, beside_memory: bool) -> bool {
        self.epoll_polls = self.epoll_polls.saturating_sub(1);
        let Some(index) = self.hot else { return false };
        let moved = self.read(index, receiver);
        self.hot_polls = if moved { ACTIVE_POLLS } else { self.hot_polls.saturating_sub(1) };
        // Reading a link that has gone quiet does harm only where the system calls slow other traffic.
        if self.hot_polls == 0 && (beside_memory || self.epoll_polls > 0) {
            self.demote_hot(receiver);
        }
        moved
    }

    fn handle_ready(&mut self, index: usize, is_readable: bool, receiver: &mut impl Receiver) -> bool {
        let Some(link) = self.links.get_mut(index) else { return false };
        self.epoll_polls = ACTIVE_POLLS;
        let mut moved = false;
        if link.output.congested {
            link.output.flush(&link.socket, &mut self.pool);
            moved = self.after_write(index, receiver);
        }
        if is_readable {
            moved |= self.read(index, receiver);
            self.streak = (index, if self.streak.0 == index { self.streak.1 + 1 } else { 1 });
        }
        if self.streak == (index, READS_TO_BE_HOT) {
            self.demote_hot(receiver);
            if !self.links[index].watching_writes {
                // Out of the set, the socket's arrivals also cost the kernel no `epoll` callback.
                self.poller.remove(&*self.links[index].socket);
                (self.hot, self.hot_polls, self.epoll_polls) = (Some(index), ACTIVE_POLLS, 0);
            }
        }
        moved
    }

    fn flush(&mut self, receiver: &mut impl Receiver) -> bool {
        let mut moved = false;
        while let Some(index) = self.unflushed.pop() {
            let link = &mut self.links[index];
            link.is_unflushed = false;
            link.burst.end();
            if !link.output.congested {
                link.output.flush(&link.socket, &mut self.pool);
            }
            moved |= self.after_write(index, receiver);
        }
        moved
    }

    #[inline]
    fn needs_flush(&self) -> bool {
        !self.unflushed.is_empty()
    }

    #[inline]
    fn polling(&self) -> Polling {
        match (self.epoll_polls, self.hot) {
            (1.., _) => Polling::Epoll,
            (0, Some(_)) => Polling::Socket,
            (0, None) => Polling::Idle,
        }
    }

    #[inline]
    fn receives_through_poller(&self) -> bool {
        self.links.len() > usize::from(self.hot.is_some())
    }

    fn trim(&mut self) {
        self.links.iter_mut().for_each(|(_, link)| link.input.trim());
    }

    fn has_work(&self) -> bool {
        self.needs_flush()
    }

    fn prepare_to_sleep(&mut self, receiver: &mut impl Receiver) {
        self.demote_hot(receiver);
    }
}
