//! Peers in processes of their own. Each test starts this program again, and plays the peer's part there.

use std::fs::File;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::{self, Child, Command, Stdio};
use std::time::Duration;
use std::{env, io, thread};

use rucx::{Access, Address, Endpoint, ErrorKind, RemoteKey, Worker};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use crate::rig::*;

const PEER: &str = "RUCX_TEST_PEER";
const ADDRESS: u64 = u64::MAX;
const SETTINGS: &[(&str, &str)] = &[("PEER_TIMEOUT", "2s")];

/// The other process, which is killed when this is dropped.
struct Peer(Child);

impl Peer {
    fn kill(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.kill();
    }
}

fn with_peer(there: impl FnOnce(&Transport, Worker, Endpoint), here: impl Fn(&Worker, &Endpoint, &mut Peer)) {
    if let Ok(value) = env::var(PEER) {
        let _watchdog = watchdog("the peer");
        let (name, parent) = value.split_once(' ').unwrap();
        let transport = Transport::named(name);
        TURN.set(1);
        let worker = transport.context(SETTINGS).worker().unwrap();
        let to_parent = worker.connect(parent).unwrap();
        if transport.meeting == Meeting::Address {
            to_parent.send(ADDRESS, worker.address().unwrap().to_string()).wait().unwrap();
        }
        to_parent.receive_message(ADDRESS).wait().unwrap();
        there(transport, worker, to_parent);
        process::exit(0);
    }
    each_remote_transport(|transport| {
        let worker = transport.context(SETTINGS).worker().unwrap();
        let spawn = |address: String| {
            let mut command = Command::new(env::current_exe().unwrap());
            command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]);
            command
                .env(PEER, format!("{} {address}", transport.name))
                .stdin(Stdio::piped())
                .stdout(Stdio::null());
            Peer(command.spawn().unwrap())
        };
        let (mut peer, to_peer) = if let Meeting::Listener(address) = transport.meeting {
            let listener = worker.listen(address).unwrap();
            (spawn(listener.local_address().to_string()), listener.accept().wait().unwrap())
        } else {
            let peer = spawn(worker.address().unwrap().to_string());
            let address = worker.receive_message(ADDRESS).wait().unwrap();
            (peer, worker.connect(str::from_utf8(&address).unwrap()).unwrap())
        };
        until(&[&worker], || transport.carries(&to_peer));
        to_peer.send(ADDRESS, "").wait().unwrap();
        here(&worker, &to_peer, &mut peer);
    });
}

/// Makes no progress until the parent closes this process's input, or kills it.
fn compute() {
    io::read_to_string(io::stdin()).unwrap();
}

fn echo(parent: &Endpoint) {
    while let Ok(message) = parent.receive_message(1).wait() {
        parent.send(2, &message).wait().unwrap();
    }
}

#[track_caller]
fn assert_echoes(peer: &Endpoint, size: usize) {
    peer.send(1, pattern(size, 1)).wait().unwrap();
    assert!(peer.receive(2, vec![0; size]).wait().unwrap().buffer == pattern(size, 1), "{size} bytes");
}

#[test]
fn every_size_goes_there_and_back() {
    with_peer(
        |_, _, parent| echo(&parent),
        |_, to_peer, peer| {
            SIZES.iter().for_each(|&size| assert_echoes(to_peer, size));
            to_peer.close().wait().unwrap();
            assert!(peer.0.wait().unwrap().success());
        },
    );
}

#[test]
fn the_memory_of_another_process_can_be_reached() {
    with_peer(
        |_, worker, parent| {
            let allocated = worker.context().allocate(LARGE, Access::ReadWrite).unwrap();
            let registered = worker.context().register(vec![0; LARGE], Access::ReadWrite).unwrap();
            for key in [allocated.key(), registered.key()] {
                parent.send(1, key.to_bytes()).wait().unwrap();
            }
            parent.closed().wait().unwrap();
        },
        |_, to_peer, _| {
            for _ in 0..2 {
                let key = RemoteKey::from_bytes(&to_peer.receive_message(1).wait().unwrap()).unwrap();
                let data = to_peer.put(&key, 0, pattern(LARGE, 1)).wait().unwrap();
                to_peer.flush().wait().unwrap();
                assert!(to_peer.get(&key, 0, vec![0; LARGE]).wait().unwrap().buffer == data);
                assert_eq!(to_peer.swap(&key, 8, 0_u64).wait().unwrap().to_ne_bytes(), data[8..16]);
            }
        },
    );
}

#[test]
fn what_a_process_sent_survives_its_exit() {
    with_peer(
        |_, _, parent| {
            for tag in 0..200 {
                parent.send(tag, pattern(1000, tag)).wait().unwrap();
            }
        },
        |worker, _, peer| {
            until(&[worker], || peer.0.try_wait().unwrap().is_some());
            for tag in 0..200 {
                assert!(*worker.receive_message(tag).wait().unwrap() == pattern(1000, tag));
            }
        },
    );
}

#[test]
fn a_killed_peer_ends_each_of_its_operations_and_no_other() {
    with_peer(
        |_, _, parent| {
            parent.send_synchronous(2, vec![0; LARGE]).detach().unwrap();
            parent.write("bytes").wait().unwrap();
            parent.send(1, "delivered").wait().unwrap();
            compute();
        },
        |worker, to_peer, peer| {
            worker.probe(1).wait().unwrap();
            let mut offered = worker.claim(2).wait().unwrap();
            let from_anyone = worker.receive(3, vec![0]).start();
            let from_peer = to_peer.receive(3, vec![0]).start();
            let send = to_peer.send_synchronous(4, vec![0; LARGE]).start();
            peer.kill();

            assert_eq!(kind_of(to_peer.closed().wait()), ErrorKind::PeerLost);
            assert_eq!([kind_of(from_peer.wait()), kind_of(send.wait())], [ErrorKind::PeerLost; 2]);
            assert_eq!(kind_of(offered.receive(vec![0; LARGE]).wait()), ErrorKind::PeerLost);
            assert_eq!(io::Error::from(to_peer.failure().unwrap()).kind(), io::ErrorKind::ConnectionReset);
            assert!(!from_anyone.is_finished());
            assert_eq!(&*worker.receive_message(1).wait().unwrap(), b"delivered");
            assert_eq!(to_peer.read(&mut [0; 8]).wait().unwrap(), 5);
            assert_eq!(kind_of(to_peer.read(&mut [0; 8]).wait()), ErrorKind::PeerLost);
        },
    );
}

#[test]
fn a_peer_that_is_killed_in_mid_flow_delivers_only_whole_messages() {
    with_peer(
        |_, _, parent| {
            let messages = [100, 50_000, LARGE].map(|size| pattern(size, 1));
            while messages.iter().all(|message| parent.send(1, message).wait().is_ok()) {}
        },
        |_, to_peer, peer| {
            let (expected, mut buffer) = (pattern(LARGE, 1), vec![0; LARGE]);
            let error = (0..).find_map(|count| {
                if count == 8 {
                    peer.0.kill().unwrap();
                }
                let received = to_peer.receive(1, &mut buffer).wait();
                received
                    .map(|received| assert!(received.bytes() == &expected[..[100, 50_000, LARGE][count % 3]]))
                    .err()
            });
            assert_eq!(error.unwrap().kind(), ErrorKind::PeerLost);
        },
    );
}

#[test]
fn a_peer_that_computes_for_longer_than_the_timeout_is_not_dead() {
    with_peer(
        |_, _, parent| {
            compute();
            echo(&parent);
        },
        |_, to_peer, peer| {
            let result = to_peer.closed().timeout(Duration::from_millis(2500)).wait();
            assert_eq!(kind_of(result), ErrorKind::DeadlineExceeded);
            drop(peer.0.stdin.take());
            assert_echoes(to_peer, 8);
        },
    );
}

fn connect_with_no_room_for_descriptors() {
    const LIMIT: u64 = 128;
    // Root is exempt. The service thread of a new context starts with this thread's capabilities.
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none }).unwrap();
    setrlimit(Resource::Nofile, Rlimit { current: Some(LIMIT), maximum: Some(LIMIT) }).unwrap();
    let (crowded, unread) = UnixStream::pair().unwrap();
    let (null, mut space) = (File::open("/dev/null").unwrap(), [MaybeUninit::uninit(); 1024]);
    let files = [null.as_fd(); LIMIT as usize + 1];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&files)));
    // Where this fails, the user's other processes have taken the room already.
    let _ = sendmsg(&crowded, &[IoSlice::new(b"x")], &mut control, SendFlags::empty());

    let context = context(&[("TLS", "shm")]);
    let (a, b) = (context.worker().unwrap(), context.worker().unwrap());
    let to_b = a.connect(b.address().unwrap()).unwrap();
    let early = to_b.connected().timeout(SHORT).wait();
    assert!(early.is_ok() || kind_of(early) == ErrorKind::DeadlineExceeded);
    drop(unread);
    to_b.connected().wait().unwrap();
}

#[test]
fn a_user_can_have_more_handshakes_under_way_than_the_kernel_has_room_for_descriptors() {
    with_peer(
        |_, _, parent| {
            // The kernel refuses an open RDMA device to a thread whose credentials have changed.
            thread::spawn(connect_with_no_room_for_descriptors).join().unwrap();
            parent.send(1, "connected").wait().unwrap();
        },
        |_, to_peer, _| assert_eq!(&*to_peer.receive_message(1).wait().unwrap(), b"connected"),
    );
}

/// A worker on shared memory whose id is in the lower or the upper half. The lower of two chooses their link.
fn worker_with_id(is_high: bool) -> Worker {
    // Each has a context of its own, so that the descriptors of the others are closed when they are dropped.
    let mut workers = std::iter::repeat_with(|| context(&[("TLS", "shm")]).worker().unwrap());
    workers.find(|worker| (worker.address().unwrap().worker_id() > u64::MAX / 2) == is_high).unwrap()
}

#[test]
fn a_shared_memory_link_ends_if_its_dialler_gives_up_after_the_answer() {
    let has_come = |from: &Endpoint, tag: u64| from.probe(tag).timeout(Duration::ZERO).wait().is_ok();
    with_peer(
        |_, own, parent| {
            let to = Address::from_bytes(&parent.receive_message(1).wait().unwrap()).unwrap();
            let worker = worker_with_id(true);
            // This leaves room for the handshake's socket and segment, but not for the answer's descriptors.
            setrlimit(Resource::Nofile, Rlimit { current: Some(256), maximum: Some(256) }).unwrap();
            let mut filling: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
            filling.truncate(filling.len() - 2);
            assert_eq!(kind_of(worker.connect(to).unwrap().connected().wait()), ErrorKind::Exhausted);
            drop(filling);
            let _receive = worker.receive(1, vec![0u8; 1]).start();
            parent.send(2, worker.address().unwrap().as_bytes()).wait().unwrap();
            // The worker's end would end the link too, so it goes on until this process is killed.
            until(&[&own, &worker], || false);
        },
        |ours, to_peer, _| {
            let worker = worker_with_id(false);
            to_peer.send(1, worker.address().unwrap().as_bytes()).wait().unwrap();
            until(&[ours, &worker], || has_come(to_peer, 2));
            let theirs = Address::from_bytes(&to_peer.receive_message(2).wait().unwrap()).unwrap();
            // This is the other end of that link, or a new connection if the link has been cleared away.
            let back = worker.connect(theirs).unwrap();
            let sent = back.send_synchronous(1, "").timeout(Duration::from_secs(10)).wait();
            assert!(sent.is_ok() || kind_of(sent) == ErrorKind::PeerLost);
        },
    );
}

#[test]
#[expect(unsafe_code, reason = "forks")]
fn a_forked_child_makes_its_own_context_and_spares_its_parents() {
    with_peer(
        |transport, worker, parent| {
            let address = worker.address().unwrap();
            let receive = worker.receive(9, vec![0; 5]).start().into_owned();
            let awaited = worker.receive(10, vec![0; 5]).start().into_owned();
            // SAFETY: the other threads of this process are idle, and the child ends with `_exit`.
            let child = unsafe { libc::fork() };
            if child == 0 {
                let refused = parent.send(2, "from the wrong process").wait().is_err()
                    && awaited.wait().is_err_and(|failed| failed.kind() == ErrorKind::Closed);
                drop((receive, parent, worker));
                let talk =
                    || transport.context(&[]).worker()?.connect(address)?.send_synchronous(9, "child").wait();
                let status = i32::from(!refused || talk().is_err());
                // SAFETY: it only ends the process.
                unsafe { libc::_exit(status) };
            }
            assert_eq!(receive.wait().unwrap().bytes(), b"child");
            let mut status = -1;
            // SAFETY: `status` is a valid place.
            until(&[&worker], || unsafe { libc::waitpid(child, &mut status, libc::WNOHANG) } == child);
            assert_eq!(status, 0);
            echo(&parent);
        },
        |_, to_peer, _| assert_echoes(to_peer, LARGE),
    );
}
