//! Over the RDMA devices of `scripts/rdma-vm`, which can register the double's memory only if it lets them.

use rucx::Access;

use crate::harness::in_two_processes;
use crate::rig::{Kind, Peer, over};

const SIZE: usize = 600_000;

/// Moves a message, a put and a get. Returns how many copies this process's GPU made, and its direct bytes.
fn exercise(peer: &mut Peer<'_>, kinds: [Kind; 2], size: usize) -> (usize, u64) {
    let (double, kind) = (peer.cuda.double().unwrap(), kinds[usize::from(peer.is_first)]);
    let direct = |peer: &Peer<'_>| {
        peer.worker.counters().direct.bytes_sent + peer.worker.counters().direct.bytes_received
    };
    let before = (double.count("cuMemcpyAsync"), direct(peer));
    let (memory, mut room) = (peer.blank(kind, size), peer.blank(kind, size));
    let (_region, key) = peer.share(&memory, Access::ReadWrite);
    if peer.is_first {
        peer.other.send(1, peer.filled(kind, size, 1)).wait().unwrap();
        peer.other.put(&key, 0, peer.filled(kind, size, 2)).wait().unwrap();
        peer.other.flush().wait().unwrap();
        peer.other.get(&key, 0, &mut room).wait().unwrap();
        peer.check(&room, 2);
        peer.meet();
    } else {
        peer.worker.receive(1, &mut room).wait().unwrap();
        peer.check(&room, 1);
        peer.meet();
        peer.check(&memory, 2);
    }
    (double.count("cuMemcpyAsync") - before.0, direct(peer) - before.1)
}

#[test]
#[ignore = "needs RDMA devices; tests/rdma/run runs it"]
fn memory_that_a_device_cannot_register_is_staged() {
    in_two_processes(|line| {
        over(&["rc,cuda_copy", "ud,cuda_copy"], line, |peer| {
            for size in [8, SIZE] {
                let (copies, direct) = exercise(peer, [Kind::Device; 2], size);
                assert!(copies >= 3 && direct == 0);
            }
        })
    });
}

#[test]
#[ignore = "needs RDMA devices; tests/rdma/run runs it"]
fn memory_that_a_device_can_register_is_not_copied() {
    in_two_processes(|line| {
        over(&["rc,cuda_copy"], line, |peer| {
            peer.cuda.double().unwrap().offer_peer_memory();
            for kinds in [[Kind::Device; 2], [Kind::Host, Kind::Device], [Kind::Device, Kind::Host]] {
                assert_eq!(exercise(peer, kinds, SIZE), (0, 2 * SIZE as u64 * u64::from(peer.is_first)));
            }
            for (kind, size) in [(Kind::Managed, SIZE), (Kind::Device, 8)] {
                assert!(exercise(peer, [kind; 2], size).0 >= 3);
            }
        })
    });
}
