//! Over the RDMA devices of `scripts/rdma-vm`, which can register the double's memory only if it lets them.
//! `tests/rdma/fabric/cards.c` must be preloaded.

use rucx::Access;

use crate::harness::{Cuda, Line, in_two_processes};
use crate::rig::{Kind, Peer, over, start};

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
            // The devices refuse the DMA-BUF, and take the address.
            peer.cuda.double().unwrap().offer_dma_buf();
            assert_eq!(exercise(peer, [Kind::Device; 2], SIZE).0, 0);
            for (kind, size) in [(Kind::Managed, SIZE), (Kind::Device, 8)] {
                assert!(exercise(peer, [kind; 2], size).0 >= 3);
            }
        })
    });
}

/// Each process has a device near each of the first two GPUs, and those take DMA-BUFs.
fn connect_near_gpus<'a>(cuda: Cuda, line: &'a mut Line, tls: &'static str) -> Peer<'a> {
    unsafe { std::env::set_var("CARDS", "rxe0=gpu0,rxe1=gpu0,rxe2=gpu1,rxe3=gpu1") };
    cuda.double().unwrap().offer_dma_buf();
    let devices = if line.is_first { "rxe0:1,rxe2:1" } else { "rxe1:1,rxe3:1" };
    Peer::connect_on(cuda, line, tls, devices)
}

fn packets_received(device: &str) -> usize {
    let path = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/rcvd_pkts");
    std::fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

#[test]
#[ignore = "needs RDMA devices; tests/rdma/run runs it"]
fn a_dma_buf_needs_no_kernel_module_and_covers_mapped_memory() {
    in_two_processes(|mut line| {
        let mut peer = connect_near_gpus(start(), &mut line, "rc,cuda_copy");
        for (kind, size) in [(Kind::Device, SIZE), (Kind::Mapped, crate::harness::SEGMENT + 5)] {
            let direct = 2 * size as u64 * u64::from(peer.is_first);
            assert_eq!(exercise(&mut peer, [kind; 2], size), (0, direct));
        }
        peer.meet();
    });
}

#[test]
#[ignore = "needs RDMA devices; tests/rdma/run runs it"]
fn a_short_access_takes_no_other_off_the_devices() {
    in_two_processes(|mut line| {
        let mut peer = connect_near_gpus(start(), &mut line, "rc,cuda_copy");
        let (memory, outside) =
            (peer.filled(Kind::Device, 9000, peer.is_first.into()), peer.filled(Kind::Device, 8, 1));
        let (_region, key) = peer.share(&memory, Access::ReadWrite);
        if peer.is_first {
            let put = |range: std::ops::Range<usize>| {
                peer.other.put(&key, range.start, memory.slice(range).unwrap())
            };
            let direct = || peer.worker.counters().direct.bytes_sent;
            // Only the second is in no region, and goes as frames.
            put(8..9).detach().unwrap();
            peer.other.put(&key, 0, outside.clone()).detach().unwrap();
            [9..9, 9..200, 200..5000].into_iter().for_each(|range| put(range).detach().unwrap());
            assert_eq!(direct(), 4992);
            // Behind a fence, an access waits for those frames.
            peer.worker.fence();
            put(5000..9000).detach().unwrap();
            peer.other.flush().wait().unwrap();
            assert_eq!(direct(), 4992);
        }
        peer.meet();
        peer.check(&memory, 1);
    });
}

#[test]
#[ignore = "needs RDMA devices; tests/rdma/run runs it"]
fn a_process_connects_through_the_port_nearest_to_its_gpu() {
    in_two_processes(|mut line| {
        let cuda = Cuda::start();
        // Neither has given rucx a buffer yet.
        cuda.use_primary_context(line.is_first.into());
        let mut peer = connect_near_gpus(cuda, &mut line, "rc,cuda_copy");
        assert_eq!(peer.other.paths()[0].device, if peer.is_first { "rxe2:1" } else { "rxe1:1" });
        peer.meet();
    });
}

#[test]
#[ignore = "needs RDMA devices; tests/rdma/run runs it"]
fn each_gpu_of_a_process_uses_the_port_nearest_to_it() {
    in_two_processes(|mut line| {
        let mut peer = connect_near_gpus(start(), &mut line, "rc,cuda_copy");
        let (_region, key) = peer.share(&peer.filled(Kind::Device, 400_000, 1), Access::ReadOnly);
        for (gpu, near, far) in
            [(1, "rxe2", "rxe0"), (0, "rxe0", "rxe2")].into_iter().filter(|_| peer.is_first)
        {
            peer.cuda.use_primary_context(gpu);
            let room = peer.blank(Kind::Device, 400_000);
            let _own = peer.worker.context().register_gpu(room.clone(), Access::None).unwrap();
            // The first accesses open the rail.
            let is_near = (0..200).any(|_| {
                peer.cuda.write(room.address(), &[0; 400_000]);
                let before = [near, far].map(packets_received);
                peer.check(&peer.other.get(&key, 0, room.clone()).wait().unwrap().buffer, 1);
                packets_received(near) - before[0] > 90 && packets_received(far) - before[1] < 30
            });
            assert!(is_near, "GPU {gpu}");
        }
        peer.meet();
    });
}

#[test]
#[ignore = "needs RDMA devices; tests/rdma/run runs it"]
fn gpus_of_one_host_copy_directly_beside_rdma() {
    in_two_processes(|mut line| {
        let mut peer = connect_near_gpus(start(), &mut line, "rc,cuda");
        let copied = |peer: &Peer<'_>| peer.cuda.double().unwrap().count("bytes copied on GPU");
        // The first message goes by RDMA, and has its receiver show that it is on this host.
        let is_direct = (0..20).any(|_| {
            let before = copied(&peer);
            exercise(&mut peer, [Kind::Device; 2], SIZE);
            let is_direct = copied(&peer) - before == if peer.is_first { 2 * SIZE } else { SIZE };
            peer.swap(&[is_direct.into()]) == [1] && is_direct
        });
        assert!(is_direct);
    });
}
