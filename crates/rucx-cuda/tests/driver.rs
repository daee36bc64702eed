//! The wrappers against whichever driver the harness loads. Those in `with_double` need its controls.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks)]

#[path = "../../../tests/gpu/harness.rs"]
mod harness;

use harness::{Cuda, Line, alone, in_two_processes, pattern};
use rucx_cuda::{Context, Driver, Export, Imports, Kind, LoadDetector, Memory, Pool, Stream};

/// An application with a current context, and our hold on that context.
fn start() -> (Cuda, &'static Driver, Context) {
    let cuda = Cuda::start();
    cuda.use_primary_context(0);
    let driver = LoadDetector::default().driver().unwrap();
    (cuda, driver, Context::primary(driver, 0).unwrap())
}

fn wait<T>(stream: &mut Stream<T>) -> (T, rucx_cuda::Result<()>) {
    std::iter::repeat_with(|| stream.poll()).flatten().next().unwrap()
}

fn swap_exports(line: &mut Line, mine: Export) -> Export {
    let bytes = line.swap(&unsafe { std::mem::transmute::<Export, [u8; 88]>(mine) }, || ());
    unsafe { std::mem::transmute::<[u8; 88], Export>(bytes.try_into().unwrap()) }
}

#[test]
fn a_watch_never_loads_the_driver_and_notices_when_it_is_loaded() {
    alone(|| {
        let mut watch = LoadDetector::default();
        assert!(watch.driver().is_none() && watch.is_absent());
        for _ in 0..2 {
            let other = unsafe { libc::dlopen(c"libresolv.so.2".as_ptr(), libc::RTLD_NOW) };
            assert!(!other.is_null() && watch.driver().is_none());
            unsafe { libc::dlclose(other) };
            assert!(watch.is_absent() && !harness::driver_is_loaded());
        }
        Cuda::load();
        let driver = watch.driver().unwrap();
        assert!(driver.locate(&raw const watch as u64).is_none());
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
            unsafe { stream.copy(chunk.address(), from, 4096, "out").unwrap() };
            unsafe { stream.copy(to, chunk.address(), 4096, "in").unwrap() };
            for expected in ["out", "in"] {
                assert!(matches!(wait(&mut stream), (cargo, Ok(())) if cargo == expected));
            }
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
        let others = (Stream::<()>::new(&context).unwrap(), Pool::new(&context, 1, 8).unwrap());
        cuda.reset_primary_context(0);
        cuda.use_primary_context(0);
        cuda.allocate_pinned(1);
        assert!(!context.is_alive());
        assert!(memory.write(0, b"x").unwrap_err().to_string().contains("destroyed or reset"));
        drop((memory, others, context));
    });
}

#[test]
fn imports_are_cached_and_follow_a_buffer_that_is_allocated_again() {
    in_two_processes(|mut line| {
        const LENGTH: usize = 4 << 20;
        let (cuda, driver, context) = start();
        let (mut imports, mut stream) = (Imports::new(4), Stream::new(&context).unwrap());
        let copy = cuda.allocate(LENGTH);
        for round in 0..3 {
            let mine = cuda.allocate(LENGTH);
            cuda.write(mine, &pattern(LENGTH, round));
            let theirs =
                swap_exports(&mut line, Export::new(&context, &driver.locate(mine + 5).unwrap()).unwrap());
            let import = imports.open(&context, 1, &theirs).unwrap();
            assert!(std::sync::Arc::ptr_eq(&import, &imports.open(&context, 1, &theirs).unwrap()));
            assert!(
                import.translate(theirs.base + 1, LENGTH).is_none()
                    && import.translate(theirs.base - 1, 1).is_none()
            );
            let from = import.translate(theirs.base, LENGTH).unwrap();
            unsafe { stream.copy(copy, from, LENGTH, import).map_err(|(_, error)| error).unwrap() };
            wait(&mut stream).1.unwrap();
            assert!(cuda.read(copy, LENGTH) == pattern(LENGTH, round));
            line.meet();
            cuda.free(mine);
        }
    });
}

#[test]
fn managed_and_pooled_memory_cannot_be_exported() {
    alone(|| {
        let (cuda, driver, context) = start();
        for address in [cuda.allocate_managed(64), cuda.allocate_pooled(64)] {
            assert!(Export::new(&context, &driver.locate(address).unwrap()).is_err());
        }
    });
}

mod with_double {
    use super::*;

    #[test]
    fn a_stalled_copy_blocks_nobody_and_ends_later() {
        alone(|| {
            let (cuda, _, context) = start();
            let (double, from, to) = (cuda.double().unwrap(), cuda.allocate(3), cuda.allocate(3));
            cuda.write(from, b"new");
            cuda.write(to, b"old");
            let mut stream = Stream::new(&context).unwrap();
            unsafe { stream.copy(to, from, 3, ()).unwrap() };
            assert_eq!(cuda.read(to, 3), b"old");
            double.stall(true);
            assert!((0..100).all(|_| stream.poll().is_none()));
            double.stall(false);
            wait(&mut stream).1.unwrap();
            assert_eq!(cuda.read(to, 3), b"new");
        });
    }

    #[test]
    fn each_failed_call_is_named_and_leaves_nothing_behind() {
        alone(|| {
            let (cuda, _, context) = start();
            let double = cuda.double().unwrap();
            let before = double.count("live objects");
            for call in ["cuEventCreate", "cuMemcpyAsync", "cuEventRecord", "cuEventQuery"] {
                let mut stream = Stream::new(&context).unwrap();
                let memory = Memory::new(&context, Kind::Device, 2).unwrap();
                double.fail(call, 0, harness::ILLEGAL_ADDRESS);
                let started = unsafe { stream.copy(memory.address(), memory.address() + 1, 1, memory) };
                let error = started
                    .map_err(|(_, error)| error)
                    .and_then(|()| wait(&mut stream).1)
                    .unwrap_err()
                    .to_string();
                assert!(error.contains(call) && error.contains("illegal memory access"), "{error}");
                double.mend(call);
            }
            assert_eq!(double.count("live objects"), before);
        });
    }

    #[test]
    fn open_imports_are_bounded_and_closed_with_their_exporter() {
        in_two_processes(|mut line| {
            let (cuda, driver, context) = start();
            let (double, mut imports) = (cuda.double().unwrap(), Imports::new(2));
            for _ in 0..5 {
                let mine = Export::new(&context, &driver.locate(cuda.allocate(64)).unwrap()).unwrap();
                imports.open(&context, 1, &swap_exports(&mut line, mine)).unwrap();
            }
            assert_eq!(double.count("cuIpcCloseMemHandle"), 3);
            imports.forget(1);
            assert_eq!(double.count("cuIpcCloseMemHandle"), 5);
            line.meet();
        });
    }
}
