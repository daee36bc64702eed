//! Arrays that export themselves by DLPack, as PyTorch's tensors do.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::slice;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{ffi, intern};

/// The kinds of device.
const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_PINNED: i32 = 3;
const CUDA_MANAGED: i32 = 13;
/// The kinds of element.
const SIGNED: u8 = 0;
const UNSIGNED: u8 = 1;
const POINTER: u8 = 3;
/// The flags. The last says that each element of fewer than 8 bits has a byte of its own.
const READ_ONLY: u64 = 1;
const COPIED: u64 = 2;
const PADDED: u64 = 4;

/// CUDA's legacy default stream. The producer has it wait for the array's own.
pub const STREAM: usize = 1;

/// `DLTensor`, with which a `DLManagedTensor` begins.
#[repr(C)]
struct Description {
    data: *mut u8,
    device_kind: i32,
    device_id: i32,
    dimensions: i32,
    element_kind: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements. Null means C-contiguous.
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    context: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    description: Description,
}

pub struct Tensor {
    /// Keeps the memory valid. It is never marked as used, so its own destructor lets go of the array.
    pub capsule: Py<PyAny>,
    pub start: *mut u8,
    pub length: usize,
    pub is_on_gpu: bool,
    pub is_read_only: bool,
    pub is_contiguous: bool,
    /// If the elements are integers, their size and whether they are signed.
    pub integers: Option<(usize, bool)>,
}

impl Tensor {
    /// `None` if the object knows nothing of DLPack.
    pub fn export(array: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let py = array.py();
        let Some(export) = array.getattr_opt(intern!(py, "__dlpack__"))? else { return Ok(None) };
        let (device, _): (i32, i32) = array.call_method0(intern!(py, "__dlpack_device__"))?.extract()?;
        let (older, newer) = (PyDict::new(py), PyDict::new(py));
        if is_on_gpu(device)? {
            older.set_item(intern!(py, "stream"), STREAM)?;
            newer.set_item(intern!(py, "stream"), STREAM)?;
        }
        newer.set_item(intern!(py, "max_version"), (1, 1))?;
        newer.set_item(intern!(py, "copy"), false)?;
        let capsule = match export.call((), Some(&newer)) {
            Err(error) if error.is_instance_of::<PyTypeError>(py) => export.call((), Some(&older))?,
            capsule => capsule?,
        };
        Self::from_capsule(capsule).map(Some)
    }

    fn from_capsule(capsule: Bound<'_, PyAny>) -> PyResult<Self> {
        let contents = |name: &std::ffi::CStr| {
            // SAFETY: the object is alive, and this thread is in the interpreter.
            unsafe {
                let is_valid = ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) != 0;
                is_valid.then(|| ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()))
            }
        };
        // SAFETY: a capsule of either name holds that structure, whose version comes first, for as long as it lives.
        let (description, flags) = unsafe {
            match (contents(c"dltensor_versioned"), contents(c"dltensor")) {
                (Some(managed), _) if *managed.cast::<u32>() == 1 => {
                    let managed = &*managed.cast::<Versioned>();
                    (&managed.description, managed.flags)
                }
                (_, Some(managed)) => (&*managed.cast::<Description>(), 0),
                _ => {
                    return Err(PyTypeError::new_err("`__dlpack__` gave no unused capsule of DLPack 0 or 1"));
                }
            }
        };
        let &Description { element_kind, bits, lanes, .. } = description;
        if element_kind == POINTER {
            return Err(PyTypeError::new_err(
                "the array holds pointers, not plain data; serialize them first",
            ));
        }
        let bits_each =
            usize::from(if flags & PADDED != 0 { bits.max(8) } else { bits }) * usize::from(lanes);
        let mut sizes = description.list(description.shape).iter();
        let total = sizes.try_fold(bits_each, |total, &size| total.checked_mul(size.try_into().ok()?));
        let is_integer = matches!((element_kind, bits, lanes), (SIGNED | UNSIGNED, 8 | 16 | 32 | 64, 1));
        Ok(Self {
            start: description.data.wrapping_add(description.byte_offset as usize),
            length: total.ok_or_else(|| PyTypeError::new_err("the array's shape is malformed"))?.div_ceil(8),
            is_on_gpu: is_on_gpu(description.device_kind)?,
            // What is received into a copy would be lost.
            is_read_only: flags & (READ_ONLY | COPIED) != 0,
            is_contiguous: total == Some(0) || description.is_contiguous(),
            integers: is_integer.then_some((bits_each / 8, element_kind == SIGNED)),
            capsule: capsule.unbind(),
        })
    }
}

impl Description {
    /// The shape or the strides.
    fn list(&self, start: *const i64) -> &[i64] {
        match usize::try_from(self.dimensions) {
            // SAFETY: each has an entry for each dimension, and lives as long as the description.
            Ok(count @ 1..) if !start.is_null() => unsafe { slice::from_raw_parts(start, count) },
            _ => &[],
        }
    }

    fn is_contiguous(&self) -> bool {
        let mut step = 1_i64;
        self.list(self.shape).iter().zip(self.list(self.strides)).rev().all(|(&size, &stride)| {
            let expected = step;
            step = step.saturating_mul(size);
            size == 1 || stride == expected
        })
    }
}

fn is_on_gpu(device: i32) -> PyResult<bool> {
    match device {
        CPU | CUDA_PINNED => Ok(false),
        CUDA | CUDA_MANAGED => Ok(true),
        _ => Err(PyTypeError::new_err(format!(
            "the array is on a device of DLPack's kind {device}, and only host and CUDA memory work; copy it to the host"
        ))),
    }
}
