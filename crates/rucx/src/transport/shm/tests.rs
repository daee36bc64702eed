//! A link between two workers of one thread, under random traffic and with its memory scribbled on.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use tokio::runtime::{Builder, Runtime};

use super::{Neighbour, NewLink, Segment, Side};
use crate::model::Dice;
use crate::raw::{EndpointId, Engine, WorkerOptions};
use crate::sys::fork::Descriptor;
use crate::transport::tests::{Collector, Talker};
use crate::transport::{self, LinkId};
use crate::{Config, Context, ErrorKind};

pub(super) struct Party {
    pub engine: Engine,
    pub endpoint: EndpointId,
    pub link: LinkId,
}

/// They share each mapping, so that a word has one address.
pub(super) fn neighbours() -> [Party; 2] {
    static CONTEXT: LazyLock<Context> =
        LazyLock::new(|| Context::with_config(Config::default().with("TLS", "mm").unwrap()).unwrap());
    // It never runs: a test takes the service thread's second looks itself.
    static SERVICE: LazyLock<Runtime> = LazyLock::new(|| Builder::new_current_thread().build().unwrap());
    let _on_service = SERVICE.enter();
    let mut engines = [(); 2].map(|()| Engine::new(&CONTEXT, WorkerOptions::default()).unwrap());
    let doorbells = engines.each_mut().map(|engine| engine.transports().shm.doorbell.clone());
    let ([first, second], (segment, _), sockets) =
        (engines, Segment::create().unwrap(), UnixStream::pair().unwrap());
    let ends =
        [(first, Side::Dialer, sockets.0, &doorbells[1]), (second, Side::Acceptor, sockets.1, &doorbells[0])];
    ends.map(|(mut engine, side, socket, theirs)| {
        socket.set_nonblocking(true).unwrap();
        engine.transports().shm.bells.insert(1, (theirs.bell.clone(), 0));
        let link = NewLink {
            neighbour: Arc::new(Neighbour::new(&segment, side, Descriptor::new(socket))),
            worker: 1,
            bell: Descriptor::new(theirs.file.as_ref().unwrap().as_fd().try_clone_to_owned().unwrap()),
            process: None,
            has_barrier: true,
        };
        let (endpoint, link) = engine.adopt_without_handshake(transport::NewLink::Shm(link));
        Party { engine, endpoint, link }
    })
}

#[test]
fn records_arrive_whole_and_in_order_as_the_ring_grows_wraps_and_shrinks() {
    for seed in 0..40 {
        let (mut dice, mut parties) = (Dice::seeded(seed), neighbours());
        let mut talkers = [(); 2].map(|()| Talker::new(&mut dice));
        parties[0].engine.transports().shm.permits.0 = 0;
        for _ in 0..3000 {
            let side = dice.below(2);
            let (link, transports) = (parties[side].link, parties[side].engine.transports());
            match dice.below(200) {
                0 => (0..2).for_each(|_| transports.shm.tidy()),
                1 => transports.prepare_to_sleep(&mut talkers[side].heard),
                _ => talkers[side].act(transports, link, &mut dice),
            }
        }
        Talker::compare(talkers, parties.each_mut().map(|party| party.engine.transports()));
    }
}

#[test]
fn whatever_a_neighbour_writes_to_the_shared_memory_at_worst_breaks_the_link() {
    for seed in 0..100 {
        let (mut dice, mut parties) = (Dice::seeded(seed), neighbours());
        let mut talkers = [(); 2].map(|()| Talker::new(&mut dice));
        for _ in 0..600 {
            let side = dice.below(2);
            let (link, transports) = (parties[side].link, parties[side].engine.transports());
            match dice.below(50) {
                0 => transports.shm.tidy(),
                1 => transports.prepare_to_sleep(&mut Collector::default()),
                2..8 => {
                    // Headers keep their numbers, since a reader would otherwise not look at them.
                    let half = &transports.shm.links[0].writer.half;
                    let word = half.word(dice.up_to(8 << 10) & !dice.pick(&[7, 31, 63, 127]));
                    word.store(word.load(Relaxed) ^ dice.word() >> dice.pick(&[0, 32, 48, 56]), Relaxed);
                }
                _ => talkers[side].act(transports, link, &mut dice),
            }
        }
        assert!(
            talkers
                .iter()
                .flat_map(|talker| &talker.heard.end)
                .all(|error| error.kind() == ErrorKind::Protocol)
        );
    }
}
