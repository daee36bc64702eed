//! Registering GPU memory: through a DMA-BUF, or else by address, which needs a kernel module of the GPU's maker.
//!
//! The registration is its own probe. Where both ways are refused, the bytes are staged through host memory as on any other link.
#![allow(unsafe_code)]

use std::os::fd::AsFd;
use std::sync::Arc;

use rucx_verbs::{Access, Device, Registration};

use crate::memory::device::GpuRun;

/// Registers `run` so that the device sees it at `address`.
///
/// # Safety
/// As for [`Registration::new`].
pub(super) unsafe fn register(
    device: &Arc<Device>,
    run: &GpuRun,
    access: Access,
    address: u64,
) -> rucx_verbs::Result<Registration> {
    let (start, length) = (run.start(), run.len());
    if let Some((file, offset)) = run.dma_buf() {
        // SAFETY: by the caller's promise.
        match unsafe {
            Registration::of_dma_buf(device, (file.as_fd(), offset), (start, length), access, address)
        } {
            Err(error) => {
                tracing::debug!("{}: {error}; trying the GPU's memory by its address", device.name())
            }
            registered => return registered,
        }
    }
    // SAFETY: by the caller's promise.
    unsafe { Registration::at(device, start, length, access, address) }
}
