//! What one process maps of another's GPU memory, and for how long. Those in `with_double` count the driver's calls.

use std::time::{Duration, Instant};

use rucx::{Access, GpuBuffer};

use crate::harness::{AS_DESCRIPTOR, Line, SEGMENT, in_two_processes, pattern};
use crate::rig::{DIRECT, Kind, LARGE, Peer, over};

/// The first process sends `from`, and then the second gets it and puts other bytes in its place.
fn send_get_and_put(peer: &mut Peer<'_>, from: &GpuBuffer) {
    let (_region, key) = peer.share(from, Access::ReadWrite);
    if peer.is_first {
        peer.other.send(1, from).wait().unwrap();
    } else {
        peer.check(&peer.worker.receive(1, peer.blank(Kind::Device, from.len())).wait().unwrap().buffer, 1);
        peer.check(&peer.other.get(&key, 0, peer.blank(Kind::Device, from.len())).wait().unwrap().buffer, 1);
        peer.other.put(&key, 0, peer.filled(Kind::Device, from.len(), 2)).wait().unwrap();
        peer.other.flush().wait().unwrap();
    }
    peer.meet();
    peer.check(from, if peer.is_first { 2 } else { 1 });
}

#[test]
fn mapped_memory_is_copied_directly_across_its_segments() {
    in_two_processes(|line| {
        over(&DIRECT, line, |peer| {
            let buffer = peer.filled(Kind::Mapped, 2 * LARGE, 1);
            send_get_and_put(peer, &buffer);
            let counters = peer.worker.counters();
            let direct = if peer.is_first { 0 } else { 2 * LARGE as u64 };
            assert_eq!((counters.direct.bytes_sent, counters.fallbacks), (direct, 0));
        })
    });
}

#[test]
fn a_segment_that_is_mapped_in_anothers_place_is_not_taken_for_that() {
    in_two_processes(|line| {
        over(&DIRECT, line, |peer| {
            let mapped = peer.cuda.map(3 * SEGMENT, AS_DESCRIPTOR);
            for round in 0..3 {
                if peer.is_first {
                    mapped.replace_segment(round.into());
                    peer.cuda.write(mapped.address, &pattern(3 * SEGMENT, round));
                    peer.other.send(1, peer.vouch(mapped.address, 3 * SEGMENT)).wait().unwrap();
                } else {
                    let room = peer.blank(Kind::Device, 3 * SEGMENT);
                    peer.check(&peer.worker.receive(1, room).wait().unwrap().buffer, round);
                }
            }
            assert_eq!(peer.worker.counters().fallbacks, 0);
        })
    });
}

#[test]
fn an_access_that_begins_before_the_connection_is_direct_too() {
    in_two_processes(|line| {
        over(&DIRECT, line, |peer| {
            let (_region, key) = peer.share(&peer.filled(Kind::Device, LARGE, 1), Access::ReadOnly);
            let address =
                rucx::Address::from_bytes(&peer.swap(peer.worker.address().unwrap().as_bytes())).unwrap();
            if peer.is_first {
                let (worker, room) =
                    (peer.worker.context().worker().unwrap(), peer.blank(Kind::Device, LARGE));
                peer.check(&worker.connect(address).unwrap().get(&key, 0, room).wait().unwrap().buffer, 1);
                assert_eq!(worker.counters().direct.bytes_received, LARGE as u64);
            }
            peer.meet();
        })
    });
}

/// Puts this process in a network namespace of its own, whose only interface leads to the other's.
fn enter_container(line: &mut Line) {
    let ip = |command: &str| {
        assert!(
            std::process::Command::new("ip").args(command.split(' ')).status().unwrap().success(),
            "ip {command}"
        )
    };
    assert_eq!(
        unsafe { libc::unshare(libc::CLONE_NEWNET) },
        0,
        "this test needs the right to make namespaces"
    );
    let other = line.swap(&rustix::thread::gettid().as_raw_nonzero().get().to_ne_bytes(), || ());
    if line.is_first {
        let other = i32::from_ne_bytes(other.try_into().unwrap());
        ip(&format!("link add cable type veth peer name cable netns {other}"));
    }
    line.meet();
    ip(&format!("address add 10.0.0.{}/24 dev cable", 1 + u8::from(line.is_first)));
    ip("link set cable up");
    while !std::process::Command::new("ip")
        .args(["link", "show", "cable"])
        .output()
        .is_ok_and(|output| String::from_utf8_lossy(&output.stdout).contains("state UP"))
    {
        std::thread::sleep(Duration::from_millis(20));
    }
    line.meet();
}

mod with_double {
    use super::*;
    use crate::harness::{ALREADY_MAPPED, AS_FABRIC, Double, MAP_FAILED, OUT_OF_MEMORY};
    use crate::rig::{SHM, stop};

    const OPEN: &str = "cuIpcOpenMemHandle_v2";

    /// How much each count grows while `body` runs.
    fn growth<const N: usize>(double: Double, counts: [&str; N], body: impl FnOnce()) -> [usize; N] {
        let before = counts.map(|what| double.count(what));
        body();
        std::array::from_fn(|index| double.count(counts[index]) - before[index])
    }

    #[test]
    fn peers_make_one_copy_and_open_an_allocation_once() {
        in_two_processes(|line| {
            over(&DIRECT, line, |peer| {
                let double = peer.cuda.double().unwrap();
                let mut buffer = peer.filled(Kind::Device, LARGE, peer.is_first.into());
                if peer.is_first {
                    let grown = growth(double, ["bytes copied on GPU", "cuIpcGetMemHandle"], || {
                        let sends = [(); 3].map(|()| peer.other.send(1, buffer.clone()).start().into_owned());
                        peer.worker.progress();
                        // The receiver needs no help.
                        peer.meet_idly();
                        sends.into_iter().for_each(|send| _ = send.wait().unwrap());
                    });
                    assert_eq!(grown, [0, 1]);
                    return peer.meet_idly();
                }
                let grown = growth(double, ["cuMemcpyAsync", "bytes copied on GPU", OPEN], || {
                    (0..3).for_each(|_| _ = peer.worker.receive(1, &mut buffer).wait().unwrap());
                });
                peer.meet_idly();
                peer.check(&buffer, 1);
                assert_eq!((grown, double.count("open imports")), ([3, 3 * LARGE, 1], 1));
                peer.meet_idly();
                peer.other.abort();
                assert_eq!(double.count("open imports"), 0);
            })
        });
    }

    #[test]
    fn mapped_memory_is_shared_as_its_creator_has_allowed() {
        in_two_processes(|line| {
            over(&DIRECT, line, |peer| {
                let double = peer.cuda.double().unwrap();
                for (handle_type, imports) in [(AS_DESCRIPTOR, 3), (AS_FABRIC, 3), (0, 0)] {
                    let (mapped, length) = (peer.cuda.map(5 * SEGMENT, handle_type), 2 * SEGMENT);
                    peer.cuda.write(mapped.address + SEGMENT as u64 + 7, &pattern(length, 1));
                    let buffer = peer.vouch(mapped.address + SEGMENT as u64 + 7, length);
                    let counts = ["cuMemImportFromShareableHandle", "bytes copied on GPU"];
                    let grown = growth(double, counts, || send_get_and_put(peer, &buffer));
                    assert_eq!(grown, if peer.is_first { [0, 0] } else { [imports, imports * length] });
                    peer.meet();
                    assert_eq!((double.count("open imports"), peer.worker.counters().fallbacks), (0, 0));
                }
            })
        });
    }

    #[test]
    fn a_region_for_each_layer_is_opened_once_and_closed_before_it_is_freed() {
        const LAYERS: usize = 200;
        in_two_processes(|line| {
            over(&DIRECT, line, |peer| {
                let (double, room) = (peer.cuda.double().unwrap(), peer.blank(Kind::Device, 100));
                let share =
                    |layer| peer.share(&peer.filled(Kind::Device, 100, layer as u8), Access::ReadOnly);
                let (regions, keys): (Vec<_>, Vec<_>) = (0..LAYERS).map(share).unzip();
                let grown = growth(double, [OPEN, "cuIpcCloseMemHandle"], || {
                    for (layer, key) in keys.iter().enumerate().cycle().take(3 * LAYERS) {
                        peer.check(&peer.other.get(key, 0, room.clone()).wait().unwrap().buffer, layer as u8);
                    }
                });
                assert_eq!(grown, [LAYERS, 0]);
                // Neither worker makes progress meanwhile.
                peer.meet_idly();
                drop(regions);
                peer.meet_idly();
                assert_eq!((double.count("open imports"), double.count("freed while open")), (0, 0));
            })
        });
    }

    #[test]
    fn an_allocation_stays_open_until_its_last_region_closes() {
        in_two_processes(|line| {
            over(&[SHM], line, |peer| {
                let (double, memory) = (peer.cuda.double().unwrap(), peer.filled(Kind::Device, 100, 1));
                let [first, second] = [(); 2].map(|()| peer.share(&memory, Access::ReadOnly));
                for (region, key) in [first, second] {
                    peer.check(
                        &peer.other.get(&key, 0, peer.blank(Kind::Device, 100)).wait().unwrap().buffer,
                        1,
                    );
                    assert_eq!((double.count(OPEN), double.count("open imports")), (1, 1));
                    peer.meet();
                    drop(region);
                    peer.meet();
                }
                assert_eq!(double.count("open imports"), 0);
            })
        });
    }

    #[test]
    fn a_messages_memory_is_closed_when_its_idle_owner_frees_it() {
        in_two_processes(|line| {
            over(&DIRECT, line, |peer| {
                let double = peer.cuda.double().unwrap();
                for kind in [Kind::Device, Kind::Mapped] {
                    let (mine, room) = (peer.filled(kind, LARGE, 1), peer.blank(Kind::Device, LARGE));
                    let send = peer.other.send(1, mine.clone()).start();
                    peer.check(&peer.worker.receive(1, room).wait().unwrap().buffer, 1);
                    drop(send.wait().unwrap());
                    assert!(double.count("open imports") > 0);
                    peer.meet();
                    drop(mine);
                    let start = Instant::now();
                    while double.count("open imports") > 0 {
                        assert!(start.elapsed() < Duration::from_secs(20));
                        std::thread::sleep(Duration::from_millis(5));
                    }
                    peer.meet_idly();
                }
            })
        });
    }

    #[test]
    fn a_refusal_is_remembered_only_if_it_would_recur() {
        in_two_processes(|line| {
            over(&[SHM], line, |peer| {
                let double = peer.cuda.double().unwrap();
                for (code, expected) in
                    [(MAP_FAILED, [1, 0]), (ALREADY_MAPPED, [3, 2]), (OUT_OF_MEMORY, [3, 2])]
                {
                    let mine = peer.filled(Kind::Device, LARGE, 1);
                    let ((_region, key), fallbacks) =
                        (peer.share(&mine, Access::ReadOnly), peer.worker.counters().fallbacks);
                    double.fail(OPEN, 0, code);
                    let [opened, copied] = growth(double, [OPEN, "bytes copied on GPU"], || {
                        for _ in 0..2 {
                            let (send, room) = (peer.other.send(1, mine.clone()).start(), || {
                                peer.blank(Kind::Device, LARGE)
                            });
                            peer.check(&peer.worker.receive(1, room()).wait().unwrap().buffer, 1);
                            peer.check(&peer.other.get(&key, 0, room()).wait().unwrap().buffer, 1);
                            send.wait().unwrap();
                            double.mend(OPEN);
                        }
                    });
                    assert_eq!([opened, copied / LARGE], expected);
                    assert!(peer.worker.counters().fallbacks >= fallbacks + 2);
                    peer.meet();
                }
            })
        });
    }

    #[test]
    #[ignore = "needs root, for its network namespaces"]
    fn containers_that_share_only_dev_shm_copy_directly() {
        in_two_processes(|mut line| {
            enter_container(&mut line);
            let mut peer = Peer::connect_on(crate::rig::start(), &mut line, "shm,tcp,cuda", "cable");
            let (double, buffer) = (peer.cuda.double().unwrap(), peer.filled(Kind::Mapped, LARGE, 1));
            let [copied] = growth(double, ["bytes copied on GPU"], || send_get_and_put(&mut peer, &buffer));
            assert_eq!(copied, if peer.is_first { 0 } else { 3 * LARGE });
        });
    }

    /// Each process sees one GPU, as its number 0.
    fn copy_between(gpus: [&str; 2], line: Line, is_direct: bool) {
        unsafe { std::env::set_var("CUDA_VISIBLE_DEVICES", gpus[usize::from(line.is_first)]) };
        over(&DIRECT, line, |peer| {
            for kind in [Kind::Device, Kind::Mapped] {
                let (double, buffer) = (peer.cuda.double().unwrap(), peer.filled(kind, LARGE, 1));
                let [copied] = growth(double, ["bytes copied on GPU"], || send_get_and_put(peer, &buffer));
                assert_eq!(copied, if is_direct && !peer.is_first { 3 * LARGE } else { 0 });
            }
        })
    }

    #[test]
    fn gpus_that_reach_each_other_copy_directly_though_each_process_sees_only_its_own() {
        in_two_processes(|line| copy_between(["2", "3"], line, true));
    }

    #[test]
    fn gpus_that_do_not_reach_each_other_stage() {
        in_two_processes(|line| copy_between(["1", "2"], line, false));
    }

    #[test]
    fn a_stopped_owner_holds_up_only_its_own_endpoint_and_lets_the_worker_sleep() {
        in_two_processes(|line| {
            over(&[SHM], line, |peer| {
                let (_region, key) = peer.share(&peer.filled(Kind::Device, LARGE, 1), Access::ReadOnly);
                let other = peer.other_process();
                if peer.is_first {
                    stop(other);
                    let start = || peer.other.get(&key, 0, peer.blank(Kind::Device, LARGE)).start();
                    let (mut cancelled, get, mut turns) = (start(), start(), 0);
                    let began = Instant::now();
                    while began.elapsed() < Duration::from_millis(400) {
                        peer.worker.wait_timeout(Duration::from_millis(100));
                        peer.worker.progress();
                        turns += usize::from(began.elapsed() > Duration::from_millis(200));
                    }
                    let own = peer.blank(Kind::Device, LARGE);
                    crate::buffers::pass(peer.worker.context(), &peer.filled(Kind::Device, LARGE, 2), &own)
                        .unwrap();
                    let (is_cancelled, is_finished) = (cancelled.cancel(), get.is_finished());
                    unsafe { libc::kill(other, libc::SIGCONT) };
                    assert!(is_cancelled && !is_finished && turns < 500, "{turns}");
                    peer.check(&get.wait().unwrap().buffer, 1);
                }
                peer.meet();
            })
        });
    }

    #[test]
    fn a_region_closes_while_an_idle_importer_is_stopped() {
        in_two_processes(|line| {
            over(&DIRECT, line, |peer| {
                let (region, key) = peer.share(&peer.filled(Kind::Device, 100, 1), Access::ReadWrite);
                peer.other.put(&key, 0, peer.filled(Kind::Device, 100, 1)).wait().unwrap();
                let other = peer.other_process();
                if peer.is_first {
                    stop(other);
                    drop(region);
                    unsafe { libc::kill(other, libc::SIGCONT) };
                    peer.meet();
                } else {
                    peer.meet();
                    let get = peer.other.get(&key, 0, peer.blank(Kind::Device, 100)).wait();
                    assert_eq!(get.unwrap_err().kind(), rucx::ErrorKind::AccessDenied);
                }
            })
        });
    }
}
