//! Buffers, contexts and threads, within one process.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rucx::{Access, Context, ErrorKind, GpuBuffer, MemoryKind};

use crate::harness::{Cuda, SEGMENT, alone, driver_is_loaded, pattern};
use crate::rig::{Kind, LARGE, SIZES, buffer, context, start};

/// Sends `from` to `to`, through a worker's connection to itself.
pub fn pass(context: &Context, from: &GpuBuffer, to: &GpuBuffer) -> rucx::Result<()> {
    let worker = context.worker()?;
    let itself = worker.connect(worker.address()?)?;
    let receive = worker.receive(1, to.clone()).start();
    itself.send(1, from).wait()?;
    Ok(receive.wait().map(drop)?)
}

#[test]
fn the_documented_example_runs() {
    const EXAMPLE: &str = include_str!("../../examples/gpu.rs");
    alone(|| {
        assert!(
            include_str!("../../../../docs/gpu.md")
                .contains(&EXAMPLE.split_once("\n\n").unwrap().1.replace("pub(crate) ", ""))
        );
        unsafe { std::env::set_var("RUCX_NET_DEVICES", "lo") };
        Cuda::load();
        crate::example::main().unwrap();
    });
}

#[test]
fn host_traffic_never_loads_the_driver() {
    alone(|| {
        let worker = context("all").worker().unwrap();
        worker.connect(worker.address().unwrap()).unwrap().send(1, "host").wait().unwrap();
        assert_eq!(&*worker.receive_message(1).wait().unwrap(), b"host");
        assert!(!driver_is_loaded());
    });
}

#[test]
fn the_driver_is_noticed_while_other_threads_load_and_unload_libraries() {
    alone(|| {
        let (mut watch, is_over) = (rucx_core::GpuWatch::default(), AtomicBool::new(false));
        assert!(!watch.has_driver() && watch.is_quiet());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for _ in (0..5000).take_while(|_| !is_over.load(Relaxed)) {
                    let other = unsafe { libc::dlopen(c"libresolv.so.2".as_ptr(), libc::RTLD_NOW) };
                    assert!(!other.is_null());
                    unsafe { libc::dlclose(other) };
                }
            });
            assert!((0..20_000).all(|_| !watch.has_driver()) && !driver_is_loaded());
            Cuda::load();
            assert!(!watch.is_quiet() && watch.has_driver() && !watch.is_quiet());
            is_over.store(true, Relaxed);
        });
    });
}

#[test]
fn asking_for_a_gpu_where_there_is_none_names_the_driver() {
    alone(|| {
        unsafe { std::env::set_var("CUDA_VISIBLE_DEVICES", "") };
        let error = GpuBuffer::new(&context("all"), 0, MemoryKind::Cuda, 8).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unsupported && error.to_string().contains("CUDA driver"),
            "{error}"
        );
    });
}

#[test]
fn buffers_are_zeroed_written_read_and_sliced() {
    alone(|| {
        let (cuda, context) = (start(), context("all"));
        for (kind, size) in
            [(MemoryKind::Cuda, 3 * LARGE), (MemoryKind::CudaManaged, 100), (MemoryKind::Cuda, 0)]
        {
            let buffer = GpuBuffer::new(&context, 0, kind, size + 2).unwrap();
            assert_eq!((buffer.kind(), buffer.len()), (kind, size + 2));
            buffer.write(1, &pattern(size, 1)).unwrap();
            assert!(cuda.read(buffer.address(), size + 2) == [&[0][..], &pattern(size, 1), &[0]].concat());
            let region = context.register_gpu(buffer.slice(1..=size).unwrap(), Access::None).unwrap();
            let mut bytes = vec![0; size];
            region.write(0, &pattern(size, 2)).and_then(|()| region.read(0, &mut bytes)).unwrap();
            assert!(bytes == pattern(size, 2) && cuda.read(buffer.address() + 1, size) == bytes);
        }
    });
}

#[test]
fn bad_requests_are_refused() {
    alone(|| {
        let (cuda, context, host) = (start(), context("all"), [0u8; 8]);
        let vouch = |address, length| unsafe { GpuBuffer::from_raw(&context, address, length, ()) };
        let (buffer, mapped) =
            (GpuBuffer::new(&context, 0, MemoryKind::Cuda, 8).unwrap(), cuda.map(SEGMENT, 0));
        for result in [
            vouch(host.as_ptr() as u64, 8).map(drop),
            vouch(cuda.allocate(8), 1 << 45).map(drop),
            vouch(cuda.allocate(8), 9).map(drop),
            vouch(mapped.address, SEGMENT + 1).map(drop),
            vouch(cuda.allocate(8), usize::MAX).map(drop),
            GpuBuffer::new(&context, 0, MemoryKind::Host, 8).map(drop),
            buffer.slice(4..9).map(drop),
            buffer.write(usize::MAX, &host),
            buffer.read(1, &mut [0; 8]),
        ] {
            assert_eq!(result.unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        assert_eq!(
            GpuBuffer::new(&context, 0, MemoryKind::Cuda, 1 << 50).unwrap_err().kind(),
            ErrorKind::Exhausted
        );
        let error = GpuBuffer::new(&context, 99, MemoryKind::Cuda, 8).unwrap_err();
        assert!(error.to_string().contains("CUDA_ERROR_INVALID_DEVICE"), "{error}");
        let error = GpuBuffer::new(&crate::rig::context("^cuda"), 0, MemoryKind::Cuda, 8).unwrap_err();
        assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("TLS"), "{error}");
    });
}

#[test]
fn each_buffer_is_used_in_its_own_context_on_any_thread_and_the_callers_stays_current() {
    alone(|| {
        let (cuda, context) = (start(), context("all"));
        let from = buffer(cuda, &context, Kind::Device, &pattern(LARGE, 1));
        let own = cuda.create_context(cuda.gpus() - 1);
        for size in SIZES {
            let to = buffer(cuda, &context, Kind::Device, &vec![0; size]);
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    pass(&context, &from.slice(..size).unwrap(), &to).unwrap();
                    assert_eq!(cuda.current_context(), 0);
                });
            });
            assert!(cuda.read(to.address(), size) == pattern(size, 1));
            pass(&context, &to, &from).unwrap();
            assert_eq!(cuda.current_context(), own);
        }
    });
}

#[test]
fn threads_share_the_pinned_chunks() {
    alone(|| {
        let (cuda, context) = (start(), context("self,cuda_copy"));
        std::thread::scope(|scope| {
            for seed in 0..6 {
                let context = &context;
                scope.spawn(move || {
                    cuda.use_primary_context(0);
                    let from = buffer(cuda, context, Kind::Device, &pattern(2 * LARGE, seed));
                    let to = buffer(cuda, context, Kind::Device, &vec![0; 2 * LARGE]);
                    pass(context, &from, &to).unwrap();
                    assert!(cuda.read(to.address(), 2 * LARGE) == pattern(2 * LARGE, seed));
                });
            }
        });
    });
}

#[test]
fn stalled_receivers_do_not_starve_other_transfers() {
    alone(|| {
        let (cuda, context) = (start(), context("shm,self,cuda_copy"));
        let (from, sender) =
            (buffer(cuda, &context, Kind::Device, &pattern(LARGE, 1)), context.worker().unwrap());
        let stall = |_| {
            let receiver = context.worker().unwrap();
            let to_receiver = sender.connect(receiver.address().unwrap()).unwrap();
            to_receiver.connected().wait().unwrap();
            to_receiver.send_active(rucx::Envelope::new(1).eager(), from.clone()).detach().unwrap();
            (receiver, to_receiver)
        };
        let stalled: Vec<_> = (0..12).map(stall).collect();
        (0..1000).for_each(|_| _ = sender.progress());
        let to = buffer(cuda, &context, Kind::Device, &vec![0; LARGE]);
        // On a thread of its own, since a blocked one helps its other workers.
        std::thread::scope(|scope| scope.spawn(|| pass(&context, &from, &to)).join()).unwrap().unwrap();
        assert!(cuda.read(to.address(), LARGE) == pattern(LARGE, 1));
        for (receiver, _) in &stalled {
            assert!(receiver.receive_active(1).wait().unwrap().data() == Some(&pattern(LARGE, 1)));
        }
    });
}

#[test]
fn a_worker_reaches_its_own_region_also_with_a_deadline() {
    alone(|| {
        let (cuda, context) = (start(), context("all"));
        let worker = context.worker().unwrap();
        let itself = worker.connect(worker.address().unwrap()).unwrap();
        let [from, memory, mut to] =
            [1, 2, 3].map(|seed| buffer(cuda, &context, Kind::Device, &pattern(LARGE, seed)));
        let region = context.register_gpu(memory, Access::ReadWrite).unwrap();
        let key = region.key();
        itself.put(&key, 0, &from).wait().unwrap();
        itself.flush().wait().unwrap();
        itself.get(&key, 0, &mut to).timeout(Duration::from_secs(100)).wait().unwrap();
        assert!(cuda.read(to.address(), LARGE) == pattern(LARGE, 1));
    });
}

#[test]
fn a_destroyed_context_fails_its_operations_and_no_others() {
    alone(|| {
        let (cuda, context) = (start(), context("all"));
        let from = buffer(cuda, &context, Kind::Device, b"12345678");
        let own = cuda.create_context(0);
        let gone = unsafe { GpuBuffer::from_raw(&context, cuda.allocate(8), 8, ()) }.unwrap();
        cuda.destroy_context(own);
        for result in [pass(&context, &from, &gone), pass(&context, &gone, &from)] {
            assert!(result.unwrap_err().to_string().contains("destroyed or reset"));
        }
        cuda.create_context(0);
        let to = buffer(cuda, &context, Kind::Device, &[0; 8]);
        pass(&context, &from, &to).unwrap();
        assert_eq!(cuda.read(to.address(), 8), b"12345678");
    });
}
