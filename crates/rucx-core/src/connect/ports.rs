//! The sockets at which a context's workers are reached, and the limit on callers who have proved nothing.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::SocketFlags;
use socket2::{Domain, SockAddr, SockRef};
use tokio::io::Interest;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::sleep;

use super::address::Ways;
use super::channel::{Channel, Medium, new_socket, plain};
use super::handshake::{Handshake, Hello, Record};
use super::rdma::PortEntry;
use super::ud_manager::UdConnectionManager;
use super::{ContextShared, Service, Task, answer, neighbour, routes};
use crate::sys::fork::{Birth, Descriptor, postpone};
use crate::sys::interfaces::Interface;
use crate::sys::{ready, tcp_state};
use crate::{Error, ErrorKind, Result};

/// The most addresses that a worker's address lists, and the most that get a socket each.
const MOST_LISTED: usize = 400;
const MOST_BOUND: usize = 64;
/// How long a stranger may stay once others are waiting for its place.
const GRACE: Duration = Duration::from_secs(2);
/// The names of interfaces that mostly lead to containers and guests of this host.
const INWARD: [&str; 7] = ["docker", "veth", "br-", "virbr", "cni", "podman", "dummy"];

pub(super) struct Ports {
    pub ways: Ways,
    _tasks: Vec<Task>,
    _file: Option<SocketFile>,
}

/// A Unix socket's name in the file system.
struct SocketFile(PathBuf, Birth);

impl Drop for SocketFile {
    fn drop(&mut self) {
        if !self.1.is_inherited() {
            let _ = std::fs::remove_file(&self.0);
        }
    }
}

impl Ports {
    pub fn open(site: &Arc<ContextShared>, service: &Service) -> Result<Self> {
        let (mut ways, mut sockets, mut file) = (Ways::default(), Vec::new(), None);
        let names = neighbour::socket_names(site, site.id());
        for (index, name) in names.enumerate().filter(|_| site.config.transports.shm) {
            let address = SockAddr::unix(&name).map_err(|error| Error::system("naming a socket", error));
            match address.and_then(|address| listen(&address)) {
                Ok(socket) => sockets.push(socket),
                Err(error) if index > 0 => {
                    return Err(error.about(format_args!("SOCKET_DIR, {}", name.display())));
                }
                Err(error) if error.kind() == ErrorKind::Exhausted => return Err(error),
                Err(error) => {
                    tracing::warn!("this host's processes cannot reach us by shared memory: {error}")
                }
            }
            file = (index > 0).then(|| SocketFile(name, Birth::now()));
        }
        ways.neighbours = !sockets.is_empty();
        if site.config.transports.tcp || site.rdma().is_some() {
            sockets.extend(open_tcp(site, &mut ways)?);
        }
        let mut tasks = Vec::new();
        for (index, port) in (0..=u8::MAX).zip(site.rdma().iter().flat_map(|devices| &devices.ports)) {
            let ud_manager = UdConnectionManager::of(site, index, |work| tasks.push(service.spawn(work)));
            let ud_manager =
                ud_manager.inspect_err(|error| tracing::warn!("{} takes no calls: {error}", port.name()));
            ways.rdma.push(PortEntry::new(site, port, ud_manager.map_or(0, |ud_manager| ud_manager.queue)));
        }
        let serve = |socket| {
            let site = site.clone();
            service.spawn(admit(site.clone(), Arc::new(socket), move |shake, hello| {
                answer::serve(site.clone(), shake, hello)
            }))
        };
        tasks.extend(sockets.into_iter().map(serve));
        Ok(Self { ways, _file: file, _tasks: tasks.into_iter().collect::<Result<_>>()? })
    }
}

pub(super) fn listen(address: &SockAddr) -> Result<Descriptor> {
    let fd = new_socket(address.domain())?;
    let socket = SockRef::from(&fd);
    if address.is_ipv6() {
        let _ = socket.set_only_v6(false);
    }
    if !address.is_unix() {
        let _ = socket.set_reuse_address(true);
        // Accepted sockets inherit this.
        let _ = socket.set_tcp_nodelay(true);
    }
    socket
        .bind(address)
        .and_then(|()| socket.listen(i32::MAX))
        .map_err(|error| Error::system("listening", error))?;
    Ok(fd)
}

/// The addresses that peers are told to try, best first.
fn advertised(site: &ContextShared) -> Result<Vec<Interface>> {
    let all = site.interfaces()?;
    let has_better = |interface: &Interface| {
        let is_better = |other: &Interface| match interface.ip {
            ip if ip.is_loopback() => other.ip.is_loopback() && other.ip < ip,
            ip => routes::is_link_local(ip) && !routes::is_link_local(other.ip),
        };
        all.iter().any(|other| other.name == interface.name && is_better(other))
    };
    let wanted = |interface: &&Interface| {
        // Handshakes alone are not worth the room that link-local addresses take.
        let objection = if routes::is_link_local(interface.ip) {
            ContextShared::objection_to_tcp
        } else {
            ContextShared::objection_to_meeting
        };
        objection(site, &interface.name).is_none() && !has_better(interface)
    };
    let mut interfaces: Vec<_> = all.iter().filter(wanted).cloned().collect();
    let has_choice = interfaces.len() > 2;
    interfaces.sort_by_cached_key(|interface| {
        let inward = INWARD.iter().any(|prefix| interface.name.starts_with(prefix));
        let speed = (has_choice && !inward).then(|| interface.speed());
        (
            !interface.ip.is_loopback(),
            routes::is_link_local(interface.ip),
            inward,
            Reverse(speed),
            interface.ip.is_ipv6(),
        )
    });
    interfaces.truncate(if site.restricts_meetings() { MOST_BOUND } else { MOST_LISTED });
    Ok(interfaces)
}

fn open_tcp(site: &ContextShared, ways: &mut Ways) -> Result<Vec<Descriptor>> {
    let interfaces = advertised(site)?;
    let restricted = site.restricts_meetings();
    if interfaces.is_empty() {
        return Ok(Vec::new());
    }
    // A port that is free at one address may be taken at the next, so even the kernel's choice needs tries.
    let (ports, tries) = site.config.tcp_ports.clone().map_or((0..=0, 16), |range| (range, 1));
    for port in std::iter::repeat_n(ports.clone(), tries).flatten() {
        ways.port = port;
        match if restricted { bind_each(&interfaces, ways) } else { bind_all(&interfaces, ways) } {
            Err(error) if error.kind() == ErrorKind::AddressInUse => {}
            result => return result,
        }
    }
    let text = format!("no TCP port from {} to {} is free; widen TCP_PORT_RANGE", ports.start(), ports.end());
    Err(Error::new(ErrorKind::Exhausted, text))
}

/// Listens at `address`, on the port of `ways`, which it picks if that is 0.
fn bind(mut address: SocketAddr, ways: &mut Ways) -> Result<Descriptor> {
    address.set_port(ways.port);
    let socket = listen(&address.into())?;
    ways.port = plain(SockRef::from(&socket).local_addr()).map_or(ways.port, |address| address.port());
    Ok(socket)
}

fn bind_all(interfaces: &[Interface], ways: &mut Ways) -> Result<Vec<Descriptor>> {
    ways.ips = interfaces.iter().map(|interface| interface.ip).collect();
    let anywhere = if ways.ips.iter().any(IpAddr::is_ipv6) {
        Ipv6Addr::UNSPECIFIED.into()
    } else {
        IpAddr::from(Ipv4Addr::UNSPECIFIED)
    };
    Ok(vec![bind((anywhere, 0).into(), ways)?])
}

fn bind_each(interfaces: &[Interface], ways: &mut Ways) -> Result<Vec<Descriptor>> {
    let mut sockets = Vec::new();
    ways.ips.clear();
    for interface in interfaces {
        match bind(routes::through(interface, interface.ip, 0), ways) {
            Ok(socket) => sockets.push(socket),
            // The address is not usable yet, or has gone.
            Err(error) if error.kind() == ErrorKind::InvalidAddress => continue,
            Err(error) => return Err(error),
        }
        ways.ips.push(interface.ip);
    }
    Ok(sockets)
}

/// The places of callers whose handshake has not got as far as its `Hello`.
pub(super) struct Strangers {
    places: Arc<Semaphore>,
    crowded: Notify,
}

impl Strangers {
    pub fn new() -> Self {
        let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        let places = (descriptors.unwrap_or(u64::MAX) / 8).clamp(8, 1024) as usize;
        Self { places: Arc::new(Semaphore::new(places)), crowded: Notify::new() }
    }

    pub fn try_place(&self) -> Option<OwnedSemaphorePermit> {
        self.places.clone().try_acquire_owned().ok()
    }

    async fn find_place(&self) -> OwnedSemaphorePermit {
        loop {
            let place = tokio::time::timeout(GRACE / 256, self.places.clone().acquire_owned());
            match place.await {
                Ok(Ok(place)) => return place,
                _ => self.crowded.notify_waiters(),
            }
        }
    }

    /// Ends when a stranger has to go, who has been `silent` so long in the kernel's queue.
    async fn time_is_up(&self, silent: Duration, timeout: Duration) {
        let crowded_out = async {
            sleep(GRACE.saturating_sub(silent)).await;
            self.crowded.notified().await;
        };
        let _ = tokio::time::timeout(timeout, crowded_out).await;
    }
}

/// Accepts callers for ever, and has `serve` take over those that get as far as a `Hello`.
pub(super) async fn admit<F: Future<Output = Result<()>> + Send>(
    site: Arc<ContextShared>,
    socket: Arc<Descriptor>,
    serve: impl Fn(Handshake, Record<Hello>) -> F + Clone + Send + 'static,
) {
    let is_unix = SockRef::from(&*socket).local_addr().is_ok_and(|address| address.is_unix());
    let (medium, mut warned) = (if is_unix { Medium::Neighbour } else { Medium::Tcp }, false);
    loop {
        let accept = || rustix::net::accept_with(&*socket, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC);
        let channel = match postpone(|| accept().map(Descriptor::new)) {
            Ok(caller) => Channel::new(caller, medium),
            Err(Errno::AGAIN) if ready(socket.as_fd(), Interest::READABLE).await.is_ok() => continue,
            Err(Errno::CONNABORTED) => continue,
            // The socket has been shut down.
            Err(Errno::INVAL) => return,
            Err(error) => {
                if !std::mem::replace(&mut warned, true) {
                    tracing::warn!(
                        "{}",
                        Error::system("peers have to wait, since accepting them fails", error)
                    );
                }
                site.strangers.crowded.notify_waiters();
                sleep(GRACE / 16).await;
                continue;
            }
        };
        hear_out(site.clone(), channel, site.strangers.find_place().await, serve.clone());
    }
}

/// Starts the task that takes one stranger as far as its `Hello`, and then has it served.
pub(super) fn hear_out<F: Future<Output = Result<()>> + Send>(
    site: Arc<ContextShared>,
    channel: Channel,
    place: OwnedSemaphorePermit,
    serve: impl FnOnce(Handshake, Record<Hello>) -> F + Send + 'static,
) {
    tokio::spawn(async move {
        let silent = match channel.medium {
            Medium::Tcp => tcp_state::silence_since_opening(&channel.socket),
            Medium::Neighbour | Medium::Bridge => Duration::ZERO,
        };
        let introduction = async {
            let mut shake = Handshake::greet(channel, false).await?;
            shake.hello().await.map(|hello| (shake, hello))
        };
        let introduced = tokio::select! {
            biased;
            introduced = introduction => introduced,
            () = site.strangers.time_is_up(silent, site.config.connect_timeout) => return,
        };
        drop(place);
        let served = match introduced {
            Ok((shake, hello)) => serve(shake, hello).await,
            Err(error) => Err(error),
        };
        if let Err(error) = served {
            tracing::debug!("a caller was not connected: {error}");
        }
    });
}

pub(super) fn domain_of(ip: IpAddr) -> Domain {
    if ip.is_ipv4() { Domain::IPV4 } else { Domain::IPV6 }
}
