//! What only the double can show: which calls are made, a stalled GPU, and calls that fail.

use rucx::{Access, ErrorKind, GpuBuffer, MemoryKind, Operation, Owned};

use crate::buffers::pass;
use crate::harness::{ILLEGAL_ADDRESS, MAP_FAILED, alone, in_two_processes, pattern};
use crate::rig::{Kind, LARGE, Peer, SHM, TCP, TRANSPORTS, context, over, start};

const HUGE: usize = 96 << 20;

/// Makes progress for long enough that the operation would end if it could. It must not.
fn expect_pending<T: Owned>(peer: &Peer<'_>, operation: &Operation<'_, T>) {
    for _ in 0..20 {
        (0..100).for_each(|_| _ = peer.worker.progress());
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    assert!(!operation.is_finished());
}

#[track_caller]
fn expect_failure<T, E: Into<rucx::Error>>(result: Result<T, E>, call: &str) {
    let error = result.err().expect("a failure").into().to_string();
    assert!(error.contains(call) && error.contains("illegal memory access"), "{error}");
}

/// The process's private memory, which leaves out the double's allocations.
fn private_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

#[test]
fn neighbours_make_one_copy_and_open_an_allocation_once() {
    in_two_processes(|line| {
        over(&[SHM], line, |peer| {
            let (double, mut buffer) =
                (peer.cuda.double().unwrap(), peer.filled(Kind::Device, LARGE, peer.is_first.into()));
            if peer.is_first {
                let sends = [(); 3].map(|()| peer.other.send(1, buffer.clone()).start().into_owned());
                // The receiver needs no help.
                peer.meet_idly();
                sends.into_iter().for_each(|send| _ = send.wait().unwrap());
                return assert_eq!(
                    (double.count("cuMemcpyAsync"), double.count("cuIpcGetMemHandle")),
                    (0, 1)
                );
            }
            (0..3).for_each(|_| _ = peer.worker.receive(1, &mut buffer).wait().unwrap());
            peer.meet_idly();
            peer.check(&buffer, 1);
            let counts = ["cuMemcpyAsync", "bytes copied on GPU", "cuIpcOpenMemHandle_v2"]
                .map(|what| double.count(what));
            assert_eq!(counts, [3, 3 * LARGE, 1]);
            peer.other.abort();
            assert_eq!(double.count("cuIpcCloseMemHandle"), 1);
        })
    });
}

#[test]
fn refused_ipc_falls_back_and_is_not_tried_again() {
    in_two_processes(|line| {
        over(&[SHM], line, |peer| {
            let double = peer.cuda.double().unwrap();
            double.fail("cuIpcOpenMemHandle_v2", 0, MAP_FAILED);
            let mine = peer.filled(Kind::Device, LARGE, 1);
            let (_region, key) = peer.share(&mine, Access::ReadOnly);
            let send = peer.other.send(1, mine).start();
            peer.check(&peer.worker.receive(1, peer.blank(Kind::Device, LARGE)).wait().unwrap().buffer, 1);
            peer.check(&peer.other.get(&key, 0, peer.blank(Kind::Device, LARGE)).wait().unwrap().buffer, 1);
            send.wait().unwrap();
            assert_eq!((double.count("cuIpcOpenMemHandle_v2"), peer.worker.counters().fallbacks), (1, 2));
            peer.meet();
        })
    });
}

#[test]
fn a_stalled_gpu_blocks_no_call_and_ends_no_operation() {
    in_two_processes(|line| {
        over(&TRANSPORTS, line, |peer| {
            let double = peer.cuda.double().unwrap();
            for size in [8, 100_000, LARGE] {
                let buffer = peer.filled(Kind::Managed, size, peer.is_first.into());
                double.stall(true);
                if peer.is_first {
                    let send = peer.other.send(1, buffer).start().into_owned();
                    expect_pending(peer, &send);
                    double.stall(false);
                    send.wait().unwrap();
                    peer.other.send(2, "host").wait().unwrap();
                } else {
                    let receive = peer.worker.receive(1, buffer).start();
                    peer.worker.receive_message(2).wait().unwrap();
                    expect_pending(peer, &receive);
                    double.stall(false);
                    peer.check(&receive.wait().unwrap().buffer, 1);
                }
                peer.meet();
            }
        })
    });
}

#[test]
fn a_failed_endpoint_gives_a_buffer_back_only_once_the_gpu_has() {
    in_two_processes(|line| {
        over(&[TCP], line, |peer| {
            let (double, buffer) = (peer.cuda.double().unwrap(), peer.blank(Kind::Device, 100));
            double.stall(true);
            let send = peer.other.send(1, buffer).start().into_owned();
            peer.meet_idly();
            peer.other.abort();
            expect_pending(peer, &send);
            double.stall(false);
            assert_eq!(send.wait().unwrap_err().kind(), ErrorKind::Cancelled);
        })
    });
}

#[test]
fn staging_stays_bounded_while_a_huge_message_meets_a_stalled_gpu() {
    in_two_processes(|line| {
        over(&TRANSPORTS[1..], line, |peer| {
            let (double, context) = (peer.cuda.double().unwrap(), peer.worker.context());
            let buffer = GpuBuffer::new(context, 0, MemoryKind::Cuda, HUGE).unwrap();
            let (before, tail) = (private_bytes(), buffer.slice(HUGE - 1000..).unwrap());
            if peer.is_first {
                tail.write(0, &pattern(1000, 1)).unwrap();
                peer.other.send(1, buffer).wait().unwrap();
            } else {
                double.stall(true);
                let receive = peer.worker.receive(1, buffer).start();
                while private_bytes() < before + (2 << 20) && double.count("cuMemcpyAsync") < 32 {
                    peer.worker.progress();
                }
                (0..10).for_each(|_| expect_pending(peer, &receive));
                assert!(private_bytes() < before + (24 << 20));
                double.stall(false);
                receive.wait().unwrap();
                peer.check(&tail, 1);
            }
            assert!(double.count("pinned bytes") <= (16 << 20) + 8);
        })
    });
}

#[test]
fn copies_overlap_the_transfer() {
    in_two_processes(|line| {
        over(&[TCP], line, |peer| {
            let (double, buffer) = (peer.cuda.double().unwrap(), peer.blank(Kind::Device, LARGE));
            if peer.is_first {
                double.stall(true);
                let send = peer.other.send(1, buffer).start();
                while double.count("cuMemcpyAsync") == 0 {
                    peer.worker.progress();
                }
                assert_eq!(double.count("cuMemcpyAsync"), 4);
                double.stall(false);
                send.wait().unwrap();
            } else {
                peer.worker.receive(1, buffer).wait().unwrap();
            }
            assert_eq!(double.count("cuMemcpyAsync"), LARGE.div_ceil(512 << 10));
        })
    });
}

#[test]
fn a_failed_call_ends_its_own_operation_with_the_drivers_words() {
    in_two_processes(|line| {
        over(&TRANSPORTS[1..], line, |peer| {
            let double = peer.cuda.double().unwrap();
            let cases = [("cuMemcpyAsync", 8, 0), ("cuEventQuery", 100_000, 0), ("cuMemcpyAsync", LARGE, 5)];
            for (call, size, spared) in cases {
                let mut buffer = peer.filled(Kind::Device, size, peer.is_first.into());
                // The first message is never seen, the second cannot land, and the third is sound.
                double.fail(call, spared, ILLEGAL_ADDRESS);
                if peer.is_first {
                    expect_failure(peer.other.send(1, &buffer).wait(), call);
                    double.mend(call);
                    (0..2).for_each(|_| _ = peer.other.send(1, &buffer).wait().unwrap());
                } else {
                    expect_failure(peer.worker.receive(1, &mut buffer).wait(), call);
                    double.mend(call);
                    peer.worker.receive(1, &mut buffer).wait().unwrap();
                    peer.check(&buffer, 1);
                }
                peer.meet();
                assert_eq!(peer.worker.counters().unexpected_messages, 0);
            }
        })
    });
}

#[test]
fn a_failed_gpu_at_either_end_of_an_access_is_reported_to_the_initiator() {
    in_two_processes(|line| {
        over(&TRANSPORTS, line, |peer| {
            let (double, mut buffer) = (peer.cuda.double().unwrap(), peer.blank(Kind::Device, 100_000));
            let (_region, key) = peer.share(&buffer, Access::ReadWrite);
            if peer.is_first {
                double.fail("cuMemcpyAsync", 0, ILLEGAL_ADDRESS);
                expect_failure(peer.other.put(&key, 0, &buffer).wait(), "cuMemcpyAsync");
                expect_failure(peer.other.put_and_notify(&key, 0, &buffer, 1).wait(), "cuMemcpyAsync");
                expect_failure(peer.other.get(&key, 0, &mut buffer).wait(), "cuMemcpyAsync");
            }
            peer.meet();
            if !peer.is_first {
                let failed = |error: rucx::Error| {
                    assert!(error.to_string().contains("target's GPU failed"), "{error}")
                };
                for size in [8, 100_000] {
                    peer.other.put(&key, 0, vec![0; size]).wait().unwrap();
                    failed(peer.other.flush().wait().unwrap_err());
                    failed(peer.other.get(&key, 0, vec![0; size]).wait().unwrap_err());
                }
                assert_eq!(peer.worker.counters().unexpected_messages, 0);
            }
            peer.meet();
            double.mend("cuMemcpyAsync");
        })
    });
}

#[test]
fn the_last_context_frees_all_that_the_library_made() {
    alone(|| {
        let double = start().double().unwrap();
        let before = double.count("live objects");
        let context = context("self,cuda_copy");
        let [from, to] = [0, 1].map(|gpu| GpuBuffer::new(&context, gpu, MemoryKind::Cuda, LARGE).unwrap());
        pass(&context, &from, &to).unwrap();
        drop((from, to, context));
        assert_eq!(double.count("live objects"), before);
    });
}

#[test]
fn a_region_closes_while_a_neighbour_that_reads_it_is_stopped_whose_get_then_fails() {
    in_two_processes(|line| {
        over(&[SHM], line, |peer| {
            let (double, buffer) = (peer.cuda.double().unwrap(), peer.blank(Kind::Device, 100_000));
            let (region, key) = peer.share(&buffer, Access::ReadOnly);
            let other = i32::from_ne_bytes(peer.swap(&std::process::id().to_ne_bytes()).try_into().unwrap());
            if peer.is_first {
                peer.meet_idly();
                unsafe { libc::kill(other, libc::SIGSTOP) };
                drop(region);
                unsafe { libc::kill(other, libc::SIGCONT) };
                peer.meet_idly();
            } else {
                let room = peer.blank(Kind::Device, 100_000);
                double.stall(true);
                let get = peer.other.get(&key, 0, room).start().into_owned();
                expect_pending(peer, &get);
                (0..2).for_each(|_| peer.meet_idly());
                double.stall(false);
                assert_eq!(get.wait().unwrap_err().kind(), ErrorKind::AccessDenied);
            }
        })
    });
}
