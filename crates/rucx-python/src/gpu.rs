//! GPU arrays: telling them from the host's, and making one where no array library has an allocator.

use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyMemoryView};
use rucx_core::{GpuRun, GpuWatch, MemoryKind};
use rustix_futex_sync::Mutex;

use crate::errors::Result;
use crate::worker::Context;

/// Whether an object with the buffer protocol has `__cuda_array_interface__` too, as Numba's managed and mapped arrays do.
/// A kernel may still be at work on it.
pub fn is_also_gpu_array(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    static WATCH: Mutex<Option<GpuWatch>> = Mutex::new(None);
    if object.is_exact_instance_of::<PyBytes>() || object.is_exact_instance_of::<PyMemoryView>() {
        return Ok(false);
    }
    // Looking for a missing attribute is slow. The lock is never waited for, since a fork may have copied it held.
    let may_be = WATCH.try_lock().is_none_or(|mut watch| watch.get_or_insert_default().has_driver());
    Ok(may_be && object.hasattr(intern!(object.py(), "__cuda_array_interface__"))?)
}

/// Zeroed bytes on the GPU that the application uses.
#[pyclass(frozen, module = "rucx._native")]
pub struct GpuBytes {
    run: GpuRun,
    _owner: Arc<dyn Send + Sync>,
}

#[pymethods]
impl GpuBytes {
    #[new]
    fn new(py: Python<'_>, context: &Context, length: usize) -> Result<Self> {
        let (run, owner) = py.detach(|| GpuRun::allocate(&context.0, None, MemoryKind::Cuda, length))?;
        Ok(Self { run, _owner: owner })
    }

    fn __len__(&self) -> usize {
        self.run.len()
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("shape", (self.run.len(),))?;
        interface.set_item("typestr", "|u1")?;
        interface.set_item("data", (if self.run.is_empty() { 0 } else { self.run.address() }, false))?;
        Ok(interface)
    }
}
