//! A worker's queues on one port, and the links that share them.
//!
//! The state is behind a lock, because a worker may compute for an hour while its peers need
//! acknowledgements, retransmissions and receive buffers: the [`AsyncThread`](crate::AsyncThread) then progresses it.

mod backend;
mod links;
mod rc;
mod ud;

use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::memory::Buffer;
use crate::queue::CompletionQueue;
use crate::{Error, MAX_MESSAGE, Port, PortAddress, Result, Service};
use backend::State;
use links::{Arming, Links};
use rc::RcBackend;
pub use rc::{Action, BufferLease, Transfer, TransferError};
use ud::UdBackend;

/// The fewest send buffers that an iface works with. It has twice as many receive buffers.
const MIN_BUFFERS: usize = 4;

/// What one end of a link must tell the other. Any bytes make a harmless value.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct LinkAddress {
    pub(crate) port: PortAddress,
    pub(crate) queue: U32,
    /// The end's random name.
    pub(crate) key: U64,
}

impl LinkAddress {
    /// The port that its end is on.
    pub fn port(&self) -> &PortAddress {
        &self.port
    }

    /// The number of the queue pair that its end receives on.
    pub fn qp_number(&self) -> u32 {
        self.queue.get()
    }
}

/// Something that happened on a link.
pub enum Event {
    /// A message arrived. Give it back in the next [`Iface::poll`].
    Message(Message),
    /// A link that refused a message has room again, or has [delivered](Link::is_delivered) everything.
    Writable,
    /// A transfer has finished at both ends.
    Transferred {
        /// The transfer's token.
        token: u64,
        /// For an atomic, what the word held before.
        outcome: Result<u64, TransferError>,
    },
    /// The link's last event. Unfinished transfers have stopped, and no longer touch their memory.
    Closed(Closed),
}

/// Why a link ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Closed {
    /// The peer dropped its end, and all that it sent has arrived.
    ByPeer,
    /// The peer's process is gone: its [liveness socket](Link::watch_socket) closed.
    PeerExited,
    /// The peer, or the path to it, stopped answering.
    TimedOut,
    /// Our own device failed.
    Failed(Error),
}

impl From<Error> for Closed {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// The bytes of one message.
pub struct Message(Storage);

enum Storage {
    /// Where the device put it.
    InPlace(Buffer),
    Copied(Vec<u8>),
}

impl Deref for Message {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            Storage::InPlace(buffer) => buffer,
            Storage::Copied(bytes) => bytes,
        }
    }
}

/// Completion queue, buffers and links for one [`Service`] on one port. Clones share them.
#[derive(Clone)]
pub struct Iface(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    links: Mutex<Links>,
    completions: Arc<CompletionQueue>,
    port: Arc<Port>,
    service: Service,
    waker: Waker,
    process: u32,
}

impl Iface {
    /// Makes an iface with up to `buffers` send buffers: fewer if the device or the locked-memory
    /// limit allows no more. `waker` is woken when another thread finds events for [`poll`](Self::poll).
    pub fn new(port: &Arc<Port>, service: Service, buffers: usize, waker: Waker) -> Result<Self> {
        port.supports(service)?;
        // Leave most of a low limit to other ifaces and to the program's regions.
        let affordable = getrlimit(Resource::Memlock)
            .current
            .map_or(usize::MAX, |limit| limit as usize / 8 / (3 * MAX_MESSAGE));
        let mut buffers = buffers.min(affordable).max(MIN_BUFFERS);
        let backend = loop {
            let made = match service {
                Service::Rc => RcBackend::open(port, buffers),
                Service::Ud => UdBackend::open(port, buffers),
            };
            match made {
                Err(error) if buffers / 2 >= MIN_BUFFERS => {
                    buffers /= 2;
                    tracing::debug!("{}: {error}; trying with {buffers} send buffers", port.name());
                }
                made => break made?,
            }
        };
        let (port, completions, process) = (port.clone(), backend.completions().clone(), std::process::id());
        let links = Mutex::new(Links::new(backend, port.clone()));
        Ok(Self(Arc::new(Shared { links, completions, port, service, waker, process })))
    }

    fn lock(&self) -> MutexGuard<'_, Links> {
        self.0.links.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The port that it is on.
    pub fn port(&self) -> &Arc<Port> {
        &self.0.port
    }

    /// How its links carry messages.
    pub fn service(&self) -> Service {
        self.0.service
    }

    /// Makes one end of a link. Send its [address](Link::address) to the other, and [connect](Link::connect) both.
    pub fn open(&self) -> Result<Link> {
        self.open_as(crate::random()? | 2)
    }

    fn open_as(&self, key: u64) -> Result<Link> {
        let queue = self.lock().open(key)?;
        Ok(Link { iface: self.clone(), key, queue })
    }

    /// Makes a datagram link with no exchange of addresses, to the iface whose queue pair has this number.
    pub fn dial(&self, port: &PortAddress, queue: u32, timeout: Duration) -> Result<Link> {
        let link = self.open()?;
        let peer = LinkAddress { port: *port, queue: queue.into(), key: (link.key ^ 1).into() };
        link.connect(&peer, true, timeout)?;
        self.lock().backend.request_connection(link.key, link.address());
        Ok(link)
    }

    /// Takes the other end of a link that a peer has [dialled](Self::dial). That peer sends
    /// nothing more until it has heard from that end.
    pub fn accept(&self, timeout: Duration) -> Option<Link> {
        loop {
            let peer = self.lock().backend.take_request()?;
            // The keys of a dialled link differ in the lowest bit. A known key is that of a retransmitted request.
            let key = peer.key.get() ^ 1;
            let is_new = key > 1 && !self.lock().has(key);
            if is_new
                && let Ok(link) = self.open_as(key)
                && link.connect(&peer, false, timeout).is_ok()
            {
                return Some(link);
            }
        }
    }

    /// Takes the next event of a link whose [events are enabled](Link::enable_events), with that link's token. `read` is
    /// the last message, whose buffer the iface needs back.
    #[inline]
    pub fn poll(&self, read: Option<Message>) -> Option<(u64, Event)> {
        let mut links = self.lock();
        if let Some(message) = read {
            links.backend.recycle(message);
        }
        links.poll()
    }

    /// Becomes readable, after [`arm`](Self::arm), when the device has a completion. Where a device has no
    /// completion channel, the async thread uses the waker instead.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.0.completions.descriptor()
    }

    /// Prepares to sleep on the descriptor and the waker; false if there are events to poll first.
    pub fn arm(&self) -> bool {
        self.lock().arm()
    }

    /// Undoes [`arm`](Self::arm).
    pub fn disarm(&self) {
        self.lock().arming = Arming::Polling;
    }

    /// Whether [`poll`](Self::poll) may have an event without any more completions from the device.
    pub fn has_events(&self) -> bool {
        self.lock().has_events()
    }

    /// Does the iface's work from any thread.
    pub fn progress(&self) {
        let mut links = self.lock();
        links.progress(Instant::now());
        self.0.wake_for_events(links);
    }

    /// Whether dropped links still have something on its way.
    pub fn is_closing(&self) -> bool {
        self.lock().is_closing()
    }
}

impl Shared {
    /// Does the iface's work unless its worker is doing it, and tells whether to come back soon.
    pub(crate) fn progress_if_unpolled(&self, now: Instant) -> bool {
        let Ok(mut links) = self.links.try_lock() else { return false };
        let busy = links.progress_if_unpolled(now);
        self.wake_for_events(links);
        busy
    }

    fn wake_for_events(&self, mut links: MutexGuard<'_, Links>) {
        if links.has_events() {
            drop(links);
            self.waker.wake_by_ref();
        }
    }
}

/// One end of a reliable, ordered pipe of messages. Dropping it stops its transfers at once; what
/// was sent is still delivered, as long as the iface lives.
pub struct Link {
    iface: Iface,
    key: u64,
    queue: u32,
}

impl Link {
    /// The iface that it is on.
    pub fn iface(&self) -> &Iface {
        &self.iface
    }

    /// What the other end needs in order to connect.
    pub fn address(&self) -> LinkAddress {
        LinkAddress { port: self.iface.0.port.address, queue: self.queue.into(), key: self.key.into() }
    }

    /// Joins this end to `peer`. The end that connects `second` knows that both are ready; the
    /// first becomes writable once it has heard from it. The link ends within `timeout` of silence.
    pub fn connect(&self, peer: &LinkAddress, second: bool, timeout: Duration) -> Result<()> {
        self.iface.lock().backend.connect(self.key, peer, second, timeout)
    }

    /// Ends the link when the peer's kernel closes `socket`, a connected socket that carries
    /// nothing more: a device tells nobody when a process dies.
    pub fn watch_socket(&self, socket: impl AsFd + Send + 'static) -> Result<()> {
        self.iface.lock().watch_socket(self.key, Box::new(socket))
    }

    /// Lets the iface report this link's events, under `token`. Until now they were held back.
    pub fn enable_events(&self, token: u64) {
        self.iface.lock().enable_events(self.key, token);
    }

    /// Whether the peer's side has every message. If not, [`Event::Writable`] or [`Event::Closed`] will follow.
    pub fn is_delivered(&self) -> bool {
        self.iface.lock().is_delivered(self.key)
    }

    /// Whether its last event is due, or has been taken.
    pub fn has_ended(&self) -> bool {
        matches!(self.iface.lock().backend.state(self.key), State::Ended(_))
    }

    /// Begins a run of messages that go to the device together.
    #[inline]
    pub fn batch(&self) -> Batch<'_> {
        Batch { links: self.iface.lock(), key: self.key }
    }

    /// Starts a transfer on a [connection](Service::Rc). It never blocks, and ends with
    /// [`Event::Transferred`] or with the link. Transfers start in order, but not in step with messages.
    pub fn transfer(&self, mut transfer: Transfer) {
        transfer.register(&self.iface.0.port.device);
        self.iface.lock().backend.transfer(self.key, transfer);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if self.iface.0.process == std::process::id() {
            self.iface.lock().close(self.key);
        }
    }
}

/// Messages for one link, posted when this is dropped. It holds the iface's lock.
pub struct Batch<'a> {
    links: MutexGuard<'a, Links>,
    key: u64,
}

impl Batch<'_> {
    /// Has `fill` write a message of `length` bytes, at most [`MAX_MESSAGE`]; or returns false
    /// without calling it, and then [`Event::Writable`] or [`Event::Closed`] will follow.
    #[inline]
    pub fn send(&mut self, length: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        assert!(length <= MAX_MESSAGE);
        let mut fill = Some(fill);
        self.links.send(self.key, length, &mut |room| fill.take().expect("a message is staged once")(room))
    }
}

impl Drop for Batch<'_> {
    #[inline]
    fn drop(&mut self) {
        self.links.backend.post(self.key);
    }
}
