//! Handshakes where there is no TCP path: each RDMA port of a context takes calls as datagrams.
//!
//! A call's link is bridged to one end of a socket pair, so that its handshake is like any other.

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

use super::channel::{Channel, Medium};
use super::rdma::PortEntry;
use super::{ContextShared, answer, ports};
use crate::sys::fork::Descriptor;
use crate::sys::ready;
use crate::{Error, Result};

const BUFFERS: usize = 16;
/// The most bytes that one message carries.
const PIECE: usize = 1024;
/// How often bridges are looked at, and how often a port that cannot wake us is.
const BUSY: Duration = Duration::from_millis(1);
const IDLE: Duration = Duration::from_millis(20);

pub(super) struct UdConnectionManager {
    rail: Iface,
    /// The number of the queue pair that takes calls.
    pub queue: u32,
    bridges: Mutex<Slab<(Link, Descriptor)>>,
    called: Notify,
}

impl UdConnectionManager {
    /// The porter of the port at `index` in the context's list. A new one's work is given to `spawn`.
    pub fn of(
        site: &Arc<ContextShared>,
        index: u8,
        spawn: impl FnOnce(BoxFuture<'static, ()>),
    ) -> Result<Arc<Self>> {
        let mut ud_managers = site.ud_managers.lock();
        if let Some(ud_manager) = ud_managers.get(&index) {
            return Ok(ud_manager.clone());
        }
        let port = &site.rdma().expect("the index is from its list").ports[usize::from(index)];
        let rail = Iface::new(port, Service::Ud, BUFFERS, Waker::noop().clone())?;
        let queue = rail.open()?.address().qp_number();
        let ud_manager = Arc::new(Self { rail, queue, bridges: Mutex::default(), called: Notify::new() });
        spawn(Box::pin(ud_manager.clone().run(site.clone())));
        ud_managers.insert(index, ud_manager.clone());
        Ok(ud_manager)
    }

    pub fn call(&self, entry: &PortEntry, timeout: Duration) -> Result<Channel> {
        self.called.notify_one();
        self.bridge(self.rail.dial(&entry.address, entry.queue(), timeout)?)
    }

    fn bridge(&self, link: Link) -> Result<Channel> {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let pair = rustix::net::socketpair(AddressFamily::UNIX, SocketType::STREAM, flags, None);
        let (near, far) = pair.map_err(|error| Error::system("opening a socket", error))?;
        let mut bridges = self.bridges.lock();
        link.enable_events(bridges.vacant_key() as u64);
        bridges.insert((link, Descriptor::new(far)));
        Ok(Channel::new(Descriptor::new(near), Medium::Bridge))
    }

    /// Takes calls and carries handshakes, for ever.
    async fn run(self: Arc<Self>, site: Arc<ContextShared>) {
        loop {
            let may_sleep = self.rail.arm();
            let busy = self.carry() || !may_sleep;
            // A caller for whom there is no place calls again.
            while let Some(link) = self.rail.accept(site.config.connect_timeout) {
                if let Some(place) = site.strangers.try_place()
                    && let Ok(channel) = self.bridge(link)
                {
                    let own = site.clone();
                    ports::hear_out(site.clone(), channel, place, move |shake, hello| {
                        answer::serve(own, shake, hello)
                    });
                    self.called.notify_one();
                }
            }
            let descriptor = self.rail.descriptor();
            let news = async {
                match descriptor {
                    Some(descriptor) if !busy && ready(descriptor, Interest::READABLE).await.is_ok() => {}
                    _ => sleep(if busy { BUSY } else { IDLE }).await,
                }
            };
            tokio::select! {
                () = news => {}
                () = self.called.notified() => {}
            }
        }
    }

    /// Moves bytes both ways, and returns whether any link is left.
    fn carry(&self) -> bool {
        let (mut bridges, mut read) = (self.bridges.lock(), None);
        self.rail.progress();
        while let Some((index, event)) = self.rail.poll(read.take()) {
            let socket = bridges[index as usize].1.as_fd();
            let goes_on = match event {
                // A whole handshake fits in any socket's buffer.
                Event::Message(bytes) => {
                    rustix::net::send(socket, read.insert(bytes), SendFlags::NOSIGNAL).is_ok()
                }
                event => !matches!(event, Event::Closed(_)),
            };
            if !goes_on {
                bridges.remove(index as usize);
            }
        }
        let mut piece = [0; PIECE];
        bridges.retain(|_, (link, socket)| match rustix::net::recv(&*socket, &mut piece, RecvFlags::PEEK) {
            Ok((length @ 1.., _)) => {
                link.batch().send(length, |room| _ = rustix::net::recv(&*socket, room, RecvFlags::empty()));
                true
            }
            result => result == Err(Errno::AGAIN),
        });
        !bridges.is_empty() || self.rail.is_closing()
    }
}
