//! Links: reliable, ordered pipes of frames and body bytes, some of which can also fetch.
//!
//! A *frame* is a kind byte and a few bytes, sent whole or not at all. *Body* bytes follow a frame
//! that announces them, and may be cut anywhere. Sends dispatch by `match`, so that filling a frame
//! inlines into the ring write. Polling hands what has come to a [`Receiver`], which may not send.

mod doorbell;
mod poller;
mod records;
pub(crate) mod shm;
pub(crate) mod tcp;
#[cfg(test)]
mod tests;
pub(crate) mod verbs;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

pub(crate) use self::doorbell::Doorbell;
use self::poller::{Poller, Source};
pub(crate) use self::records::{Records, SHORT_FRAME};
use self::shm::Shm;
pub(crate) use self::shm::{Hold as OfferClaim, ShmPeer as PeerHandle, Visit as RegionGuard};
use self::tcp::Tcp;
pub(crate) use self::verbs::RmaOp;
use self::verbs::Verbs;
use crate::buffer::{Buffer, EndpointId};
use crate::memory::RemoteKey;
use crate::sys::{coarse_millis, tcp_state};
#[cfg(any(test, fuzzing))]
use crate::testing::link as simulated;
use crate::{Error, ErrorKind, Result};

/// Kinds below this are the protocol's frames. This marks body bytes, and the rest are a transport's own.
pub(crate) const BODY: u8 = 0xf0;
/// The protocol's frames from this kind on carry none of the program's data.
pub(crate) const FIRST_CONTROL: u8 = 0x40;
/// Every link takes frames up to this long.
pub(crate) const LARGEST_FRAME: usize = (8 << 10) + 64;

/// While shared memory is busy, how many progress calls pass between looks at the clock.
const CLOCK_STRIDE: u32 = 32;
/// How many such looks pass between polls of quiet sockets, beside busy shared memory or a busy socket.
const STRIDE_BESIDE_SHM: u32 = 32;
const STRIDE_BESIDE_TCP: u32 = 16;
const TIDY_MILLIS: u64 = 1000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LinkId {
    Shm(u32),
    Tcp(u32),
    Verbs(u32),
    #[cfg(any(test, fuzzing))]
    Simulated(u32),
}

/// Whom a link serves: one lane of an endpoint. Lane 0 keeps order; the others are rails.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct LaneId {
    pub endpoint: EndpointId,
    pub index: u8,
}

/// A connection whose handshake is over.
pub(crate) enum NewLink {
    Shm(shm::NewLink),
    Tcp(Arc<tcp::Socket>),
    Verbs(verbs::NewLink),
}

/// When a frame must leave.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Timing {
    /// Now and with nothing but stores, or not at all. The link then owes no word of being writable.
    Free,
    /// Now, or not at all.
    Now,
    /// By the end of the next progress call.
    Soon,
    /// With the body bytes that follow at once.
    WithBody,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sent {
    /// It has left this process.
    Gone,
    /// The link has it, and is [writable](Receiver::writable) once all that it has gathered is gone.
    Gathered,
    /// It was not taken. Try again when the link is writable.
    Blocked,
}

/// What a receiver needs to fetch a buffer by itself. Its meaning is the transport's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Exposure {
    pub key: u64,
    pub address: u64,
}

/// Keeps a buffer exposed. It must be dropped before the buffer is.
pub(crate) enum Exposed {
    Shm(shm::Ticket),
    Verbs(Box<verbs::Loans>),
    #[cfg(any(test, fuzzing))]
    Simulated(simulated::Lease),
}

impl Exposed {
    /// Hides the buffer again, unless the receiver has begun to fetch it.
    pub fn withdraw(&self) -> bool {
        match self {
            Self::Shm(ticket) => ticket.withdraw(),
            Self::Verbs(loans) => loans.withdraw(),
            #[cfg(any(test, fuzzing))]
            Self::Simulated(lease) => lease.withdraw(),
        }
    }
}

slotmap::new_key_type! {
    pub(crate) struct FetchId;
}

/// How the start of a fetch went.
pub(crate) enum Fetch {
    /// The buffer comes back through [`Receiver::fetched`], even if the link closes first.
    Started,
    Over(Buffer, Fetched),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fetched {
    Done,
    /// The sender will have to send the bytes, if it is still there.
    Failed,
    /// The buffer at one end or the other is not all mapped. A copy by the CPU would end that process.
    Faulted,
    /// The sender had taken its offer back.
    Withdrawn,
    /// The peer's device did not take the key.
    Refused,
    /// An atomic is done, and the word held this. If it held 0, the atomic is just `Done`.
    Found(u64),
}

/// Whoever takes what the links deliver: the protocol, or a test.
pub(crate) trait Receiver {
    fn frame(&mut self, lane: LaneId, kind: u8, bytes: &[u8]);
    fn body(&mut self, lane: LaneId, bytes: &[u8]);
    /// Lets `fill` put the next body bytes straight in their place, if they have one.
    fn place(&mut self, lane: LaneId, fill: &mut dyn FnMut(&mut [u8]) -> usize);
    fn writable(&mut self, lane: LaneId);
    fn fetched(&mut self, id: FetchId, buffer: Buffer, outcome: Fetched);
    /// The link has delivered all that it ever will. This repeats until the link is closed.
    fn closed(&mut self, lane: LaneId, error: Error);
}

#[cold]
pub(crate) fn peer_lost() -> Error {
    Error::new(ErrorKind::PeerLost, "it has exited, destroyed its worker or aborted the endpoint")
}

#[cold]
pub(crate) fn unmapped_buffer() -> Error {
    let text = "the buffer at one end of the transfer is not all mapped, or its protection forbids the copy";
    Error::new(ErrorKind::InvalidInput, text)
}

/// Whether a record of this kind has a message, or a part of one.
#[inline]
pub(crate) fn carries_data(kind: u8) -> bool {
    kind < FIRST_CONTROL || kind == BODY
}

/// How far a poll looks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PollScope {
    /// As usual, but for the polled links in shared memory. What a fast poll has left there is cheaper to take once its
    /// receives are posted.
    AfterFastPoll,
    /// Quiet sockets may be left for a later call.
    Usual,
    Thorough,
}

/// What a poll found.
pub(crate) struct Activity {
    pub moved: bool,
    pub control_event: bool,
    /// A few milliseconds have passed.
    pub tick: bool,
}

/// Sees the last bytes of closed links off, after their worker has let go of them.
pub(crate) trait Linger: Send {
    fn socket(&self, socket: Arc<tcp::Socket>);
    fn rails(&self, rails: Vec<rucx_verbs::Iface>);
}

/// All the links of one worker.
pub(crate) struct Transports {
    shm: Shm,
    tcp: Tcp,
    verbs: Verbs,
    #[cfg(any(test, fuzzing))]
    pub simulated: simulated::Simulated,
    poller: Poller,
    /// Progress calls until the next look at the clock and the sockets.
    countdown: u32,
    looks: u32,
    ticked_at: u64,
    tidied_at: u64,
    linger: Box<dyn Linger>,
}

impl Transports {
    pub fn new(doorbell: &Arc<Doorbell>, linger: Box<dyn Linger>) -> Result<Self> {
        let poller = Poller::new()?;
        poller.add(doorbell.waker(), Source::Waker, false)?;
        let (shm, now) = (Shm::new(doorbell), coarse_millis());
        Ok(Self {
            shm,
            tcp: Tcp::default(),
            verbs: Verbs::default(),
            #[cfg(any(test, fuzzing))]
            simulated: Default::default(),
            poller,
            countdown: 1,
            looks: 0,
            ticked_at: now,
            tidied_at: now,
            linger,
        })
    }

    pub fn adopt(&mut self, link: NewLink, lane: LaneId) -> Result<LinkId> {
        self.countdown = 1;
        Ok(match link {
            NewLink::Shm(link) => LinkId::Shm(self.shm.adopt(link, lane, &self.poller)? as u32),
            NewLink::Tcp(socket) => LinkId::Tcp(self.tcp.adopt(socket, lane, &self.poller)? as u32),
            NewLink::Verbs(link) => LinkId::Verbs(self.verbs.adopt(link, lane, &self.poller)? as u32),
        })
    }

    /// Joins two lanes of this worker, or one to itself.
    pub fn loop_back(&mut self, first: LaneId, second: LaneId) -> Result<(LinkId, LinkId)> {
        let (first, second) = self.shm.loop_back(first, second)?;
        Ok((LinkId::Shm(first as u32), LinkId::Shm(second as u32)))
    }

    /// Closes a link. With `linger`, what has left this process still gets its chance to arrive.
    pub fn close(&mut self, link: LinkId, linger: bool) {
        match link {
            LinkId::Shm(index) => self.shm.close(index as usize, &self.poller),
            #[cfg(any(test, fuzzing))]
            LinkId::Simulated(index) => self.simulated.close(index),
            LinkId::Tcp(index) => {
                let socket = self.tcp.close(index as usize, &self.poller);
                if linger {
                    self.linger.socket(socket);
                }
            }
            LinkId::Verbs(index) => self.verbs.close(index as usize),
        }
    }

    /// Sends a frame of `length` bytes, which `fill` writes in place.
    #[inline(always)]
    pub fn send(
        &mut self,
        link: LinkId,
        kind: u8,
        length: usize,
        timing: Timing,
        fill: impl FnOnce(&mut [u8]),
    ) -> Sent {
        match link {
            LinkId::Shm(index) if timing == Timing::Free => {
                self.shm.send_freely(index as usize, kind, length, fill)
            }
            LinkId::Tcp(_) | LinkId::Verbs(_) if timing == Timing::Free => Sent::Blocked,
            LinkId::Shm(index) => {
                if self.shm.send(index as usize, kind, length, fill) {
                    Sent::Gone
                } else {
                    Sent::Blocked
                }
            }
            LinkId::Tcp(index) => self.tcp.send(index as usize, kind, length, timing, fill),
            LinkId::Verbs(index) => self.verbs.send(index as usize, kind, length, fill),
            #[cfg(any(test, fuzzing))]
            LinkId::Simulated(index) => self.simulated.send(index, kind, length, timing, fill),
        }
    }

    /// Sends some body bytes, and returns how many. After a short count the link may take no frame
    /// until it has been given the rest of those same bytes.
    pub fn send_body(&mut self, link: LinkId, bytes: &[u8]) -> usize {
        match link {
            LinkId::Shm(index) => self.shm.send_body(index as usize, bytes),
            LinkId::Tcp(index) => self.tcp.send_body(index as usize, bytes),
            LinkId::Verbs(index) => self.verbs.send_body(index as usize, bytes),
            #[cfg(any(test, fuzzing))]
            LinkId::Simulated(index) => self.simulated.send_body(index, bytes),
        }
    }

    /// Whether something that the link has taken is still in this process.
    #[inline]
    pub fn is_gathering(&self, link: LinkId) -> bool {
        match link {
            LinkId::Shm(_) | LinkId::Verbs(_) => false,
            LinkId::Tcp(index) => self.tcp.is_gathering(index as usize),
            #[cfg(any(test, fuzzing))]
            LinkId::Simulated(index) => self.simulated.is_gathering(index),
        }
    }

    /// Whether a device still needs this process for something that the link has taken. If so, the
    /// link is writable once it does not.
    #[inline]
    pub fn is_in_flight(&self, link: LinkId) -> bool {
        matches!(link, LinkId::Verbs(index) if !self.verbs.is_delivered(index as usize))
    }

    /// How many of the bytes that the link has taken could be lost if this process ended now.
    pub fn undelivered(&self, link: LinkId) -> usize {
        match link {
            LinkId::Shm(_) => (!self.has_delivered_data(link)).into(),
            LinkId::Tcp(index) => self.tcp.undelivered(index as usize),
            LinkId::Verbs(_) => self.is_in_flight(link).into(),
            #[cfg(any(test, fuzzing))]
            LinkId::Simulated(index) => self.simulated.undelivered(index),
        }
    }

    /// Whether the peer's host got all the records that [carry data](carries_data) while the peer was there. This can
    /// still be asked once the link has ended.
    pub fn has_delivered_data(&self, link: LinkId) -> bool {
        match link {
            LinkId::Shm(index) => self.shm.has_delivered_data(index as usize),
            LinkId::Tcp(index) => self.tcp.has_delivered_data(index as usize),
            LinkId::Verbs(index) => self.verbs.has_delivered_data(index as usize),
            #[cfg(any(test, fuzzing))]
            LinkId::Simulated(index) => self.simulated.has_delivered_data(index),
        }
    }

    /// Whether the peer's end is known to have gone, though what it had sent may still be unread.
    #[inline]
    pub fn has_hung_up(&self, link: LinkId) -> bool {
        match link {
            LinkId::Shm(index) => self.shm.has_hung_up(index as usize),
            LinkId::Tcp(index) => self.tcp.socket(index as usize).has_hung_up(),
            LinkId::Verbs(index) => self.verbs.has_hung_up(index as usize),
            #[cfg(any(test, fuzzing))]
            LinkId::Simulated(index) => self.simulated.has_hung_up(index),
        }
    }

    /// The bytes a second that the link has lately delivered, if that is known.
    pub fn rate(&self, link: LinkId) -> Option<u64> {
        match link {
            LinkId::Shm(_) | LinkId::Verbs(_) => None,
            LinkId::Tcp(index) => tcp_state::delivery_rate(self.tcp.socket(index as usize)),
            #[cfg(any(test, fuzzing))]
            LinkId::Simulated(index) => self.simulated.rate(index),
        }
    }

    /// Has the link take little more than it can send at once, so that rails share the work by speed.
    pub fn pace(&self, link: LinkId) {
        if let LinkId::Tcp(index) = link {
            let _ = socket2::SockRef::from(self.tcp.socket(index as usize)).set_tcp_notsent_lowat(256 << 10);
        }
    }

    /// The size from which asking first is faster than sending straight away.
    pub fn rendezvous_threshold(&self, link: LinkId, is_on_gpu: bool) -> usize {
        match link {
            LinkId::Shm(index) => self.shm.rendezvous_threshold(index as usize, is_on_gpu),
            LinkId::Tcp(_) | LinkId::Verbs(_) => 256 << 10,
            #[cfg(any(test, fuzzing))]
            LinkId::Simulated(index) => self.simulated.rendezvous_threshold(index),
        }
    }

    /// Lets the peer fetch `bytes`, if the link can do that.
    pub fn expose(&mut self, link: LinkId, bytes: &[u8]) -> Option<(Exposure, Exposed)> {
        match link {
            LinkId::Shm(index) => self
                .shm
                .expose(index as usize, bytes)
                .map(|(exposure, ticket)| (exposure, Exposed::Shm(ticket))),
            LinkId::Tcp(_) => None,
            LinkId::Verbs(index) => self
                .verbs
                .expose(index as usize, bytes)
                .map(|(exposure, loans)| (exposure, Exposed::Verbs(Box::new(loans)))),
            #[cfg(any(test, fuzzing))]
            LinkId::Simulated(index) => self.simulated.expose(index, bytes),
        }
    }

    /// Lets the peer's RDMA device fetch a GPU's buffer, if ours can register that.
    pub fn expose_gpu(&self, link: LinkId, buffer: &mut Buffer) -> Option<(Exposure, Exposed)> {
        let LinkId::Verbs(index) = link else { return None };
        let (exposure, loans) = self.verbs.expose_gpu(index as usize, buffer)?;
        Some((exposure, Exposed::Verbs(Box::new(loans))))
    }

    /// Fetches `length` exposed bytes into the start of `buffer`.
    pub fn fetch(
        &mut self,
        link: LinkId,
        id: FetchId,
        exposure: Exposure,
        length: usize,
        buffer: Buffer,
    ) -> Fetch {
        match link {
            LinkId::Shm(index) => self.shm.fetch(index as usize, id, exposure, length, buffer),
            LinkId::Tcp(_) => Fetch::Over(buffer, Fetched::Failed),
            LinkId::Verbs(index) => self.verbs.fetch(index as usize, id, exposure, length, buffer),
            #[cfg(any(test, fuzzing))]
            LinkId::Simulated(index) => self.simulated.fetch(index, id, exposure, buffer),
        }
    }

    /// If the link's device can do an access by itself, what starts that: it takes a buffer of one run,
    /// which comes back through [`Receiver::fetched`], and whether a fence comes first.
    pub fn by_device(
        &mut self,
        link: LinkId,
        key: &RemoteKey,
        address: u64,
        op: RmaOp,
        buffer: &mut Buffer,
    ) -> Option<impl FnOnce(FetchId, Buffer, bool) + use<'_>> {
        let LinkId::Verbs(index) = link else { return None };
        let plan = self.verbs.plan(index as usize, key, address, op, buffer)?;
        Some(move |id, buffer, fenced| self.verbs.access(index as usize, id, plan, buffer, fenced))
    }

    /// Whether [`Transports::put`] and [`Transports::get`] fail now, and will work in a moment.
    #[inline]
    pub fn awaits_admission(&self, link: LinkId) -> bool {
        matches!(link, LinkId::Shm(index) if self.shm.awaits_admission(index as usize))
    }

    /// Writes the peer's memory now, without its help, if that can be done.
    pub fn put(&self, link: LinkId, key: &RemoteKey, address: u64, bytes: &[u8]) -> Fetched {
        let LinkId::Shm(index) = link else { return Fetched::Failed };
        self.shm.copy_in_region(index as usize, key, |region| region.write(address, bytes))
    }

    /// Reads the peer's memory now, without its help, if that can be done.
    pub fn get(&self, link: LinkId, key: &RemoteKey, address: u64, room: &mut [u8]) -> Fetched {
        let LinkId::Shm(index) = link else { return Fetched::Failed };
        self.shm.copy_in_region(index as usize, key, |region| region.read(address, room))
    }

    /// Delivers what has come.
    #[inline(always)]
    pub fn poll(&mut self, receiver: &mut impl Receiver, look: PollScope) -> Activity {
        let (moved, control_event) = self.shm.poll(receiver, look == PollScope::AfterFastPoll);
        self.countdown -= 1;
        if self.countdown > 0 && look != PollScope::Thorough {
            return Activity { moved, control_event, tick: false };
        }
        let (more, tick) = self.poll_sockets(receiver, look == PollScope::Thorough);
        Activity { moved: moved | more, control_event, tick }
    }

    /// Makes the next progress call a full one.
    pub fn poll_again_soon(&mut self) {
        self.countdown = 1;
    }

    /// Whether a [skim](Shm::poll_fast) may stand in for a poll. If so, this counts as one.
    #[inline(always)]
    pub fn try_skip_poll(&mut self) -> bool {
        let is_calm = self.countdown > 1 && !self.tcp.needs_flush() && !self.shm.has_chores();
        if is_calm {
            self.countdown -= 1;
        }
        is_calm
    }

    /// Shows `visit` each polled link that has records, until it returns `None`.
    #[cfg(not(any(test, fuzzing)))]
    #[inline(always)]
    pub fn poll_fast(&mut self, visit: impl FnMut(shm::RingRecords<'_>) -> Option<()>) -> Option<()> {
        self.shm.poll_fast(visit)
    }

    /// What waits in the polled link at this position, if there are that many.
    #[cfg(not(any(test, fuzzing)))]
    #[inline(always)]
    pub fn records(&mut self, position: usize) -> Option<Option<shm::RingRecords<'_>>> {
        self.shm.records(position)
    }

    #[cfg(any(test, fuzzing))]
    pub fn poll_fast(
        &mut self,
        mut visit: impl FnMut(simulated::AnyRecords<'_>) -> Option<()>,
    ) -> Option<()> {
        self.shm.poll_fast(|records| visit(records.into()))?;
        self.simulated.poll_fast(visit)
    }

    /// A worker of the model has no rings, and no other has simulated links.
    #[cfg(any(test, fuzzing))]
    pub fn records(&mut self, position: usize) -> Option<Option<simulated::AnyRecords<'_>>> {
        match self.shm.records(position) {
            Some(records) => Some(records.map(Into::into)),
            None => self.simulated.records(position),
        }
    }

    /// Returns whether anything moved, and whether the clock did.
    #[inline(never)]
    fn poll_sockets(&mut self, receiver: &mut impl Receiver, thorough: bool) -> (bool, bool) {
        let Self { shm, tcp, verbs, poller, .. } = self;
        let mut moved = verbs.is_used() && verbs.poll(receiver);
        moved |= tcp.poll_favourite(shm.is_polling(), poller, receiver);
        let now = coarse_millis();
        let tick = std::mem::replace(&mut self.ticked_at, now) != now;
        self.looks = self.looks.wrapping_add(1);
        let stride = match () {
            () if tcp.is_warm() => 1,
            () if tcp.has_favourite() => STRIDE_BESIDE_TCP,
            () if shm.is_polling() || verbs.is_used() => STRIDE_BESIDE_SHM,
            () => 1,
        };
        if thorough || tick || (tcp.has_links_in_poller() && self.looks & (stride - 1) == 0) {
            poller.poll(|source, readable| {
                moved |= match source {
                    Source::Waker => false,
                    Source::ShmPeer(index) => shm.check_socket(index, receiver),
                    Source::Tcp(index) => tcp.serve(index, readable, poller, receiver),
                }
            });
        }
        if now - self.tidied_at >= TIDY_MILLIS {
            self.tidied_at = now;
            shm.tidy();
            tcp.tidy();
        }
        self.countdown = if shm.is_polling() && !tcp.is_warm() && !tcp.has_favourite() && !verbs.is_used() {
            CLOCK_STRIDE
        } else {
            1
        };
        (moved, tick)
    }

    /// Writes what the links have gathered, and returns whether anybody was waiting for that.
    #[inline(always)]
    pub fn flush(&mut self, receiver: &mut impl Receiver) -> bool {
        self.tcp.needs_flush() && self.flush_sockets(receiver)
    }

    #[inline(never)]
    fn flush_sockets(&mut self, receiver: &mut impl Receiver) -> bool {
        // Whoever writes expects an answer.
        self.countdown = 1;
        self.tcp.flush(&self.poller, receiver)
    }

    /// Whether a sleeping worker would leave something undone.
    pub fn has_work(&self) -> bool {
        self.tcp.needs_flush() || self.shm.has_work() || self.verbs.has_work()
    }

    /// From now on every arrival makes the descriptor readable. The caller must poll once more.
    pub fn prepare_to_sleep(&mut self, receiver: &mut impl Receiver) {
        self.tcp.rest(&self.poller, receiver);
        self.shm.prepare_to_sleep();
        self.verbs.prepare_to_sleep();
    }

    pub fn stay_awake(&self) {
        self.shm.stay_awake();
        self.verbs.stay_awake();
    }
}

impl AsFd for Transports {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl Drop for Transports {
    fn drop(&mut self) {
        std::mem::take(&mut self.tcp).into_sockets().for_each(|socket| self.linger.socket(socket));
        self.linger.rails(std::mem::take(&mut self.verbs).into_rails());
    }
}
