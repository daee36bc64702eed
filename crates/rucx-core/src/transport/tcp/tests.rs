//! TCP links for the conformance suite, and the parser under arbitrary input.

use std::io::Write;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use super::Socket;
use crate::ErrorKind;
use crate::connect::TlsConfigs;
use crate::sys::fork::Descriptor;
use crate::testing::link::traffic::Collector;
use crate::testing::model::Dice;
use crate::transport::conformance::Worker;
use crate::transport::{Doorbell, NewLink};

fn link_over(socket: impl Into<OwnedFd>) -> NewLink {
    let socket = socket.into();
    socket2::SockRef::from(&socket).set_nonblocking(true).unwrap();
    let socket = Arc::new(Socket::new(Descriptor::new(socket), Duration::MAX, Arc::default()));
    NewLink::Tcp(super::NewLink { socket, tls: None })
}

pub(crate) fn over_loopback(_: &[Arc<Doorbell>; 2], _: &mut Dice) -> [NewLink; 2] {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let sockets = [TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0];
    sockets.iter().for_each(|socket| socket.set_nodelay(true).unwrap());
    sockets.map(link_over)
}

/// A Unix socket with a small buffer cuts writes short in more places than TCP does.
pub(crate) fn with_short_writes(_: &[Arc<Doorbell>; 2], dice: &mut Dice) -> [NewLink; 2] {
    let sockets = UnixStream::pair().unwrap();
    socket2::SockRef::from(&sockets.0).set_send_buffer_size(dice.up_to(100_000)).unwrap();
    [sockets.0, sockets.1].map(link_over)
}

/// Likewise, within TLS.
pub(crate) fn encrypted(doorbells: &[Arc<Doorbell>; 2], dice: &mut Dice) -> [NewLink; 2] {
    let mut sessions = [true, false].map(|is_dialler| TlsConfigs::default().start(is_dialler).unwrap());
    for from in [0, 1, 0] {
        let mut flight = Vec::new();
        while sessions[from].write_tls(&mut flight).unwrap() > 0 {}
        sessions[1 - from].read_tls(&mut &flight[..]).unwrap();
        sessions[1 - from].process_new_packets().unwrap();
    }
    let mut links = with_short_writes(doorbells, dice);
    for (link, session) in links.iter_mut().zip(sessions) {
        let NewLink::Tcp(link) = link else { unreachable!() };
        link.tls = Some(session);
    }
    links
}

#[test]
fn any_bytes_on_a_socket_give_the_same_records_however_they_are_cut() {
    for seed in 0..60 {
        let mut dice = Dice::seeded(seed);
        let bytes: Vec<u8> =
            (0..3000).map(|_| dice.pick(&[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 5, 0xf0])).collect();
        let [whole, cut] = [bytes.len(), dice.up_to(50)].map(|piece| {
            let (ours, mut theirs) = UnixStream::pair().unwrap();
            let mut worker = Worker::new(Arc::new(Doorbell::new(None).unwrap()), link_over(ours));
            for piece in bytes.chunks(piece) {
                if worker.received.end.is_none() {
                    theirs.write_all(piece).unwrap();
                    worker.poll();
                }
            }
            let Collector { frames, body, end, .. } = worker.received;
            (frames, body, end.map(|error| error.kind()))
        });
        assert!(whole == cut && matches!(whole.2, None | Some(ErrorKind::Protocol)), "seed {seed}");
    }
}
