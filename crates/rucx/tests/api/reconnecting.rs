//! Workers that connect by address again, after so many other peers that they have forgotten each other.

use rucx::{Endpoint, Worker};

use crate::rig::*;

/// More than a worker remembers.
const PASSERS: usize = 1100;

fn serve_passers(transport: &Transport, worker: &Worker) {
    let context = transport.context(&[]);
    for _ in 0..PASSERS {
        let passer = context.worker().unwrap();
        let endpoint = passer.connect(worker.address().unwrap()).unwrap();
        endpoint.send(1, b"").detach().unwrap();
        worker.receive(1, &mut []).wait().unwrap();
    }
}

fn connect(from: &Worker, to: &Worker) -> Endpoint {
    from.connect(to.address().unwrap()).unwrap()
}

fn expect_stream(from: &Endpoint, to: &Endpoint, seed: u64) {
    from.write(pattern(64, seed)).detach().unwrap();
    let mut bytes = [0; 64];
    to.read_exact(&mut bytes).wait().unwrap();
    assert_eq!(bytes[..], pattern(64, seed));
}

/// Makes two connections, either from both sides at once or `first` well ahead, and uses and closes them.
fn talk(first: &Worker, second: &Worker, at_once: bool) {
    let early = [connect(first, second), connect(first, second)];
    for endpoint in early.iter().filter(|_| !at_once) {
        endpoint.send(2, b"").detach().unwrap();
        second.receive(2, &mut []).wait().unwrap();
    }
    let late = [connect(second, first), connect(second, first)];
    for (seed, (early, late)) in (0..).zip(early.into_iter().zip(late)) {
        expect_stream(&early, &late, seed);
        expect_stream(&late, &early, seed + 2);
        let closes = [early.close().start(), late.close().start()];
        closes.into_iter().for_each(|close| close.wait().unwrap());
    }
}

#[test]
fn streams_pair_up_again_however_many_peers_came_between() {
    each_transport(|transport| {
        // Over RDMA each of the passers would need queues of its own, and the numbering is the same.
        if !["shm", "tcp"].contains(&transport.name) {
            return;
        }
        let [a, b] = [(); 2].map(|()| transport.context(&[]).worker().unwrap());
        talk(&a, &b, true);
        for (forgetful, first, second, at_once) in [
            (&[&a][..], &a, &b, false),
            (&[&a], &b, &a, false),
            (&[&b], &a, &b, true),
            (&[&a, &b], &a, &b, true),
        ] {
            forgetful.iter().for_each(|worker| serve_passers(transport, worker));
            talk(first, second, at_once);
            talk(second, first, true);
        }
    });
}
