//! GPU memory that a device reads and writes by itself.
//!
//! That needs a kernel module of the GPU's maker, and the registration is the probe for it. Where one is
//! refused, nothing has been started, and the bytes pass through host memory as on any other link.
#![allow(unsafe_code)]

use std::sync::Arc;

use rucx_verbs::{Access, Action, Registration};

use super::NewLink;
use crate::buffer::Buffer;

/// Below this length, passing through host memory is cheaper than a registration for one transfer.
pub(super) const WORTH_REGISTERING: usize = 512 << 10;
/// A shorter write is copied by the processor, whatever is registered.
const SHORTEST: usize = 1 << 10;

/// The memory that a transfer uses on this side.
pub(crate) struct Local {
    pub start: *mut u8,
    pub within: Option<Arc<Registration>>,
}

impl Local {
    /// The first `length` bytes of `buffer`, if the link's device can do `action` on them.
    pub fn of(end: &NewLink, buffer: &mut Buffer, length: usize, action: Action) -> Option<Self> {
        let port = end.pipe.iface().port();
        let on_host = match action {
            Action::Read => buffer.as_mut_slice().map(<[u8]>::as_mut_ptr),
            _ => buffer.as_slice().map(|bytes| bytes.as_ptr().cast_mut()),
        };
        if let Some(start) = on_host {
            return Some(Self { start, within: end.devices.registration_of(port, start, length) });
        }
        let start = buffer.staged().filter(|_| length >= SHORTEST)?.peer_memory()?;
        let access = if action == Action::Read { Access::LOCAL_WRITE } else { Access::LOCAL_READ };
        let of_region = end.devices.registration_of(port, start, length);
        let within = match of_region.filter(|found| found.covers(port.device(), start, length, access)) {
            Some(registration) => registration,
            None if length < WORTH_REGISTERING => return None,
            // SAFETY: the transfer that takes this ends before its buffer is given back.
            None => Arc::new(unsafe { Registration::new(port.device(), start, length, access) }.ok()?),
        };
        Some(Self { start, within: Some(within) })
    }
}
