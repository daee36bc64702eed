//! The driver's entry points, with the names, types and values of `cuda.h`.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void};
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_LAZY};

use crate::{Error, Result};

/// A `CUresult`.
pub(crate) type Code = c_uint;
pub(crate) const SUCCESS: Code = 0;
pub(crate) const OUT_OF_MEMORY: Code = 2;
pub(crate) const ALREADY_MAPPED: Code = 208;
pub(crate) const NOT_READY: Code = 600;
pub(crate) const NOT_SUPPORTED: Code = 801;

/// The flag that makes memory count as pinned in every context.
pub(crate) const PORTABLE: c_uint = 1;

/// A `CUcontext`, `CUstream` or `CUevent`: a pointer that only the driver follows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Opaque(pub usize);

/// A `CUipcMemHandle` or a `CUmemFabricHandle`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct IpcHandle(pub [u8; 64]);

/// A `CUmemAccessDesc`. A location is a type and an id.
#[repr(C)]
pub(crate) struct AccessDescription {
    pub location: [c_uint; 2],
    pub flags: c_uint,
}

/// A `CUmemcpyAttributes`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct CopyAttributes {
    pub source_order: c_uint,
    pub location_hints: [[c_uint; 2]; 2],
    pub flags: c_uint,
}

/// Those in the first list exist from CUDA 11.1 on. One of the second that a driver lacks returns `NOT_SUPPORTED`.
macro_rules! entry_points {
    (required { $($name:ident($($parameter:ty),*);)* } optional { $($newer:ident($($newer_parameter:ty),*);)* }) => {
        /// The loaded driver. It is never unloaded.
        #[allow(non_snake_case)]
        pub struct Driver {
            $(pub(crate) $name: unsafe extern "C" fn($($parameter),*) -> Code,)*
            $(pub(crate) $newer: unsafe extern "C" fn($($newer_parameter),*) -> Code,)*
        }

        impl Driver {
            fn resolve(library: &Library) -> Result<Self> {
                // SAFETY: `cuda.h` gives the function of each name its field's type.
                unsafe {
                    Ok(Self {
                        $($name: symbol(library, stringify!($name))?,)*
                        $($newer: symbol(library, stringify!($newer)).unwrap_or_else(|_| {
                            unsafe extern "C" fn missing($(_: $newer_parameter),*) -> Code {
                                NOT_SUPPORTED
                            }
                            missing as unsafe extern "C" fn($($newer_parameter),*) -> Code
                        }),)*
                    })
                }
            }
        }
    };
}

entry_points! {
    required {
        cuInit(c_uint);
        cuGetErrorName(Code, *mut *const c_char);
        cuGetErrorString(Code, *mut *const c_char);
        cuDeviceGetCount(*mut c_int);
        cuDeviceGet(*mut c_int, c_int);
        cuDeviceGetName(*mut c_char, c_int, c_int);
        cuDeviceGetPCIBusId(*mut c_char, c_int, c_int);
        cuDeviceGetAttribute(*mut c_int, c_uint, c_int);
        cuDeviceTotalMem_v2(*mut usize, c_int);
        cuDevicePrimaryCtxRetain(*mut Opaque, c_int);
        cuDevicePrimaryCtxRelease_v2(c_int);
        cuDevicePrimaryCtxGetState(c_int, *mut c_uint, *mut c_int);
        cuCtxGetFlags(*mut c_uint);
        cuCtxGetCurrent(*mut Opaque);
        cuCtxGetDevice(*mut c_int);
        cuCtxPushCurrent_v2(Opaque);
        cuCtxPopCurrent_v2(*mut Opaque);
        cuThreadExchangeStreamCaptureMode(*mut c_uint);
        cuPointerGetAttributes(c_uint, *const c_uint, *const *mut c_void, u64);
        cuPointerSetAttribute(*const c_void, c_uint, u64);
        cuMemAlloc_v2(*mut u64, usize);
        cuMemAllocManaged(*mut u64, usize, c_uint);
        cuMemFree_v2(u64);
        cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
        cuMemFreeHost(*mut c_void);
        cuMemHostRegister_v2(*mut c_void, usize, c_uint);
        cuMemHostGetDevicePointer_v2(*mut u64, *mut c_void, c_uint);
        cuMemHostUnregister(*mut c_void);
        cuMemcpy(u64, u64, usize);
        cuMemcpyAsync(u64, u64, usize, Opaque);
        cuMemsetD8_v2(u64, u8, usize);
        cuStreamCreate(*mut Opaque, c_uint);
        cuStreamQuery(Opaque);
        cuStreamSynchronize(Opaque);
        cuStreamDestroy_v2(Opaque);
        cuEventCreate(*mut Opaque, c_uint);
        cuEventRecord(Opaque, Opaque);
        cuEventQuery(Opaque);
        cuEventDestroy_v2(Opaque);
        cuIpcGetMemHandle(*mut IpcHandle, u64);
        cuIpcOpenMemHandle_v2(*mut u64, IpcHandle, c_uint);
        cuIpcCloseMemHandle(u64);
        cuMemRetainAllocationHandle(*mut u64, *mut c_void);
        cuMemExportToShareableHandle(*mut c_void, u64, c_uint, u64);
        cuMemImportFromShareableHandle(*mut u64, *mut c_void, c_uint);
        cuMemRelease(u64);
        cuMemAddressReserve(*mut u64, usize, usize, u64, u64);
        cuMemAddressFree(u64, usize);
        cuMemMap(u64, usize, usize, u64, u64);
        cuMemUnmap(u64, usize);
        cuMemSetAccess(u64, usize, *const AccessDescription, usize);
    }
    optional {
        cuCtxGetId(Opaque, *mut u64);
        cuCtxSetFlags(c_uint);
        cuStreamWriteValue32_v2(Opaque, u64, u32, c_uint);
        cuMemGetHandleForAddressRange(*mut c_void, u64, usize, c_uint, u64);
        cuMemcpyBatchAsync(*const u64, *const u64, *const usize, usize, *const CopyAttributes, *const usize, usize, *mut usize, Opaque);
    }
}

/// Calls an entry point, which is unsafe, and turns its code into a `Result` that names it.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),*)) => {
        $driver.check(stringify!($name), ($driver.$name)($($argument),*))
    };
}
pub(crate) use call;

/// One GPU that this process can see.
#[derive(Clone, Debug)]
pub struct Gpu {
    /// Its number, after `CUDA_VISIBLE_DEVICES` is applied.
    pub ordinal: u32,
    /// Its model.
    pub name: String,
    /// Its PCI address.
    pub bus: String,
    /// Its memory, in bytes.
    pub memory: usize,
}

impl Driver {
    /// Loads and starts the driver, for a caller who has asked for a GPU. Makes no context.
    pub fn load() -> Result<&'static Self> {
        static STARTED: OnceLock<&'static Driver> = OnceLock::new();
        if let Some(driver) = STARTED.get() {
            return Ok(driver);
        }
        let driver = Self::open("libcuda.so.1".as_ref(), 0)?;
        // SAFETY: takes no pointers, and may be repeated.
        match unsafe { call!(driver, cuInit(0)) } {
            Ok(()) => Ok(STARTED.get_or_init(|| driver)),
            Err(error) => Err(Error::NoDriver(error.to_string())),
        }
    }

    /// The driver that the process has loaded from this file, and may not have started yet. This loads nothing.
    pub fn attach(path: &OsStr) -> Result<&'static Self> {
        Self::open(path, libc::RTLD_NOLOAD)
    }

    /// The driver's entry points, from the first `library` that could be opened with these `dlopen` flags.
    fn open(library: &OsStr, flags: c_int) -> Result<&'static Self> {
        static DRIVER: OnceLock<Driver> = OnceLock::new();
        if let Some(driver) = DRIVER.get() {
            return Ok(driver);
        }
        // SAFETY: the driver's initialisers ask nothing of us.
        let library = unsafe { Library::open(Some(library), RTLD_LAZY | flags) };
        let library = ManuallyDrop::new(library.map_err(|error| Error::NoDriver(error.to_string()))?);
        let driver = Self::resolve(&library)?;
        Ok(DRIVER.get_or_init(|| driver))
    }

    /// Lists the GPUs. Makes no context.
    pub fn gpus(&self) -> Result<Vec<Gpu>> {
        (0..self.gpu_count()?).map(|ordinal| self.gpu(ordinal)).collect()
    }

    /// The numbers of the GPUs whose primary contexts run, or that of the only one. Makes no context.
    pub fn gpus_in_use(&self) -> Result<Vec<u32>> {
        let (count, mut in_use) = (self.gpu_count()?, Vec::new());
        for ordinal in 0..count {
            let mut is_active = 0;
            // SAFETY: writes two integers.
            unsafe {
                call!(self, cuDevicePrimaryCtxGetState(self.device(ordinal)?, &mut 0, &mut is_active))
            }?;
            if is_active != 0 || count == 1 {
                in_use.push(ordinal);
            }
        }
        Ok(in_use)
    }

    fn gpu_count(&self) -> Result<u32> {
        let mut count = 0;
        // SAFETY: writes one integer.
        unsafe { call!(self, cuDeviceGetCount(&mut count)) }.map(|()| count as u32)
    }

    /// Describes the GPU with this number.
    pub fn gpu(&self, ordinal: u32) -> Result<Gpu> {
        let device = self.device(ordinal)?;
        let (mut name, mut bus, mut memory) = ([0; 256], [0; 32], 0);
        // SAFETY: each call is told one byte less than its array holds, so both strings end in zero.
        unsafe {
            call!(self, cuDeviceGetName(name.as_mut_ptr(), 255, device))?;
            call!(self, cuDeviceGetPCIBusId(bus.as_mut_ptr(), 31, device))?;
            call!(self, cuDeviceTotalMem_v2(&mut memory, device))?;
            let [name, bus] = [name.as_ptr(), bus.as_ptr()].map(|string| text(string).unwrap_or_default());
            Ok(Gpu { ordinal, name, bus, memory })
        }
    }

    /// The `CUdevice` with this number.
    pub(crate) fn device(&self, ordinal: u32) -> Result<c_int> {
        let mut device = 0;
        // SAFETY: writes one integer.
        unsafe { call!(self, cuDeviceGet(&mut device, ordinal as c_int)) }?;
        Ok(device)
    }

    #[inline]
    pub(crate) fn check(&self, name: &'static str, code: Code) -> Result<()> {
        if code == SUCCESS { Ok(()) } else { Err(self.describe(name, code)) }
    }

    #[cold]
    fn describe(&self, name: &'static str, code: Code) -> Error {
        let [description, constant] = [self.cuGetErrorString, self.cuGetErrorName].map(|look_up| {
            let mut string = ptr::null();
            // SAFETY: the driver stores a static string, or null for a code that it does not know.
            unsafe {
                look_up(code, &mut string);
                text(string)
            }
        });
        let description = description.as_deref().unwrap_or("unknown error");
        let text = format!("{description} ({})", constant.unwrap_or_else(|| code.to_string()));
        Error::Call { name: name.trim_end_matches("_v2"), code, text }
    }
}

/// # Safety
/// The symbol has the type `F`, and the library is never unloaded.
unsafe fn symbol<F: Copy>(library: &Library, name: &str) -> Result<F> {
    let missing = |_| Error::NoDriver(format!("libcuda.so.1 lacks {name}, so it is older than CUDA 11.1"));
    // SAFETY: by the caller's promise.
    Ok(*unsafe { library.get(name.as_bytes()) }.map_err(missing)?)
}

/// # Safety
/// `string` is null or a C string.
unsafe fn text(string: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned())
}
