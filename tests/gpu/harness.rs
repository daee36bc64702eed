//! Runs each GPU test in processes of its own, and plays the application's part towards the driver.
//!
//! `RUCX_TEST_CUDA` names the driver to load: `libcuda.so.1` is the real one. Unset, the double is built.
#![allow(unsafe_code, dead_code, clippy::undocumented_unsafe_blocks)]

use std::ffi::{CString, c_char, c_void};
use std::io::{ErrorKind, Read, Write};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::{env, fs, ptr};

pub const OUT_OF_MEMORY: u32 = 2;
pub const MAP_FAILED: u32 = 205;
pub const ALREADY_MAPPED: u32 = 208;
pub const ILLEGAL_ADDRESS: u32 = 700;
pub const NOT_SUPPORTED: u32 = 801;

pub const AS_DESCRIPTOR: u32 = 1;
pub const AS_FABRIC: u32 = 8;
/// The size of each physical allocation of [`Mapped`] memory.
pub const SEGMENT: usize = 2 << 20;

/// Runs `test` in a new process, which has not loaded the driver.
pub fn alone<F: FnOnce()>(test: F) {
    match role() {
        Some(_) => test(),
        None => supervise::<F>([Stdio::null()]),
    }
}

/// Runs `test` in two new processes at once.
pub fn in_two_processes<F: FnOnce(Line)>(test: F) {
    match role() {
        Some(role) => test(Line { is_first: role == "0", socket: unsafe { UnixStream::from_raw_fd(0) } }),
        None => {
            supervise::<F>(<[_; 2]>::from(UnixStream::pair().unwrap()).map(|end| OwnedFd::from(end).into()))
        }
    }
}

fn role() -> Option<String> {
    env::var("RUCX_TEST_ROLE").ok().inspect(|_| _ = unsafe { libc::alarm(120) })
}

/// Runs the test that the closure `F` is written in again, once for each input.
fn supervise<F>(inputs: impl IntoIterator<Item = Stdio>) {
    let test = std::any::type_name::<F>().split_once("::").unwrap().1.trim_end_matches("::{{closure}}");
    let start = |(role, input): (usize, Stdio)| {
        let mut command = Command::new(env::current_exe().unwrap());
        command
            .args(["--exact", test, "--include-ignored", "--nocapture"])
            .stdin(input)
            .stdout(Stdio::piped());
        command.env("RUCX_TEST_ROLE", role.to_string()).env("RUCX_TEST_CUDA", driver_path()).spawn().unwrap()
    };
    let children: Vec<_> = inputs.into_iter().enumerate().map(start).collect();
    let outputs: Vec<_> = children.into_iter().map(|child| child.wait_with_output().unwrap()).collect();
    for output in outputs {
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && report.contains(" 1 passed"), "{}: {report}", output.status);
    }
}

/// One process's end of a line to the other.
pub struct Line {
    pub is_first: bool,
    socket: UnixStream,
}

impl Line {
    /// Swaps bytes with the other process, calling `meanwhile` until its own arrive.
    pub fn swap(&mut self, mine: &[u8], mut meanwhile: impl FnMut()) -> Vec<u8> {
        self.socket.write_all(&[&mine.len().to_le_bytes(), mine].concat()).unwrap();
        self.socket.set_read_timeout(Some(std::time::Duration::from_micros(100))).unwrap();
        let mut fill = |mut bytes: &mut [u8]| {
            while !bytes.is_empty() {
                match self.socket.read(bytes) {
                    Ok(0) => panic!("the other process has ended"),
                    Ok(count) => bytes = &mut bytes[count..],
                    Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                        meanwhile()
                    }
                    Err(error) => panic!("the other process has ended: {error}"),
                }
            }
        };
        let mut length = [0; 8];
        fill(&mut length);
        let mut theirs = vec![0; usize::from_le_bytes(length)];
        fill(&mut theirs);
        theirs
    }

    /// Waits for the other process to get here too.
    pub fn meet(&mut self) {
        self.swap(&[], || ());
    }
}

fn driver_path() -> &'static Path {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    PATH.get_or_init(|| env::var_os("RUCX_TEST_CUDA").map_or_else(build_double, PathBuf::from))
}

fn build_double() -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(env!("CARGO_PKG_NAME"));
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/gpu/double/build");
    fs::create_dir_all(&directory).unwrap();
    assert!(Command::new(script).arg(&directory).status().unwrap().success(), "cannot build the double");
    directory.join("libcuda.so.1")
}

/// Whether any CUDA driver is mapped into this process.
pub fn driver_is_loaded() -> bool {
    fs::read_to_string("/proc/self/maps").unwrap().contains("libcuda.so")
}

/// The driver, as the application has it.
#[derive(Clone, Copy)]
pub struct Cuda(usize);

/// Calls the driver. Every argument is an integer or a pointer.
macro_rules! call {
    ($cuda:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        let function: extern "C" fn($($type),*) -> u32 = $cuda.function(stringify!($name)).unwrap();
        assert_eq!(function($($argument),*), 0, stringify!($name));
    }};
}

impl Cuda {
    /// Loads the driver, and does not start it.
    pub fn load() -> Self {
        let path = CString::new(driver_path().to_str().unwrap()).unwrap();
        let library = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) };
        assert!(!library.is_null(), "cannot load the CUDA driver {path:?}");
        Self(library as usize)
    }

    pub fn start() -> Self {
        let cuda = Self::load();
        call!(cuda, cuInit(0 => u32));
        cuda
    }

    fn function<F>(self, name: &str) -> Option<F> {
        let address = unsafe { libc::dlsym(self.0 as *mut c_void, CString::new(name).unwrap().as_ptr()) };
        (!address.is_null()).then(|| unsafe { std::mem::transmute_copy(&address) })
    }

    /// The double's controls, unless the driver is real.
    pub fn double(self) -> Option<Double> {
        let (fail, stall) = (self.function("double_fail")?, self.function("double_stall")?);
        let (count, offer_peer_memory) =
            (self.function("double_count")?, self.function("double_offer_peer_memory")?);
        Some(Double {
            fail,
            stall,
            count,
            offer_peer_memory,
            offer_dma_buf: self.function("double_offer_dma_buf")?,
        })
    }

    pub fn gpus(self) -> u32 {
        let mut count = 0;
        call!(self, cuDeviceGetCount(&mut count => *mut u32));
        count
    }

    /// Makes a GPU's primary context current, as the CUDA runtime does.
    pub fn use_primary_context(self, gpu: u32) -> usize {
        let mut context = 0;
        call!(self, cuDevicePrimaryCtxRetain(&mut context => *mut usize, gpu => u32));
        call!(self, cuCtxPushCurrent_v2(context => usize));
        context
    }

    pub fn reset_primary_context(self, gpu: u32) {
        call!(self, cuDevicePrimaryCtxReset_v2(gpu => u32));
    }

    /// Makes a new context, and leaves it current.
    pub fn create_context(self, gpu: u32) -> usize {
        let mut context = 0;
        call!(self, cuCtxCreate_v2(&mut context => *mut usize, 0 => u32, gpu => u32));
        context
    }

    pub fn destroy_context(self, context: usize) {
        call!(self, cuCtxDestroy_v2(context => usize));
    }

    pub fn push_context(self, context: usize) {
        call!(self, cuCtxPushCurrent_v2(context => usize));
    }

    pub fn pop_context(self) {
        call!(self, cuCtxPopCurrent_v2(&mut 0 => *mut usize));
    }

    pub fn current_context(self) -> usize {
        let mut context = 0;
        call!(self, cuCtxGetCurrent(&mut context => *mut usize));
        context
    }

    pub fn allocate(self, length: usize) -> u64 {
        let mut address = 0;
        call!(self, cuMemAlloc_v2(&mut address => *mut u64, length => usize));
        address
    }

    pub fn allocate_managed(self, length: usize) -> u64 {
        let mut address = 0;
        call!(self, cuMemAllocManaged(&mut address => *mut u64, length => usize, 1 => u32));
        address
    }

    pub fn allocate_pooled(self, length: usize) -> u64 {
        let mut address = 0;
        call!(self, cuMemAllocAsync(&mut address => *mut u64, length => usize, 0 => usize));
        call!(self, cuStreamSynchronize(0 => usize));
        address
    }

    pub fn allocate_pinned(self, length: usize) -> u64 {
        let mut address = 0;
        call!(self, cuMemHostAlloc(&mut address => *mut u64, length => usize, 0 => u32));
        address
    }

    /// Memory on the first GPU that may be exported with this type of handle, or with none.
    pub fn map(self, length: usize, handle_type: u32) -> Mapped {
        let (mut address, segments) = (0, length.div_ceil(SEGMENT));
        // As PyTorch does, this reserves more than it maps.
        let reserved = (segments + 1) * SEGMENT;
        call!(self, cuMemAddressReserve(&mut address => *mut u64, reserved => usize, 0 => usize, 0 => u64, 0 => u64));
        let mapped = Mapped { cuda: self, address, segments, handle_type };
        (0..segments).for_each(|index| mapped.map_segment(index));
        mapped
    }

    pub fn gpu_of(self, address: u64) -> u32 {
        const DEVICE_ORDINAL: u32 = 9;
        let mut gpu = 0;
        let place = &raw mut gpu;
        call!(self, cuPointerGetAttributes(1 => u32, &DEVICE_ORDINAL => *const u32, &place => *const *mut u32, address => u64));
        gpu
    }

    pub fn free(self, address: u64) {
        call!(self, cuMemFree_v2(address => u64));
    }

    pub fn free_pinned(self, address: u64) {
        call!(self, cuMemFreeHost(address => u64));
    }

    /// A "synchronous" copy, which may return before it is over.
    pub fn start_write(self, address: u64, bytes: &[u8]) {
        call!(self, cuMemcpy(address => u64, bytes.as_ptr() => *const u8, bytes.len() => usize));
    }

    pub fn write(self, address: u64, bytes: &[u8]) {
        self.start_write(address, bytes);
        call!(self, cuStreamSynchronize(0 => usize));
    }

    pub fn read(self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        call!(self, cuMemcpy(bytes.as_mut_ptr() => *mut u8, address => u64, length => usize));
        bytes
    }
}

/// Physical allocations that the application has mapped one behind the other.
pub struct Mapped {
    cuda: Cuda,
    pub address: u64,
    segments: usize,
    handle_type: u32,
}

impl Mapped {
    /// Puts new memory in a segment's place.
    pub fn replace_segment(&self, index: usize) {
        self.unmap_segment(index);
        self.map_segment(index);
    }

    fn map_segment(&self, index: usize) {
        // A `CUmemAllocationProp` and a `CUmemAccessDesc`, for pinned memory on device 0 that it may read and write.
        let (properties, access) = ([u64::from(self.handle_type) << 32 | 1, 1, 0, 0], [1, 0, 3]);
        let (cuda, address, mut handle) = (self.cuda, self.address + (index * SEGMENT) as u64, 0);
        call!(cuda, cuMemCreate(&mut handle => *mut u64, SEGMENT => usize, &properties => &[u64; 4], 0 => u64));
        call!(cuda, cuMemMap(address => u64, SEGMENT => usize, 0 => usize, handle => u64, 0 => u64));
        call!(cuda, cuMemSetAccess(address => u64, SEGMENT => usize, &access => &[u32; 3], 1 => usize));
        call!(cuda, cuMemRelease(handle => u64));
    }

    fn unmap_segment(&self, index: usize) {
        call!(self.cuda, cuMemUnmap(self.address + (index * SEGMENT) as u64 => u64, SEGMENT => usize));
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        (0..self.segments).for_each(|index| self.unmap_segment(index));
        call!(self.cuda, cuMemAddressFree(self.address => u64, (self.segments + 1) * SEGMENT => usize));
    }
}

/// The controls of `double/control.c`.
#[derive(Clone, Copy)]
pub struct Double {
    fail: extern "C" fn(*const c_char, i64, u32),
    stall: extern "C" fn(bool),
    count: extern "C" fn(*const c_char) -> i64,
    offer_peer_memory: extern "C" fn(),
    offer_dma_buf: extern "C" fn(),
}

impl Double {
    pub fn fail(self, call: &str, spared: i64, code: u32) {
        (self.fail)(CString::new(call).unwrap().as_ptr(), spared, code);
    }

    pub fn mend(self, call: &str) {
        self.fail(call, 0, 0);
    }

    pub fn stall(self, stalled: bool) {
        (self.stall)(stalled);
    }

    pub fn offer_peer_memory(self) {
        (self.offer_peer_memory)();
    }

    pub fn offer_dma_buf(self) {
        (self.offer_dma_buf)();
    }

    pub fn count(self, what: &str) -> usize {
        (self.count)(CString::new(what).unwrap().as_ptr()) as usize
    }
}

/// Whether the CPU can read the byte at `address`.
pub fn cpu_can_read(address: u64) -> bool {
    let (_reader, writer) = std::io::pipe().unwrap();
    unsafe {
        libc::write(
            std::os::fd::AsRawFd::as_raw_fd(&writer),
            ptr::with_exposed_provenance(address as usize),
            1,
        ) == 1
    }
}

/// Bytes in which a shifted, repeated or stale part shows.
pub fn pattern(length: usize, seed: u8) -> Vec<u8> {
    let period: Vec<u8> =
        (0..length.min(4099) as u32).map(|at| (at.wrapping_mul(2_654_435_761) >> 24) as u8 ^ seed).collect();
    let mut bytes = period.repeat(length.div_ceil(4099));
    bytes.truncate(length);
    bytes
}
