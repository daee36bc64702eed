//! Recognises AMD GPUs' memory, only to refuse it. Taken for the host's, it would crash the process or give stale bytes.
//!
//! The question goes to the HSA runtime below HIP, because that answers without starting anything.

use std::ffi::c_void;
use std::mem::transmute;
use std::path::Path;
use std::ptr::{self, NonNull};

use crate::sys::loader::Library;
use crate::{Error, ErrorKind, Result};

pub(super) const LIBRARY: &str = "libhsa-runtime64";

// `hsa_amd_pointer_type_t`
const UNKNOWN: u32 = 0;
const LOCKED_HOST_MEMORY: u32 = 2;

const AGENT_INFO_DEVICE: u32 = 17;
const DEVICE_TYPE_GPU: u32 = 1;

/// The start of `hsa_amd_pointer_info_t`. The runtime fills no more than `size` says.
#[derive(Default)]
#[repr(C)]
struct PointerInfo {
    size: u32,
    kind: u32,
    addresses_length_and_user_data: [usize; 4],
    owner: u64,
}

type GetPointerInfo =
    unsafe extern "C" fn(u64, *mut PointerInfo, *mut c_void, *mut c_void, *mut c_void) -> u32;
type GetAgentInfo = unsafe extern "C" fn(u64, u32, *mut u32) -> u32;

pub(super) struct Runtime {
    pointer_info: GetPointerInfo,
    agent_info: GetAgentInfo,
    _library: Library,
}

impl Runtime {
    pub fn attach(path: &Path) -> Option<Self> {
        let library = Library::hold(path)?;
        let (pointer_info, agent_info) =
            (library.symbol(c"hsa_amd_pointer_info")?, library.symbol(c"hsa_agent_get_info")?);
        // SAFETY: the runtime's headers give the functions these types, and we keep the library loaded.
        unsafe {
            Some(Self {
                pointer_info: transmute::<NonNull<c_void>, GetPointerInfo>(pointer_info),
                agent_info: transmute::<NonNull<c_void>, GetAgentInfo>(agent_info),
                _library: library,
            })
        }
    }

    pub fn check(&self, address: u64) -> Result<()> {
        let (mut info, mut device) =
            (PointerInfo { size: size_of::<PointerInfo>() as u32, ..Default::default() }, 0);
        // SAFETY: each call fills the one value that it is given. The address is not followed.
        let is_on_gpu = unsafe {
            (self.pointer_info)(address, &mut info, ptr::null_mut(), ptr::null_mut(), ptr::null_mut()) == 0
                && !matches!(info.kind, UNKNOWN | LOCKED_HOST_MEMORY)
                && (self.agent_info)(info.owner, AGENT_INFO_DEVICE, &mut device) == 0
                && device == DEVICE_TYPE_GPU
        };
        if is_on_gpu {
            let text = format!(
                "{address:#x} is ROCm memory, and only CUDA's is supported; copy it to the host first"
            );
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        Ok(())
    }
}
