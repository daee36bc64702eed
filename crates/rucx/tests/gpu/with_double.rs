//! What only the double can show: which calls are made, a stalled GPU, and calls that fail.

use rucx::{Access, ErrorKind, GpuBuffer, MemoryKind, Operation, Owned};

use crate::buffers::pass;
use crate::harness::{Cuda, ILLEGAL_ADDRESS, NOT_SUPPORTED, SEGMENT, alone, in_two_processes, pattern};
use crate::rig::{DIRECT, Kind, LARGE, Peer, SHM, STAGED, TCP, TRANSPORTS, context, over, start, stop};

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
            if !peer.is_first {
                return;
            }
            let (double, buffer) = (peer.cuda.double().unwrap(), peer.blank(Kind::Device, 100));
            double.stall(true);
            let send = peer.other.send(1, buffer).start().into_owned();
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
        over(&STAGED, line, |peer| {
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
        over(&STAGED, line, |peer| {
            let double = peer.cuda.double().unwrap();
            let cases = [("cuMemcpyAsync", 8, 0), ("cuStreamQuery", 100_000, 0), ("cuMemcpyAsync", LARGE, 5)];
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
                // After the meeting, the next case's first message may have come.
                assert_eq!(peer.worker.counters().unexpected_messages, 0);
                peer.meet();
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
        over(&DIRECT, line, |peer| {
            let (double, buffer) = (peer.cuda.double().unwrap(), peer.blank(Kind::Device, 100_000));
            let (region, key) = peer.share(&buffer, Access::ReadOnly);
            peer.other.get(&key, 0, peer.blank(Kind::Device, 8)).wait().unwrap();
            let other = peer.other_process();
            if peer.is_first {
                peer.meet_idly();
                stop(other);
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

/// Sends memory of each kind right after a `cuMemcpy` to it has returned, once before rucx has seen it and once after.
fn send_after_a_synchronous_copy(cuda: Cuda) {
    let context = context("self,cuda_copy");
    let (mapped, to) = (cuda.map(SEGMENT, 0), GpuBuffer::new(&context, 0, MemoryKind::Cuda, 100).unwrap());
    let allocators: [&dyn Fn() -> u64; 4] =
        [&|| cuda.allocate(100), &|| cuda.allocate_managed(100), &|| cuda.allocate_pooled(100), &|| {
            mapped.address
        }];
    for allocate in allocators {
        // Each kind meets a context that has no flag yet.
        cuda.create_context(0);
        let address = allocate();
        for seed in [1, 2] {
            cuda.start_write(address, &pattern(100, seed));
            pass(&context, &unsafe { GpuBuffer::from_raw(&context, address, 100, ()) }.unwrap(), &to)
                .unwrap();
            assert_eq!(cuda.read(to.address(), 100), pattern(100, seed));
        }
        cuda.pop_context();
    }
}

#[test]
fn a_copy_that_has_returned_is_complete_in_every_kind_of_memory() {
    alone(|| {
        let cuda = start();
        send_after_a_synchronous_copy(cuda);
        // The three contexts that did not use `cuMemAlloc`, and the primary one, which copies pooled and mapped memory.
        assert_eq!(cuda.double().unwrap().count("cuCtxSetFlags"), 4);
    });
}

#[test]
fn a_driver_without_the_newer_calls_gives_the_same_results() {
    alone(|| {
        let cuda = start();
        let double = cuda.double().unwrap();
        for call in ["cuCtxGetId", "cuCtxSetFlags", "cuStreamWriteValue32_v2", "cuMemcpyBatchAsync"] {
            double.fail(call, 0, NOT_SUPPORTED);
        }
        send_after_a_synchronous_copy(cuda);
        get_many_blocks();
        assert!(double.count("cuEventQuery") > 0 && double.count("cuMemcpyBatchAsync") <= 4);
    });
}

/// Gets 500 blocks from a region of this process's own, in reverse order.
fn get_many_blocks() {
    let context = context("self,cuda");
    let worker = context.worker().unwrap();
    let itself = worker.connect(worker.address().unwrap()).unwrap();
    let [from, to] = [(); 2].map(|()| GpuBuffer::new(&context, 0, MemoryKind::Cuda, 4000).unwrap());
    from.write(0, &pattern(4000, 1)).unwrap();
    let region = context.register_gpu(from, Access::ReadOnly).unwrap();
    let key = region.key();
    for start in (0..4000).step_by(8).rev() {
        itself.get(&key, start, to.slice(start..start + 8).unwrap()).detach().unwrap();
    }
    itself.flush().wait().unwrap();
    let mut bytes = vec![0; 4000];
    to.read(0, &mut bytes).unwrap();
    assert!(bytes == pattern(4000, 1) && worker.counters().direct.bytes_received == 4000);
}

#[test]
fn a_run_of_gets_is_batched() {
    alone(|| {
        let double = start().double().unwrap();
        get_many_blocks();
        assert!(double.count("cuMemcpyAsync") + double.count("cuMemcpyBatchAsync") < 100);
    });
}

#[test]
fn a_fence_orders_puts_that_take_different_streams() {
    in_two_processes(|line| {
        over(&[SHM], line, |peer| {
            let (double, memory) = (peer.cuda.double().unwrap(), peer.blank(Kind::Device, 800));
            let (_region, key) = peer.share(&memory, Access::ReadWrite);
            peer.other.get(&key, 0, peer.blank(Kind::Device, 8)).wait().unwrap();
            let rounds = [1, 2].map(|seed| peer.filled(Kind::Device, 800, seed));
            double.stall(true);
            for data in &rounds {
                for start in (0..800).step_by(8) {
                    peer.other.put(&key, start, data.slice(start..start + 8).unwrap()).detach().unwrap();
                }
                peer.worker.fence();
            }
            peer.worker.progress();
            assert_eq!((double.count("most busy streams"), double.count("bytes copied on GPU")), (4, 808));
            double.stall(false);
            peer.other.flush().wait().unwrap();
            peer.meet();
            peer.check(&memory, 2);
        })
    });
}

#[test]
fn a_thread_without_a_context_allocates_on_the_gpu_that_the_application_uses() {
    alone(|| {
        let (cuda, context) =
            (Cuda::start(), rucx_core::Context::with_config(rucx::Config::default()).unwrap());
        let allocate = || {
            let allocate = || rucx_core::GpuRun::allocate(&context, None, MemoryKind::Cuda, 8).unwrap();
            let (run, _owner) = std::thread::scope(|scope| scope.spawn(allocate).join().unwrap());
            cuda.gpu_of(run.address())
        };
        cuda.use_primary_context(2);
        assert_eq!(allocate(), 2);
        cuda.create_context(3);
        rucx_core::GpuRun::stated(&context, cuda.allocate(8), 8).unwrap();
        assert_eq!(allocate(), 3);
    });
}
