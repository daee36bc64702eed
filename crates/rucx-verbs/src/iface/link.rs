//! The handle to one end of a link.

use std::os::fd::AsFd;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::backend::{Route, State};
use super::links::Links;
use super::{Iface, LinkAddress, Queues, Transfer, rc};
use crate::queue::{Destination, QueuePair, RemoteParams};
use crate::{Error, MAX_MESSAGE, PortAddress, Result, Service};

/// From this speed on, in Mbit/s, one queue pair cannot fill a port. It is a little below 400 Gb/s, since addresses round it.
const TWO_CHANNELS: u64 = 360_000;

/// One end of a reliable, ordered pipe of messages. Dropping it stops its transfers at once, and those of its peer; what
/// was sent is still delivered, as long as the iface lives.
pub struct Link {
    iface: Iface,
    pub(super) key: u64,
    queue: u32,
    /// The queue pair of a connection, until it is connected.
    unconnected: Mutex<Option<QueuePair>>,
}

impl Link {
    pub(super) fn new(iface: &Iface, key: u64) -> Result<Self> {
        let (queue, pair) = match &iface.0.queues {
            Queues::Own(connections) => {
                connections.make(rc::DEPTH).map(|pair| (pair.number(), Some(pair)))?
            }
            Queues::Shared(number) => (*number, None),
        };
        iface.lock().open(key);
        Ok(Self { iface: iface.clone(), key, queue, unconnected: Mutex::new(pair) })
    }

    /// The iface that it is on.
    pub fn iface(&self) -> &Iface {
        &self.iface
    }

    /// What the other end needs in order to connect.
    pub fn address(&self) -> LinkAddress {
        LinkAddress { port: self.iface.0.port.address, queue: self.queue.into(), key: self.key.into() }
    }

    /// Joins this end to `peer`. The end that connects `second` knows that both are ready; the first becomes writable once it
    /// has heard from it. The link ends within `timeout` of silence. With none, it ends only if the device gives up.
    pub fn connect(&self, peer: &LinkAddress, second: bool, timeout: Option<Duration>) -> Result<()> {
        let (port, queue) = (&self.iface.0.port, peer.queue.get());
        let remote = RemoteParams { port: peer.port, seed: self.key ^ peer.key.get(), timeout };
        let route = if let Queues::Own(_) = self.iface.0.queues {
            let pair = self.unconnected.lock().unwrap_or_else(PoisonError::into_inner).take();
            let pair = pair.ok_or_else(|| Error::Unusable("the link is connected already".into()))?;
            pair.connect(port, &remote, queue)?;
            Route::Connection(pair, second)
        } else {
            Route::Datagrams(Destination::new(port, &peer.port, queue)?, peer.key.get())
        };
        self.iface.lock().connect(self.key, route, remote);
        Ok(())
    }

    /// Gives a connected link a time-out.
    pub fn set_timeout(&self, timeout: Duration) {
        let mut links = self.iface.lock();
        links.backend.set_timeout(self.key, timeout);
        links.with_rma(|rma, _| rma.set_timeout(self.key, timeout));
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

    /// Whether the peer's side has every message. If not, [`Event::Writable`](crate::Event::Writable) or
    /// [`Event::Closed`](crate::Event::Closed) will follow.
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
        Batch { links: self.iface.lock(), key: self.key, has_more: false }
    }

    /// Posts what was held back for more to follow.
    pub fn post(&self) {
        let mut links = self.iface.lock();
        links.backend.post(self.key);
        links.with_rma(|rma, _| rma.post_all(self.key));
    }

    /// How many channels are worth using for transfers to `peer`. Each is a queue pair.
    pub fn channels(&self, peer: &PortAddress) -> u8 {
        match self.iface.0.service {
            Service::Ud => 0,
            Service::Rc if self.iface.0.port.address.megabits_to(peer) >= TWO_CHANNELS => 2,
            Service::Rc | Service::UdWithRc => 1,
        }
    }

    /// Whether a transfer on this channel would need no help from the peer's process, and find its queue pair. If the channel
    /// is closed, this begins to open it.
    pub fn is_open(&self, channel: u8) -> bool {
        self.iface.lock().with_rma(|rma, jobs| rma.is_open((self.key, channel), jobs)) == Some(true)
    }

    /// Starts a transfer. It never blocks, and ends with [`Event::Transferred`](crate::Event::Transferred) or with the link.
    /// Those of one channel start in order, but not in step with messages. With `has_more`, it may wait for [`post`](Self::post).
    pub fn transfer(&self, mut transfer: Transfer, has_more: bool) {
        transfer.register(&self.iface.0.port.device);
        self.start(&mut self.iface.lock(), transfer, has_more);
    }

    /// Likewise on the first channel, if that has room for one more request. Otherwise it returns false, and does nothing.
    #[inline]
    pub fn try_transfer(&self, mut transfer: Transfer, has_more: bool) -> bool {
        transfer.register(&self.iface.0.port.device);
        let mut links = self.iface.lock();
        let has_room = links.rma.as_mut().is_some_and(|rma| rma.has_room(self.key));
        if has_room {
            self.start(&mut links, transfer, has_more);
        }
        has_room
    }

    #[inline]
    fn start(&self, links: &mut Links, transfer: Transfer, has_more: bool) {
        let started = links.with_rma(|rma, jobs| rma.start(self.key, transfer, has_more, jobs));
        if started.is_none() {
            links
                .backend
                .end(self.key, Error::Unusable("datagrams cannot reach remote memory".into()).into());
        }
    }

    /// Has the first channel's [copied writes](Transfer::copied_write) reported as soon as they are over.
    pub fn request_completions(&self) {
        self.iface.lock().with_rma(|rma, _| rma.request_completion((self.key, 0)));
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
    has_more: bool,
}

impl Batch<'_> {
    /// With `has_more`, the messages may wait for a later batch or for [`Link::post`].
    #[inline]
    pub fn with_more(mut self, has_more: bool) -> Self {
        self.has_more = has_more;
        self
    }

    /// Has `fill` write a message of `length` bytes, at most [`MAX_MESSAGE`]; or returns false without calling it, and then
    /// [`Event::Writable`](crate::Event::Writable) or [`Event::Closed`](crate::Event::Closed) will follow.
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
        if !self.has_more {
            self.links.backend.post(self.key);
        }
    }
}
