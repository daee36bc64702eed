//! Python's memory: the caller's buffers, new `bytes` to receive into, and regions that peers can reach.
//!
//! A [`Memory`] keeps its object alive and exported, so that it can be neither freed nor resized.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Arc;
use std::{ptr, slice};

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyList, PyMemoryView, PyTuple};
use pyo3::{ffi, intern};
use rucx_core::{Access, Buffer, GpuRun, Mapping};
use rustix_futex_sync::Mutex;

use crate::dlpack::{self, Tensor};
use crate::errors::{Result, out_of_memory};
use crate::release::Deferred;
use crate::worker::Context;
use crate::{gpu, references};

/// From this size on new memory asks for huge pages: most of a receive's time would go to page faults.
const HUGE: usize = 4 << 20;

/// `Py_buffer`. It joined the stable ABI in Python 3.11, unchanged from 3.10, which exports these calls too.
#[repr(C)]
struct View {
    start: *mut u8,
    object: *mut ffi::PyObject,
    length: isize,
    item_size: isize,
    read_only: c_int,
    dimensions: c_int,
    format: *const c_char,
    shape: *mut isize,
    strides: *mut isize,
    suboffsets: *mut isize,
    internal: *mut c_void,
}

const WITH_STRIDES: c_int = 0x18;
const WITH_FORMAT: c_int = 0x4;

unsafe extern "C" {
    fn PyObject_CheckBuffer(object: *mut ffi::PyObject) -> c_int;
    fn PyObject_GetBuffer(object: *mut ffi::PyObject, view: *mut View, flags: c_int) -> c_int;
    fn PyBuffer_IsContiguous(view: *const View, order: c_char) -> c_int;
    fn PyBuffer_Release(view: *mut View);
}

/// A buffer that an object has exported. It is boxed because it may point into itself.
struct Export(Box<View>);

// SAFETY: the view never changes, and is released only by a thread that has entered the interpreter.
unsafe impl Send for Export {}

impl Export {
    fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        // NumPy has no format for dates, yet exports them to whoever does not ask for one.
        Self::with_flags(object, WITH_STRIDES | WITH_FORMAT)
            .or_else(|_| Self::with_flags(object, WITH_STRIDES))
    }

    fn with_flags(object: &Bound<'_, PyAny>, flags: c_int) -> PyResult<Self> {
        // SAFETY: zeros are a valid view, which the call fills in.
        let mut view: Box<View> = Box::new(unsafe { std::mem::zeroed() });
        // SAFETY: the object is alive, and this thread is in the interpreter.
        match unsafe { PyObject_GetBuffer(object.as_ptr(), &mut *view, flags) } {
            0 => Ok(Self(view)),
            _ => Err(PyErr::fetch(object.py())),
        }
    }

    /// Fails if the items hold references, also behind a `memoryview` that was cast to bytes.
    fn refuse_references(&self, py: Python<'_>) -> PyResult<()> {
        // SAFETY: the view owns its exporter, if it has one. A format is null or a C string that lasts as long
        // as the view.
        let (exporter, format) = unsafe {
            let format = (!self.0.format.is_null()).then(|| CStr::from_ptr(self.0.format).to_bytes());
            (Borrowed::from_ptr_or_opt(py, self.0.object), format)
        };
        let Some(exporter) = exporter.filter(|exporter| !is_bytes(exporter)) else { return Ok(()) };
        references::refuse(&exporter, format)?;
        if exporter.is_exact_instance_of::<PyMemoryView>() {
            let viewed = exporter.getattr(intern!(py, "obj"))?;
            // A view of bare memory has no object, and some objects give only one view at a time.
            if !is_bytes(&viewed)
                && is_exporter(&viewed)
                && let Ok(export) = Self::new(&viewed)
            {
                export.refuse_references(py)?;
            }
        }
        Ok(())
    }
}

fn is_bytes(object: &Bound<'_, PyAny>) -> bool {
    object.is_exact_instance_of::<PyBytes>() || object.is_exact_instance_of::<PyByteArray>()
}

/// An array's memory once `stream` has finished with it, or `None` if it is empty or pinned host memory.
///
/// # Safety
///
/// The stream must be alive.
unsafe fn settled_run(
    py: Python<'_>,
    context: &rucx_core::Context,
    address: u64,
    length: usize,
    stream: Option<usize>,
) -> Result<Option<GpuRun>> {
    let run = match context.mapped_gpu_run(address, length) {
        _ if length == 0 => None,
        // The driver may wait for the application's copies.
        None => py.detach(|| GpuRun::stated(context, address, length))?,
        mapped => mapped,
    };
    if let Some(stream) = stream.filter(|_| length > 0) {
        // SAFETY: the caller vouches for the stream.
        py.detach(|| unsafe {
            match &run {
                Some(run) => run.await_stream(stream),
                None => GpuRun::await_stream_on_pinned(address, stream),
            }
        })?;
    }
    Ok(run)
}

fn has_cuda_interface(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    object.hasattr(intern!(object.py(), "__cuda_array_interface__"))
}

fn is_exporter(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: the object is alive, and this thread is in the interpreter.
    unsafe { PyObject_CheckBuffer(object.as_ptr()) != 0 }
}

impl Drop for Export {
    fn drop(&mut self) {
        // SAFETY: the view was exported, and is released once.
        Python::try_attach(|_| unsafe { PyBuffer_Release(&mut *self.0) });
    }
}

enum Owner {
    Export(#[expect(dead_code, reason = "held for its destructor")] Export),
    /// An array with `__cuda_array_interface__`, or DLPack's capsule. It has no run if it is empty, or in host memory.
    Array(#[expect(dead_code, reason = "held for its destructor")] Py<PyAny>, Option<GpuRun>),
    /// A `bytes` or `bytearray` that Python has not seen yet.
    New(Py<PyAny>),
    /// Several runs taken as one. None is empty, and all are on the host or all on GPUs.
    Pieces(Vec<Memory>),
}

struct Run {
    start: *mut u8,
    length: usize,
    owner: Deferred<Owner>,
}

// SAFETY: the memory is valid on every thread for as long as its owner lives.
unsafe impl Send for Run {}
// SAFETY: as above; a shared reference changes nothing.
unsafe impl Sync for Run {}

/// One run of bytes, on the host or on a GPU. Clones share it.
#[derive(Clone)]
pub struct Memory(Arc<Run>);

/// What new memory will be to Python.
#[derive(Clone, Copy)]
pub enum Kind {
    Bytes,
    ByteArray,
}

impl Memory {
    /// The caller's data, or if it is to be `writable` the caller's room.
    pub fn of(context: &rucx_core::Context, object: &Bound<'_, PyAny>, writable: bool) -> Result<Self> {
        if !is_exporter(object) {
            return Self::of_array(context, object, writable);
        } else if gpu::is_also_gpu_array(object)? {
            return Self::on_gpu(context, object, writable);
        }
        let export = match Export::new(object) {
            Err(_)
                if has_cuda_interface(object)? || object.hasattr(intern!(object.py(), "__dlpack__"))? =>
            {
                return Self::of_array(context, object, writable);
            }
            export => export?,
        };
        export.refuse_references(object.py())?;
        let view = &*export.0;
        // SAFETY: the view is exported.
        let contiguous = unsafe { PyBuffer_IsContiguous(view, b'C' as c_char) } != 0;
        check(object, writable && view.read_only != 0, contiguous)?;
        Ok(Self::with_owner(view.start, view.length as usize, Owner::Export(export)))
    }

    /// Likewise, but a list or a tuple of buffers is taken as one.
    pub fn of_pieces(
        context: &rucx_core::Context,
        object: &Bound<'_, PyAny>,
        writable: bool,
    ) -> Result<Self> {
        if !(object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>()) {
            return Self::of(context, object, writable);
        }
        let mut pieces = Vec::new();
        for piece in object.try_iter()? {
            pieces.try_reserve(1)?;
            pieces.extend(Some(Self::of(context, &piece?, writable)?).filter(|piece| piece.len() > 0));
        }
        if pieces.windows(2).any(|pair| pair[0].gpu_run().is_some() != pair[1].gpu_run().is_some()) {
            return Err(PyValueError::new_err("a list of buffers cannot mix GPU and host memory").into());
        }
        let length =
            pieces.iter().try_fold(0, |sum, piece| piece.len().checked_add(sum)).ok_or_else(out_of_memory)?;
        Ok(Self::with_owner(ptr::null_mut(), length, Owner::Pieces(pieces)))
    }

    /// An object without the buffer protocol. DLPack comes first, since it has more types, and always names a stream.
    fn of_array(context: &rucx_core::Context, object: &Bound<'_, PyAny>, writable: bool) -> Result<Self> {
        let tensor = match Tensor::export(object) {
            Ok(Some(tensor)) => tensor,
            Err(error) if !has_cuda_interface(object)? => return Err(error.into()),
            _ => return Self::on_gpu(context, object, writable),
        };
        let Tensor { capsule, start, length, is_on_gpu, .. } = tensor;
        check(object, writable && tensor.is_read_only, tensor.is_contiguous)?;
        let run = match is_on_gpu {
            // SAFETY: the default stream always exists.
            true => unsafe { settled_run(object.py(), context, start as u64, length, Some(dlpack::STREAM))? },
            false => None,
        };
        Ok(Self::with_owner(start, length, Owner::Array(capsule, run)))
    }

    fn on_gpu(context: &rucx_core::Context, object: &Bound<'_, PyAny>, writable: bool) -> Result<Self> {
        let py = object.py();
        let description =
            py.import(intern!(py, "rucx._cuda"))?.call_method1(intern!(py, "describe"), (object,))?;
        let (address, length, read_only, contiguous, stream): (u64, usize, bool, bool, Option<usize>) =
            description.extract()?;
        check(object, writable && read_only, contiguous)?;
        // SAFETY: the interface promises that the stream lives as long as the array.
        let run = unsafe { settled_run(py, context, address, length, stream)? };
        let start = ptr::with_exposed_provenance_mut(address as usize);
        Ok(Self::with_owner(start, length, Owner::Array(object.clone().unbind(), run)))
    }

    /// `length` bytes of unspecified contents. Making them runs no Python code, so it is safe under a lock.
    pub fn new(py: Python<'_>, kind: Kind, length: usize) -> PyResult<Self> {
        let (object, start) = allocate(py, kind, length)?;
        Ok(Self::with_owner(start, length, Owner::New(object.unbind())))
    }

    /// New memory that holds `parts`, one after another.
    pub fn joined<'a>(py: Python<'_>, parts: impl Iterator<Item = &'a [u8]> + Clone) -> PyResult<Self> {
        let memory = Self::new(py, Kind::Bytes, parts.clone().map(<[u8]>::len).sum())?;
        let mut offset = 0;
        for part in parts {
            assert!(part.len() <= memory.len() - offset, "the parts have changed");
            // SAFETY: the memory is new, and has room for the part.
            unsafe { ptr::copy_nonoverlapping(part.as_ptr(), memory.0.start.add(offset), part.len()) };
            offset += part.len();
        }
        Ok(memory)
    }

    fn with_owner(start: *mut u8, length: usize, owner: Owner) -> Self {
        Self(Arc::new(Run { start, length, owner: Deferred::new(owner) }))
    }

    pub fn len(&self) -> usize {
        self.0.length
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The object, if this is new memory.
    pub fn object<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyAny>> {
        match &*self.0.owner {
            Owner::New(object) => Some(object.bind(py).clone()),
            _ => None,
        }
    }

    fn gpu_run(&self) -> Option<&GpuRun> {
        match &*self.0.owner {
            Owner::Array(_, run) => run.as_ref(),
            _ => None,
        }
    }

    /// The bytes, unless they are on a GPU or in pieces.
    pub fn on_host(&self) -> Option<&[u8]> {
        match (self.gpu_run(), self.len()) {
            (_, 0) => Some(&[]),
            (Some(_), _) => None,
            _ if self.0.start.is_null() => None,
            // SAFETY: the owner keeps the memory valid. As with a socket, a caller that changes a buffer during
            // a call gets a mix of old and new bytes.
            (_, length) => Some(unsafe { slice::from_raw_parts(self.0.start, length) }),
        }
    }

    /// The engine's view of the bytes from `offset` on.
    ///
    /// # Safety
    /// A clone of `self` must outlive the engine's use of the view. Only writable or new memory may be written.
    pub unsafe fn view(&self, offset: usize) -> Buffer {
        let length = self.len().checked_sub(offset).expect("an offset inside the memory");
        // SAFETY: by the caller's promise.
        unsafe {
            if let Owner::Pieces(pieces) = &*self.0.owner {
                return Self::view_pieces(pieces, offset);
            }
            match self.gpu_run() {
                Some(run) => Buffer::on_gpu([run.part(offset, length)]),
                None => Buffer::flat(self.0.start.wrapping_add(offset), length),
            }
        }
    }

    /// # Safety
    /// As for [`Memory::view`].
    unsafe fn view_pieces(pieces: &[Self], mut offset: usize) -> Buffer {
        let rests = pieces.iter().map(|piece| {
            let skipped = offset.min(piece.len());
            offset -= skipped;
            (piece, skipped, piece.len() - skipped)
        });
        // SAFETY: by the caller's promise.
        unsafe {
            if pieces.first().is_some_and(|piece| piece.gpu_run().is_some()) {
                Buffer::on_gpu(
                    rests.filter_map(|(piece, skipped, rest)| Some(piece.gpu_run()?.part(skipped, rest))),
                )
            } else {
                Buffer::pieces(
                    rests.map(|(piece, skipped, rest)| {
                        (piece.0.start.wrapping_add(skipped).cast_const(), rest)
                    }),
                )
            }
        }
    }

    /// Copies out the first `length` bytes.
    pub fn read(&self, length: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(length)?;
        bytes.resize(length, 0);
        // SAFETY: the view ends with this call, and is only read.
        unsafe { self.view(0) }.copy_out(0, &mut bytes)?;
        Ok(bytes)
    }

    /// Copies `bytes` to the start of writable or new memory.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        // SAFETY: the view ends with this call.
        let mut buffer = unsafe { self.view(0) };
        buffer.copy_in(0, bytes)?;
        Ok(buffer.finish()?)
    }
}

/// An object of `length` bytes that Python has not seen, and its first byte.
fn allocate(py: Python<'_>, kind: Kind, length: usize) -> PyResult<(Bound<'_, PyAny>, *mut u8)> {
    // Near the largest size Python would raise `OverflowError` instead.
    let size =
        isize::try_from(length).ok().filter(|&size| size < isize::MAX / 2).ok_or_else(out_of_memory)?;
    // SAFETY: with a null source both calls make an object that the caller is to fill. Nobody else can resize a
    // `bytearray` that is still private, so its bytes stay where they are.
    let (object, start) = unsafe {
        match kind {
            Kind::Bytes => {
                let object =
                    Bound::from_owned_ptr_or_err(py, ffi::PyBytes_FromStringAndSize(ptr::null(), size))?;
                let start = ffi::PyBytes_AsString(object.as_ptr());
                (object, start.cast::<u8>())
            }
            Kind::ByteArray => {
                // When it cannot make one at its full size, CPython 3.12 frees an object that is not initialised.
                let object =
                    Bound::from_owned_ptr_or_err(py, ffi::PyByteArray_FromStringAndSize(ptr::null(), 0))?;
                if ffi::PyByteArray_Resize(object.as_ptr(), size) != 0 {
                    return Err(PyErr::fetch(py));
                }
                let start = ffi::PyByteArray_AsString(object.as_ptr());
                (object, start.cast::<u8>())
            }
        }
    };
    if length >= HUGE {
        let skipped = start.align_offset(2 << 20);
        // SAFETY: the range is inside the object, and the advice changes no contents.
        unsafe { libc::madvise(start.add(skipped).cast(), length - skipped, libc::MADV_HUGEPAGE) };
    }
    Ok((object, start))
}

/// A copy of `bytes`. PyO3's own constructors panic when there is no memory.
pub fn copy_of<'py>(py: Python<'py>, kind: Kind, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    let (object, start) = allocate(py, kind, bytes.len())?;
    // SAFETY: the object is new, and as long as the bytes.
    unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), start, bytes.len()) };
    Ok(object)
}

fn check(object: &Bound<'_, PyAny>, wrongly_read_only: bool, contiguous: bool) -> PyResult<()> {
    if wrongly_read_only {
        let name = object.get_type().name()?;
        return Err(PyTypeError::new_err(format!(
            "a writable buffer is required, and this '{name}' is read-only"
        )));
    }
    if !contiguous {
        return Err(PyValueError::new_err(
            "the array is not C-contiguous; use a copy, as from ascontiguousarray()",
        ));
    }
    Ok(())
}

/// A contiguous array of native integers in host memory.
pub struct IntegerArray {
    memory: Memory,
    size: usize,
    is_signed: bool,
}

impl IntegerArray {
    /// `None` for anything else, which can still be iterated over.
    pub fn of(object: &Bound<'_, PyAny>) -> Option<Self> {
        if !is_exporter(object) {
            let tensor =
                Tensor::export(object).ok()?.filter(|tensor| tensor.is_contiguous && !tensor.is_on_gpu)?;
            let (size, is_signed) = tensor.integers?;
            let memory = Memory::with_owner(tensor.start, tensor.length, Owner::Array(tensor.capsule, None));
            return Some(Self { memory, size, is_signed });
        }
        let export = Export::with_flags(object, WITH_STRIDES | WITH_FORMAT).ok()?;
        let View { start, length, item_size, format, .. } = *export.0;
        // SAFETY: the view is exported. Its format is null or a C string that lasts as long as it does.
        let format = unsafe {
            let is_contiguous = PyBuffer_IsContiguous(&*export.0, b'C' as c_char) != 0;
            (is_contiguous && !format.is_null()).then(|| CStr::from_ptr(format).to_bytes())?
        };
        let (&[code] | &[b'@' | b'=', code]) = format else { return None };
        let is_integer = b"bhilqn".contains(&code.to_ascii_lowercase()) && matches!(item_size, 1 | 2 | 4 | 8);
        let memory = Memory::with_owner(start, length as usize, Owner::Export(export));
        is_integer.then_some(Self { memory, size: item_size as usize, is_signed: code.is_ascii_lowercase() })
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = i128> {
        let unused_bits = 128 - 8 * self.size;
        self.memory.on_host().unwrap_or_default().chunks_exact(self.size).map(move |bytes| {
            let value = match *bytes {
                [a, b, c, d, e, f, g, h] => u64::from_ne_bytes([a, b, c, d, e, f, g, h]).into(),
                [a, b, c, d] => u32::from_ne_bytes([a, b, c, d]).into(),
                [a, b] => u16::from_ne_bytes([a, b]).into(),
                _ => i128::from(bytes[0]),
            };
            if self.is_signed { value << unused_bits >> unused_bits } else { value }
        })
    }
}

/// A buffer that is open to peers.
#[pyclass(frozen, module = "rucx._native")]
pub struct Region {
    // The mapping is dropped first, which waits for the accesses in progress.
    open: Mutex<Option<(Mapping, Memory)>>,
    #[pyo3(get)]
    key: Py<PyBytes>,
}

#[pymethods]
impl Region {
    #[new]
    fn new(context: &Context, buffer: &Bound<'_, PyAny>, writable: bool) -> Result<Self> {
        let memory = Memory::of(&context.0, buffer, writable)?;
        let access = if writable { Access::ReadWrite } else { Access::ReadOnly };
        // SAFETY: the memory outlives the mapping, and is writable if peers may write it.
        let mapping = unsafe {
            match memory.gpu_run() {
                Some(run) => Mapping::on_gpu(&context.0, run.clone(), access),
                None => Mapping::existing(&context.0, memory.0.start, memory.len(), access),
            }
        }?;
        let key = PyBytes::new(buffer.py(), &mapping.key().to_bytes()).unbind();
        Ok(Self { open: Mutex::new(Some((mapping, memory))), key })
    }

    fn close(&self) {
        let open = self.open.lock().take();
        drop(open);
    }
}
