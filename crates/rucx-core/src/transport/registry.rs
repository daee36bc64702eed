//! The list of transports. A new one adds a line to each item here that names the others, and nothing elsewhere in
//! this folder or in `proto/`.

use std::sync::Arc;

use zerocopy::{IntoBytes, TryFromBytes};

use super::poller::Poller;
use super::progress::Schedule;
use super::{Doorbell, LaneId, Transport, shm, tcp, verbs};
use crate::Result;
#[cfg(any(test, fuzzing))]
use crate::testing::link as simulated;

/// All the links of one worker.
pub(crate) struct Transports {
    pub shm: shm::Shm,
    pub(super) tcp: tcp::Tcp,
    pub(super) verbs: verbs::Verbs,
    #[cfg(any(test, fuzzing))]
    pub simulated: simulated::Simulated,
    pub(super) poller: Poller,
    pub(super) schedule: Schedule,
    pub(super) linger: Box<dyn Linger>,
}

/// Evaluates `$body` for each transport in turn.
macro_rules! each_transport {
    ($transports:expr, |$transport:ident| $body:expr) => {{
        each_transport!(@at shm, $transports, $transport, $body);
        each_transport!(@at verbs, $transports, $transport, $body);
        each_transport!(@at tcp, $transports, $transport, $body);
        #[cfg(any(test, fuzzing))]
        each_transport!(@at simulated, $transports, $transport, $body);
    }};
    (@at $field:ident, $transports:expr, $transport:ident, $body:expr) => {{
        // The pattern borrows as `$transports` does, so one macro serves `&self` and `&mut self`.
        let Transports { $field: $transport, .. } = $transports;
        $body
    }};
}

/// Calls a method of a link's transport. It is a `match`, so that encoding a frame inlines into the ring write.
macro_rules! dispatch {
    ($transports:expr, $link:expr, $method:ident($($argument:expr),*)) => {
        match $link {
            LinkId::Shm(index) => $transports.shm.$method(index as usize, $($argument),*),
            LinkId::Tcp(index) => $transports.tcp.$method(index as usize, $($argument),*),
            LinkId::Verbs(index) => $transports.verbs.$method(index as usize, $($argument),*),
            #[cfg(any(test, fuzzing))]
            LinkId::Simulated(index) => $transports.simulated.$method(index as usize, $($argument),*),
        }
    };
}

/// A transport and an index. Its bytes are what `epoll` reports for the link's descriptor.
#[derive(Clone, Copy, PartialEq, Eq, IntoBytes, TryFromBytes)]
#[repr(u32)]
pub(crate) enum LinkId {
    Shm(u32),
    Tcp(u32),
    Verbs(u32),
    #[cfg(any(test, fuzzing))]
    Simulated(u32),
}

/// A connection whose handshake is over.
pub(crate) enum NewLink {
    Shm(shm::NewLink),
    Tcp(tcp::NewLink),
    Verbs(verbs::NewLink),
    #[cfg(any(test, fuzzing))]
    Simulated(simulated::NewLink),
}

impl Transports {
    pub fn new(doorbell: &Arc<Doorbell>, linger: Box<dyn Linger>) -> Result<Self> {
        let poller = Poller::new()?;
        poller.add_waker(doorbell.waker())?;
        Ok(Self {
            shm: shm::Shm::new(doorbell, poller.clone())?,
            tcp: tcp::Tcp::new(poller.clone()),
            verbs: verbs::Verbs::new(poller.clone()),
            #[cfg(any(test, fuzzing))]
            simulated: Default::default(),
            poller,
            schedule: Schedule::new(),
            linger,
        })
    }

    pub fn adopt(&mut self, new: NewLink, lane: LaneId) -> Result<LinkId> {
        self.poll_again_soon();
        Ok(match new {
            NewLink::Shm(new) => LinkId::Shm(self.shm.adopt(new, lane)? as u32),
            NewLink::Tcp(new) => LinkId::Tcp(self.tcp.adopt(new, lane)? as u32),
            NewLink::Verbs(new) => LinkId::Verbs(self.verbs.adopt(new, lane)? as u32),
            #[cfg(any(test, fuzzing))]
            NewLink::Simulated(new) => LinkId::Simulated(self.simulated.adopt(new, lane)? as u32),
        })
    }

    /// Joins two lanes of this worker, or one to itself.
    pub fn loop_back(&mut self, first: LaneId, second: LaneId) -> Result<(LinkId, LinkId)> {
        let (first, second) = self.shm.loop_back(first, second)?;
        Ok((LinkId::Shm(first as u32), LinkId::Shm(second as u32)))
    }
}

// The rest name only the transports that have the capability in question.

/// Keeps a buffer exposed. It must be dropped before the buffer is.
pub(crate) enum Exposed {
    Shm(shm::TransferSource),
    Verbs(Box<verbs::RendezvousSource>),
    /// To the peer's device, past any link.
    Device(Box<crate::memory::device::ipc::Offer>),
    #[cfg(any(test, fuzzing))]
    Simulated(simulated::Lease),
}

impl Exposed {
    /// Ends the peer's access to the buffer, unless it has begun to fetch it.
    pub fn withdraw(&self) -> bool {
        match self {
            Self::Shm(source) => source.withdraw(),
            Self::Verbs(source) => source.withdraw(),
            Self::Device(offer) => offer.withdraw(),
            #[cfg(any(test, fuzzing))]
            Self::Simulated(source) => source.withdraw(),
        }
    }
}

// This has one implementation so far. A second makes an enum of it, like `Exposed`.
pub(crate) use verbs::RmaPlan;

/// Delivers the last bytes of closed links, after their worker has let go of them.
pub(crate) trait Linger: Send {
    fn socket(&self, socket: Arc<tcp::Socket>);
    fn ifaces(&self, ifaces: Vec<rucx_verbs::Iface>);
}

/// The receive fast paths take one type of [`Records`](super::Records), so that they are compiled once. Test
/// builds have their own version of these, which shows the simulated links too.
#[cfg(not(any(test, fuzzing)))]
impl Transports {
    /// Shows `visit` each polled link that has records, until it returns `None`.
    #[inline(always)]
    pub fn poll_fast(&mut self, visit: impl FnMut(shm::RingRecords<'_>) -> Option<()>) -> Option<()> {
        self.shm.poll_fast(visit)
    }

    /// What waits in the polled link at this position, if there are that many.
    #[inline(always)]
    pub fn records(&mut self, position: usize) -> Option<Option<shm::RingRecords<'_>>> {
        self.shm.records(position)
    }
}
