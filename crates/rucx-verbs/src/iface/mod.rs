//! A worker's queues on one port, and the links that share them.
//!
//! The state is behind a lock, because a worker may compute for an hour while its peers need
//! acknowledgements, retransmissions and receive buffers: the [`AsyncThread`](crate::AsyncThread) then progresses it.

mod backend;
mod jobs;
mod link;
mod links;
mod rc;
mod rma;
mod ud;

use std::ops::Deref;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use self::backend::Backend;
use self::jobs::Job;
pub use self::link::{Batch, Link};
use self::links::{Arming, Links};
use self::rc::RcBackend;
use self::rma::Rma;
pub use self::rma::{Action, BufferLease, MAX_COPIED_WRITE, Transfer, TransferError};
use self::ud::UdBackend;
use crate::ffi::IBV_WC_RETRY_EXC_ERR;
use crate::memory::Buffer;
use crate::queue::{CompletionQueue, Connections, QueuePair, SharedReceiveQueue};
use crate::{Device, Error, MAX_MESSAGE, Port, PortAddress, Result, Service};

/// The fewest send buffers that an iface works with. It starts with twice as many receive buffers.
const MIN_BUFFERS: usize = 4;
/// How many receive buffers it may come to have for each. With 128, the completion queue stays within 8,192 entries.
const MOST_RECEIVES: usize = 31;

/// What the sizes of an iface's queues follow from.
#[derive(Clone, Copy)]
struct Sizes {
    sends: usize,
    most_receives: usize,
}

/// How an iface's links get their queue pairs.
enum Queues {
    Own(Connections),
    /// They share the one with this number.
    Shared(u32),
}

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

impl Closed {
    /// The cause that a failed work request gives.
    fn of_status(device: &Device, status: u32) -> Self {
        if status == IBV_WC_RETRY_EXC_ERR { Self::TimedOut } else { device.status_error(status).into() }
    }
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
    queues: Queues,
    pub port: Arc<Port>,
    service: Service,
    waker: Waker,
    process: u32,
}

impl Iface {
    /// Makes an iface with up to `buffers` send buffers: fewer if the device or the locked-memory limit allows no more.
    /// With [`Service::UdWithRc`], that is also how many links may have a connection in each direction.
    /// `waker` is woken when another thread finds events for [`poll`](Self::poll).
    pub fn new(port: &Arc<Port>, service: Service, buffers: usize, waker: Waker) -> Result<Self> {
        port.supports(service)?;
        // Leave most of a low limit to other ifaces and to the program's regions.
        let affordable =
            getrlimit(Resource::Memlock).current.map_or(usize::MAX, |limit| limit as usize / MAX_MESSAGE);
        let attributes = &port.device.attributes;
        let deepest =
            (if service == Service::Rc { attributes.max_srq_wr } else { attributes.max_qp_wr }) as usize;
        let mut sends = buffers.min(affordable / 28).max(MIN_BUFFERS);
        let (links, completions, queues) = loop {
            let most_receives = (MOST_RECEIVES * sends).min(affordable / 4).min(deepest).max(2 * sends);
            match make_queues(port, service, Sizes { sends, most_receives }) {
                Err(error) if sends / 2 >= MIN_BUFFERS => {
                    sends /= 2;
                    tracing::debug!("{}: {error}; trying with {sends} send buffers", port.name());
                }
                made => break made?,
            }
        };
        let (links, port, process) = (Mutex::new(links), port.clone(), std::process::id());
        Ok(Self(Arc::new(Shared { links, completions, queues, port, service, waker, process })))
    }

    fn lock(&self) -> MutexGuard<'_, Links> {
        self.0.lock()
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
        Link::new(self, crate::random()? | 2)
    }

    /// Makes a datagram link with no exchange of addresses, to the iface whose queue pair has this number.
    pub fn dial(&self, port: &PortAddress, queue: u32, timeout: Duration) -> Result<Link> {
        let link = self.open()?;
        let peer = LinkAddress { port: *port, queue: queue.into(), key: (link.key ^ 1).into() };
        link.connect(&peer, true, Some(timeout))?;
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
                && let Ok(link) = Link::new(self, key)
                && link.connect(&peer, false, Some(timeout)).is_ok()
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
        let event = links.poll();
        if event.is_none() && links.jobs.is_overdue() {
            drop(links);
            self.0.run_job();
        }
        event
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
        let has_job = links.jobs.is_overdue();
        self.0.wake_for_events(links);
        if has_job {
            self.0.run_job();
        }
    }

    /// Whether dropped links still have something on its way.
    pub fn is_closing(&self) -> bool {
        self.lock().is_closing()
    }
}

/// Makes all of an iface's queues.
fn make_queues(
    port: &Arc<Port>,
    service: Service,
    sizes: Sizes,
) -> Result<(Links, Arc<CompletionQueue>, Queues)> {
    let capacity = match service {
        Service::Rc => RcBackend::completions(sizes) + Rma::completions(sizes),
        Service::Ud => UdBackend::completions(sizes),
        Service::UdWithRc => UdBackend::completions(sizes) + Rma::completions(sizes),
    };
    let completions = CompletionQueue::new(&port.device, capacity)?;
    let (backend, queues): (Box<dyn Backend>, _) = if service == Service::Rc {
        let receives = SharedReceiveQueue::new(&port.device, sizes.most_receives)?;
        let connections = Connections { port: port.clone(), completions: completions.clone(), receives };
        (Box::new(RcBackend::new(&connections, sizes)?), Queues::Own(connections))
    } else {
        let pair = QueuePair::datagram(port, &completions, sizes.sends, sizes.most_receives)?;
        let queues = Queues::Shared(pair.number());
        (Box::new(UdBackend::new(port, pair, sizes)?), queues)
    };
    let rma = match service {
        Service::Rc => Some(Rma::new(port, &completions, sizes, None)?),
        Service::Ud => None,
        Service::UdWithRc => Some(Rma::new(port, &completions, sizes, Some(sizes.sends))?),
    };
    Ok((Links::new(backend, rma, completions.clone(), port.clone()), completions, queues))
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Links> {
        self.links.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has `notify` called for each new job, which is then to [run](Self::run_job) on another thread.
    pub(crate) fn on_job(&self, notify: impl Fn() + Send + 'static) {
        self.lock().jobs.notify = Some(Box::new(notify));
    }

    /// Runs the oldest job, and holds the lock only before and after it.
    #[cold]
    pub(crate) fn run_job(&self) {
        let job = self.lock().jobs.pop();
        if let Some(Job::Make(id, step, make)) = job {
            let made = make();
            let mut links = self.lock();
            links.with_rma(|rma, jobs| rma.handle_made(id, step, made, jobs));
            self.wake_for_events(links);
        } else if let Some(Job::Destroy(pair)) = job {
            drop(pair);
        }
    }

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
