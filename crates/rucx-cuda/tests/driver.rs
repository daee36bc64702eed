//! The wrappers against whichever driver the harness loads. Those in `with_double` need its controls.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks)]

#[path = "../../../tests/gpu/harness.rs"]
mod harness;

use harness::{AS_DESCRIPTOR, Cuda, SEGMENT, alone, pattern};
use rucx_cuda::{Context, Driver, Kind, Memory, Pool, Stream};

/// An application with a current context, and our hold on that context.
fn start() -> (Cuda, &'static Driver, Context) {
    let cuda = Cuda::start();
    cuda.use_primary_context(0);
    let driver = Driver::attach("libcuda.so.1".as_ref()).unwrap();
    (cuda, driver, Context::primary(driver, 0).unwrap())
}

fn wait(stream: &mut Stream) -> rucx_cuda::Result<()> {
    std::iter::repeat_with(|| stream.poll()).flatten().next().unwrap()
}

#[test]
fn attaching_neither_loads_nor_starts_the_driver() {
    alone(|| {
        assert!(Driver::attach("libcuda.so.1".as_ref()).is_err() && !harness::driver_is_loaded());
        let cuda = Cuda::load();
        let driver = Driver::attach("libcuda.so.1".as_ref()).unwrap();
        assert!(driver.locate(&raw const cuda as u64).is_none());
        assert!(driver.gpus().is_err(), "the driver must not have been started");
    });
}

#[test]
fn a_driver_without_gpus_is_reported_in_its_own_words() {
    alone(|| {
        unsafe { std::env::set_var("CUDA_VISIBLE_DEVICES", "") };
        Cuda::load();
        let error = Driver::load().err().unwrap().to_string();
        assert!(error.contains("CUDA driver") && error.contains("CUDA_ERROR_NO_DEVICE"), "{error}");
    });
}

#[test]
fn gpus_are_listed() {
    alone(|| {
        let cuda = Cuda::load();
        let gpus = Driver::load().unwrap().gpus().unwrap();
        assert_eq!(gpus.len() as u32, cuda.gpus());
        assert!(gpus.iter().all(|gpu| !gpu.name.is_empty() && gpu.bus.contains(':') && gpu.memory > 1 << 30));
    });
}

#[test]
fn pointers_are_classified_without_a_current_context() {
    alone(|| {
        let (cuda, driver, context) = start();
        let (device, managed) = (cuda.allocate(1000), cuda.allocate_managed(1000));
        let (pooled, pinned) = (cuda.allocate_pooled(1000), cuda.allocate_pinned(1000));
        cuda.pop_context();
        let inside = driver.locate(device + 999).unwrap();
        assert_eq!(
            (inside.kind, inside.ordinal, inside.base, inside.length),
            (Kind::Device, 0, device, 1000)
        );
        assert_eq!(driver.locate(managed).unwrap().kind, Kind::Managed);
        assert_eq!(driver.locate(pooled).unwrap().kind, Kind::Device);
        assert!([device, managed, pooled].iter().all(|&at| context.owns(&driver.locate(at).unwrap())));
        assert!(driver.locate(pinned).is_none() && driver.locate(&raw const inside as u64).is_none());
        assert!(context.is_alive() && !harness::cpu_can_read(device));
    });
}

#[test]
fn copies_use_the_buffers_context_on_any_thread_and_restore_the_callers() {
    alone(|| {
        let (cuda, driver, primary) = start();
        cuda.create_context(cuda.gpus() - 1);
        let (from, to) = (cuda.allocate(4096), cuda.allocate(4096));
        cuda.write(from, &pattern(4096, 1));
        let allocation = driver.locate(from).unwrap();
        assert!(!primary.owns(&allocation));
        let relay = || {
            let callers = cuda.use_primary_context(0);
            let context = Context::owning(driver, &allocation).unwrap();
            let chunk = Pool::new(&context, 1, 4096).unwrap().take().unwrap();
            let mut stream = Stream::new(&context).unwrap();
            unsafe { stream.submit(&[(chunk.address(), from, 4096)]).unwrap() };
            unsafe {
                stream.submit(&[(to, chunk.address(), 96), (to + 96, chunk.address() + 96, 4000)]).unwrap()
            };
            (0..2).for_each(|_| wait(&mut stream).unwrap());
            drop((stream, chunk, context));
            assert_eq!(cuda.current_context(), callers);
        };
        std::thread::scope(|scope| _ = scope.spawn(relay));
        assert!(cuda.read(to, 4096) == pattern(4096, 1));
    });
}

#[test]
fn a_pool_hands_out_each_chunk_once() {
    alone(|| {
        let mut pool = Pool::new(&start().2, 64, 100).unwrap();
        let mut chunks: Vec<_> = std::iter::from_fn(|| pool.take()).collect();
        assert_eq!((chunks.len(), pool.available()), (64, 0));
        assert!(chunks.windows(2).all(|pair| pair[0].address() + 100 == pair[1].address()));
        let freed = chunks.remove(17).address();
        assert_eq!(pool.take().unwrap().address(), freed);
    });
}

#[test]
fn memory_starts_zeroed_and_keeps_what_is_written() {
    alone(|| {
        let (_, _, context) = start();
        for kind in [Kind::Device, Kind::Managed] {
            let (memory, mut bytes) = (Memory::new(&context, kind, 6).unwrap(), [9; 6]);
            memory.write(2, b"abc").unwrap();
            memory.read(0, &mut bytes).unwrap();
            assert_eq!(&bytes, b"\0\0abc\0");
        }
        let error = Memory::new(&context, Kind::Device, 1 << 45).err().unwrap();
        assert!(error.is_out_of_memory());
        assert_eq!(
            error.to_string(),
            "CUDA call cuMemAlloc failed: out of memory (CUDA_ERROR_OUT_OF_MEMORY)"
        );
    });
}

#[test]
fn wrappers_survive_a_reset_of_their_context() {
    alone(|| {
        let (cuda, _, context) = start();
        let memory = Memory::new(&context, Kind::Device, 8).unwrap();
        let others = (Stream::new(&context).unwrap(), Pool::new(&context, 1, 8).unwrap());
        cuda.reset_primary_context(0);
        cuda.use_primary_context(0);
        cuda.allocate_pinned(1);
        assert!(!context.is_alive());
        assert!(memory.write(0, b"x").unwrap_err().to_string().contains("destroyed or reset"));
        drop((memory, others, context));
    });
}

#[test]
fn only_plain_and_exportable_mapped_memory_has_segments() {
    alone(|| {
        let (cuda, driver, _) = start();
        let (plain, shared, private) =
            (cuda.allocate(64), cuda.map(2 * SEGMENT, AS_DESCRIPTOR), cuda.map(SEGMENT, 0));
        let extent = |address| driver.segment(address).map(|segment| (segment.base, segment.length));
        let second = shared.address + SEGMENT as u64;
        assert_eq!([plain + 5, second + 5].map(extent), [Some((plain, 64)), Some((second, SEGMENT))]);
        for address in
            [cuda.allocate_managed(64), cuda.allocate_pooled(64), private.address, second + SEGMENT as u64]
        {
            assert_eq!(extent(address), None);
        }
        let before = driver.segment(second).unwrap().id;
        shared.replace_segment(1);
        assert_ne!(driver.segment(second).unwrap().id, before);
    });
}

mod with_double {
    use std::os::fd::AsFd;

    use rucx_cuda::Handle;

    use super::*;

    #[test]
    fn a_stalled_copy_blocks_nobody_and_ends_later() {
        alone(|| {
            let (cuda, _, context) = start();
            let (double, from, to) = (cuda.double().unwrap(), cuda.allocate(3), cuda.allocate(3));
            cuda.write(from, b"new");
            cuda.write(to, b"old");
            let mut stream = Stream::new(&context).unwrap();
            double.stall(true);
            unsafe { stream.submit(&[(to, from, 3)]).unwrap() };
            std::thread::sleep(std::time::Duration::from_millis(20));
            assert!((0..100).all(|_| stream.poll().is_none()));
            double.stall(false);
            wait(&mut stream).unwrap();
            assert_eq!(cuda.read(to, 3), b"new");
        });
    }

    #[test]
    fn each_failed_call_is_named_and_leaves_nothing_behind() {
        alone(|| {
            let (cuda, _, context) = start();
            let double = cuda.double().unwrap();
            let before = double.count("live objects");
            let with_counter = ["cuMemcpyAsync", "cuStreamWriteValue32_v2", "cuStreamQuery"];
            for call in with_counter.into_iter().chain(["cuEventCreate", "cuEventRecord", "cuEventQuery"]) {
                if !with_counter.contains(&call) {
                    double.fail("cuStreamWriteValue32_v2", 0, harness::NOT_SUPPORTED);
                }
                let mut stream = Stream::new(&context).unwrap();
                let memory = Memory::new(&context, Kind::Device, 2).unwrap();
                double.fail(call, 0, harness::ILLEGAL_ADDRESS);
                let started = unsafe { stream.submit(&[(memory.address(), memory.address() + 1, 1)]) };
                let error = started.and_then(|()| wait(&mut stream)).unwrap_err().to_string();
                let name = call.trim_end_matches("_v2");
                assert!(error.contains(name) && error.contains("illegal memory access"), "{error}");
                double.mend(call);
            }
            assert_eq!(double.count("live objects"), before);
        });
    }

    #[test]
    fn a_mapping_that_fails_at_any_step_leaves_nothing_behind() {
        alone(|| {
            let (cuda, driver, context) = start();
            let (double, mapped) = (cuda.double().unwrap(), cuda.map(SEGMENT, AS_DESCRIPTOR));
            let before = double.count("live objects");
            let exported = context.export(&driver.segment(mapped.address).unwrap()).unwrap();
            let Handle::Descriptor(file) = exported else { panic!("a descriptor was expected") };
            let import = || context.import(&Handle::Descriptor(file.as_fd()), SEGMENT);
            for call in
                ["cuMemImportFromShareableHandle", "cuMemAddressReserve", "cuMemMap", "cuMemSetAccess"]
            {
                double.fail(call, 0, harness::OUT_OF_MEMORY);
                assert!(import().is_err_and(|error| error.to_string().contains(call)));
                double.mend(call);
            }
            cuda.write(mapped.address, b"shared");
            let import = import().unwrap();
            assert_eq!(cuda.read(import.address(), 6), b"shared");
            drop(import);
            assert_eq!(double.count("live objects"), before);
        });
    }
}
