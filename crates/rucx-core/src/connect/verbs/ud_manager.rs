//! Handshakes where there is no TCP path: each RDMA port of a context accepts connection requests as datagrams.
//!
//! A request's link is relayed to one end of a socket pair, so that its handshake is like any other.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use futures_util::future::BoxFuture;
use rucx_verbs::{Event, Iface, Link, Service};
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use rustix_futex_sync::Mutex;
use slab::Slab;
use tokio::io::Interest;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::PortEntry;
use crate::connect::handshake::{Channel, Medium};
use crate::connect::{ContextShared, accept, answer};
use crate::sys::fork::Descriptor;
use crate::sys::ready;
use crate::{Error, Result};

const BUFFERS: usize = 16;
/// The most bytes that one message carries.
const MAX_MESSAGE: usize = 1024;
/// How often relays are polled, and how often a port that cannot wake us is.
const BUSY: Duration = Duration::from_millis(1);
const IDLE: Duration = Duration::from_millis(20);

pub(crate) struct UdConnectionManager {
    iface: Iface,
    /// The number of the queue pair that accepts requests.
    pub qp_number: u32,
    relays: Mutex<Slab<(Link, Descriptor)>>,
    new_relay: Notify,
}

impl UdConnectionManager {
    /// The manager of the port at `index` in the context's list. A new one's work is given to `spawn`.
    pub fn of(
        context: &Arc<ContextShared>,
        index: u8,
        spawn: impl FnOnce(BoxFuture<'static, ()>),
    ) -> Result<Arc<Self>> {
        let mut ud_managers = context.verbs.ud_managers.lock();
        if let Some(ud_manager) = ud_managers.get(&index) {
            return Ok(ud_manager.clone());
        }
        let port = &context.rdma().expect("the index is from its list").ports[usize::from(index)];
        let iface = Iface::new(port, Service::Ud, BUFFERS, Waker::noop().clone())?;
        let qp_number = iface.open()?.address().qp_number();
        let ud_manager =
            Arc::new(Self { iface, qp_number, relays: Mutex::default(), new_relay: Notify::new() });
        spawn(Box::pin(ud_manager.clone().run(context.clone())));
        ud_managers.insert(index, ud_manager.clone());
        Ok(ud_manager)
    }

    pub fn connect(&self, entry: &PortEntry, timeout: Duration) -> Result<Channel> {
        self.new_relay.notify_one();
        self.relay(self.iface.dial(&entry.address, entry.qp_number(), timeout)?)
    }

    fn relay(&self, link: Link) -> Result<Channel> {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let pair = rustix::net::socketpair(AddressFamily::UNIX, SocketType::STREAM, flags, None);
        let (near, far) = pair.map_err(|error| Error::system("opening a socket", error))?;
        let mut relays = self.relays.lock();
        link.enable_events(relays.vacant_key() as u64);
        relays.insert((link, Descriptor::new(far)));
        Ok(Channel::new(Descriptor::new(near), Medium::Ud))
    }

    /// Accepts requests and relays handshakes, for ever.
    async fn run(self: Arc<Self>, context: Arc<ContextShared>) {
        loop {
            let may_sleep = self.iface.arm();
            let busy = self.forward() || !may_sleep;
            // A request that finds no permit is dropped, and its sender retransmits it.
            while let Some(link) = self.iface.accept(context.config.connect_timeout) {
                if let Some(permit) = context.pending.try_acquire()
                    && let Ok(channel) = self.relay(link)
                {
                    accept::start_handshake(context.clone(), channel, permit, answer::serve);
                    self.new_relay.notify_one();
                }
            }
            let descriptor = self.iface.descriptor();
            let wake_up = async {
                match descriptor {
                    Some(descriptor) if !busy && ready(descriptor, Interest::READABLE).await.is_ok() => {}
                    _ => sleep(if busy { BUSY } else { IDLE }).await,
                }
            };
            tokio::select! {
                () = wake_up => {}
                () = self.new_relay.notified() => {}
            }
        }
    }

    /// Moves bytes both ways, and returns whether any link is left.
    fn forward(&self) -> bool {
        let (mut relays, mut read) = (self.relays.lock(), None);
        self.iface.progress();
        while let Some((index, event)) = self.iface.poll(read.take()) {
            let socket = relays[index as usize].1.as_fd();
            let goes_on = match event {
                // A whole handshake fits in any socket's buffer.
                Event::Message(bytes) => {
                    rustix::net::send(socket, read.insert(bytes), SendFlags::NOSIGNAL).is_ok()
                }
                event => !matches!(event, Event::Closed(_)),
            };
            if !goes_on {
                relays.remove(index as usize);
            }
        }
        let mut peeked = [0; MAX_MESSAGE];
        // Peeking leaves the bytes in the socket if the link has no room for them.
        relays.retain(|_, (link, socket)| match rustix::net::recv(&*socket, &mut peeked, RecvFlags::PEEK) {
            Ok((length @ 1.., _)) => {
                link.batch().send(length, |room| _ = rustix::net::recv(&*socket, room, RecvFlags::empty()));
                true
            }
            result => result == Err(Errno::AGAIN),
        });
        !relays.is_empty() || self.iface.is_closing()
    }
}
