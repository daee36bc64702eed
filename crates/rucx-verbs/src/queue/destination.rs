//! Where datagrams go. Making an address handle is a system call, which on RoCE asks the network for the peer's MAC
//! address, so all links to one port share a handle.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use rustc_hash::FxHashMap;
use zerocopy::transmute;

use crate::device::{Device, Owned, create};
use crate::ffi::ibv_ah;
use crate::{Port, PortAddress, Result};

struct AddressHandle {
    handle: Owned<ibv_ah>,
    _device: Arc<Device>,
}

type Name = [u8; size_of::<PortAddress>()];
type Handles = FxHashMap<Name, Weak<AddressHandle>>;

/// The handles that a port's links use, by the peer's port.
#[derive(Default)]
pub(crate) struct AddressHandles(Mutex<Handles>);

impl AddressHandles {
    fn lock(&self) -> MutexGuard<'_, Handles> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// An address handle and a queue pair's number.
#[derive(Clone)]
pub(crate) struct Destination {
    shared: Arc<AddressHandle>,
    pub(super) queue: u32,
}

impl Destination {
    pub fn new(port: &Port, peer: &PortAddress, queue: u32) -> Result<Self> {
        let name: Name = transmute!(*peer);
        if let Some(shared) = port.handles.lock().get(&name).and_then(Weak::upgrade) {
            return Ok(Self { shared, queue });
        }
        let (Device { functions, domain, .. }, mut route) = (&*port.device, port.route_to(peer));
        // SAFETY: the result keeps the domain alive.
        let handle = unsafe { create!(functions, ibv_create_ah(domain.get(), &mut route), ibv_destroy_ah) }?;
        let (shared, mut handles) =
            (Arc::new(AddressHandle { handle, _device: port.device.clone() }), port.handles.lock());
        if handles.len() == handles.capacity() {
            handles.retain(|_, handle| handle.strong_count() > 0);
        }
        handles.insert(name, Arc::downgrade(&shared));
        Ok(Self { shared, queue })
    }

    #[inline]
    pub(super) fn handle(&self) -> *mut ibv_ah {
        self.shared.handle.get()
    }
}
