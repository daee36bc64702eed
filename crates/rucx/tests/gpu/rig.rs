//! One process's end of a connection, and buffers of each kind that the driver itself fills and checks.

use rucx::{Access, Address, Config, Context, Endpoint, GpuBuffer, PathState, Region, RemoteKey, Worker};

use crate::harness::{AS_DESCRIPTOR, Cuda, Line, pattern};

/// Around each point at which a message changes protocol, or takes another piece.
pub const SIZES: [usize; 8] = [0, 1, 8192, 8193, 100_000, 512 << 10, (512 << 10) + 1, LARGE];
pub const LARGE: usize = (3 << 20) + 5;
pub const SHM: &str = "shm,cuda";
pub const TCP: &str = "tcp,cuda_copy";
/// Shared memory and TCP with IPC, and without it.
pub const DIRECT: [&str; 2] = [SHM, "tcp,cuda_copy,cuda_ipc"];
pub const STAGED: [&str; 2] = ["shm,cuda_copy", TCP];
pub const TRANSPORTS: [&str; 4] = [DIRECT[0], DIRECT[1], STAGED[0], STAGED[1]];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Host,
    Device,
    Managed,
    Pooled,
    /// Several physical allocations in one reserved range, as in PyTorch's expandable segments.
    Mapped,
}

pub fn context(tls: &str) -> Context {
    context_on(tls, "lo")
}

fn context_on(tls: &str, device: &str) -> Context {
    let config = Config::default().with("TLS", tls).unwrap().with("NET_DEVICES", device).unwrap();
    Context::with_config(config).unwrap()
}

/// The driver, started as the CUDA runtime would.
pub fn start() -> Cuda {
    let cuda = Cuda::start();
    cuda.use_primary_context(0);
    cuda
}

/// A buffer that the application has allocated. "Host" memory is pinned, so that it has the same type.
pub fn buffer(cuda: Cuda, context: &Context, kind: Kind, contents: &[u8]) -> GpuBuffer {
    struct Freed(Cuda, u64, Kind);
    impl Drop for Freed {
        fn drop(&mut self) {
            if self.2 == Kind::Host { self.0.free_pinned(self.1) } else { self.0.free(self.1) }
        }
    }
    // It starts inside its allocation, at an odd address.
    let length = contents.len() + 3;
    let address = match kind {
        Kind::Host => cuda.allocate_pinned(length),
        Kind::Device => cuda.allocate(length),
        Kind::Managed => cuda.allocate_managed(length),
        Kind::Pooled => cuda.allocate_pooled(length),
        Kind::Mapped => {
            let mapped = cuda.map(length, AS_DESCRIPTOR);
            cuda.write(mapped.address + 3, contents);
            return unsafe { GpuBuffer::from_raw(context, mapped.address + 3, contents.len(), mapped) }
                .unwrap();
        }
    };
    cuda.write(address + 3, contents);
    unsafe { GpuBuffer::from_raw(context, address + 3, contents.len(), Freed(cuda, address, kind)) }.unwrap()
}

/// Returns once all the threads of the test's other process have stopped.
pub fn stop(process: i32) {
    unsafe { libc::kill(process, libc::SIGSTOP) };
    let is_stopped = |task: std::fs::DirEntry| {
        std::fs::read_to_string(task.path().join("status"))
            .map_or(true, |status| status.contains("(stopped)"))
    };
    while !std::fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten().all(is_stopped) {
        std::thread::yield_now();
    }
}

pub struct Peer<'a> {
    pub cuda: Cuda,
    pub tls: &'static str,
    pub other: Endpoint,
    pub worker: Worker,
    pub is_first: bool,
    line: &'a mut Line,
}

impl<'a> Peer<'a> {
    pub fn connect(cuda: Cuda, line: &'a mut Line, tls: &'static str) -> Self {
        let transport = tls.split(',').next().unwrap();
        let port =
            ["rc", "ud"].contains(&transport).then_some(if line.is_first { "rxe0:1" } else { "rxe1:1" });
        Self::connect_on(cuda, line, tls, port.unwrap_or("lo"))
    }

    pub fn connect_on(cuda: Cuda, line: &'a mut Line, tls: &'static str, device: &str) -> Self {
        let (worker, transport) = (context_on(tls, device).worker().unwrap(), tls.split(',').next().unwrap());
        let address = line.swap(worker.address().unwrap().as_bytes(), || ());
        let other = worker.connect(Address::from_bytes(&address).unwrap()).unwrap();
        let is_up = |path: &rucx::Path| path.state == PathState::Main && path.transport == transport;
        while !other.paths().iter().any(is_up) {
            worker.wait_timeout(std::time::Duration::from_millis(1));
            worker.progress();
        }
        let mut peer = Self { cuda, tls, other, worker, is_first: line.is_first, line };
        peer.meet();
        peer
    }

    /// Waits for the other process, and makes progress meanwhile.
    pub fn meet(&mut self) {
        self.swap(&[]);
    }

    /// Waits for the other process, and makes no progress.
    pub fn meet_idly(&mut self) {
        self.line.meet();
    }

    pub fn swap(&mut self, mine: &[u8]) -> Vec<u8> {
        self.line.swap(mine, || (0..64).for_each(|_| _ = self.worker.progress()))
    }

    pub fn other_process(&mut self) -> i32 {
        i32::from_ne_bytes(self.swap(&std::process::id().to_ne_bytes()).try_into().unwrap())
    }

    /// A buffer in memory that the test keeps.
    pub fn vouch(&self, address: u64, length: usize) -> GpuBuffer {
        unsafe { GpuBuffer::from_raw(self.worker.context(), address, length, ()) }.unwrap()
    }

    pub fn buffer(&self, kind: Kind, contents: &[u8]) -> GpuBuffer {
        buffer(self.cuda, self.worker.context(), kind, contents)
    }

    pub fn filled(&self, kind: Kind, length: usize, seed: u8) -> GpuBuffer {
        self.buffer(kind, &pattern(length, seed))
    }

    pub fn blank(&self, kind: Kind, length: usize) -> GpuBuffer {
        self.buffer(kind, &vec![0; length])
    }

    pub fn contents(&self, buffer: &GpuBuffer) -> Vec<u8> {
        self.cuda.read(buffer.address(), buffer.len())
    }

    #[track_caller]
    pub fn check(&self, buffer: &GpuBuffer, seed: u8) {
        assert!(self.contents(buffer) == pattern(buffer.len(), seed), "{buffer:?} over {}", self.tls);
    }

    /// Opens a region on each side. Returns this side's, and the key to the other's.
    pub fn share(&mut self, buffer: &GpuBuffer, access: Access) -> (Region<GpuBuffer>, RemoteKey) {
        let region = self.worker.context().register_gpu(buffer.clone(), access).unwrap();
        let key = RemoteKey::from_bytes(&self.swap(&region.key().to_bytes())).unwrap();
        (region, key)
    }
}

pub fn over(transports: &[&'static str], mut line: Line, mut test: impl FnMut(&mut Peer<'_>)) {
    let cuda = start();
    for tls in transports {
        let mut peer = Peer::connect(cuda, &mut line, tls);
        test(&mut peer);
        peer.meet();
    }
}

/// Runs `test` over each transport with each pair of kinds, giving each process its own.
pub fn with_every_mix(line: Line, mut test: impl FnMut(&mut Peer<'_>, Kind)) {
    const KINDS: [Kind; 3] = [Kind::Host, Kind::Device, Kind::Managed];
    over(&TRANSPORTS, line, |peer| {
        let mixes = KINDS.into_iter().flat_map(|first| KINDS.map(|second| (first, second)));
        // Only a pair of GPU buffers can be copied directly, so the others add nothing over TCP with IPC.
        let (tls, is_all_gpu) = (peer.tls, |mix: &(Kind, Kind)| mix.0 == Kind::Device && mix.1 != Kind::Host);
        let mixes = mixes.filter(|mix| tls != DIRECT[1] || is_all_gpu(mix));
        let others =
            [(Kind::Pooled, Kind::Device), (Kind::Device, Kind::Pooled), (Kind::Mapped, Kind::Mapped)];
        for (first, second) in mixes.chain(others) {
            test(peer, if peer.is_first { first } else { second });
            peer.meet();
        }
    });
}
