//! Regions as RDMA devices know them: registered once on each device, at first need.
//!
//! A region has one atomic domain. Where that is a device whose atomics are not atomic against the
//! processor's, every atomic on the region goes through that device, this process's own included.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::Duration;

use rucx_verbs::{
    Action, Atomics, Device, Event, Iface, Link, Port, Registration, RemoteAddress, Service, Transfer,
};
use rustix_futex_sync::{Mutex, RwLock};

use super::Devices;
use super::cache::Need;
use crate::memory::device::GpuRun;
use crate::memory::{self, Access, Atomic, AtomicOp, Denial, Extent, RemoteKey, Width};

/// How long a device may take to connect to itself.
const LOOPBACK_TIMEOUT: Duration = Duration::from_secs(20);

/// What opens a region to the device of one port. A key's section has five bytes for each: flags, and the remote key.
pub(crate) struct PortKey {
    pub key: u32,
    /// That device may do the region's atomics.
    pub atomics: bool,
}

impl PortKey {
    const REGISTERED: u8 = 1;
    const ATOMICS: u8 = 2;

    pub fn find(key: &RemoteKey, port: u8) -> Option<Self> {
        let [flags, key @ ..] = *key.ports.as_ref()?.as_chunks::<5>().0.get(usize::from(port))?;
        let atomics = flags & Self::ATOMICS != 0;
        (flags & Self::REGISTERED != 0).then_some(Self { key: u32::from_le_bytes(key), atomics })
    }

    fn encode(port: Option<Self>) -> [u8; 5] {
        let Some(Self { key, atomics }) = port else { return [0; 5] };
        let mut bytes = [Self::REGISTERED | if atomics { Self::ATOMICS } else { 0 }; 5];
        bytes[1..].copy_from_slice(&key.to_le_bytes());
        bytes
    }
}

#[derive(Default)]
pub(super) struct RegisteredRegions {
    /// By address, and then by id.
    open: RwLock<BTreeMap<(u64, u64), Arc<RegisteredRegion>>>,
    /// A link from the port of the atomic domain to itself.
    loopback: OnceLock<Option<Mutex<[Link; 2]>>>,
}

pub(crate) struct RegisteredRegion {
    extent: Extent,
    gpu: Option<GpuRun>,
    devices: Arc<Devices>,
    /// For each port, the registration on its device once that has been tried. Empty after the close.
    registrations: Mutex<Vec<OnceLock<Option<Arc<Registration>>>>>,
    keys: OnceLock<Arc<[u8]>>,
    /// The remote key on the device that does all atomics, if one does.
    domain: OnceLock<u32>,
}

impl Devices {
    fn region_of(&self, &Need { start, length, .. }: &Need<'_>) -> Option<Arc<RegisteredRegion>> {
        let address = start as u64;
        let region = self.regions.open.read().range(..=(address, u64::MAX)).next_back()?.1.clone();
        region.extent.locate(address, length, Access::None).ok().map(|_| region)
    }

    /// The registration of a region that holds the local side of a transfer.
    pub(super) fn registration_of(&self, need: &Need<'_>) -> Option<Arc<Registration>> {
        let registration = self.region_of(need)?.registration(need.device)?;
        registration.covers(need.device, need.start, need.length, need.access()).then_some(registration)
    }

    /// A registration of host memory from the cache, or `None` if that cannot keep one.
    ///
    /// # Safety
    /// The memory stays valid for as long as the caller's transfer uses the result.
    pub(super) unsafe fn cached(&self, need: &Need<'_>) -> Option<rucx_verbs::Result<Arc<Registration>>> {
        // SAFETY: by the caller's promise.
        unsafe { self.cache.registration(need, || self.region_of(need).map(|region| region.extent.id)) }
    }

    fn atomic_port(&self) -> Option<&Arc<Port>> {
        let fit = |port: &&Arc<Port>| {
            port.device().atomics() != Atomics::None && port.supports(Service::Rc).is_ok()
        };
        self.ports.iter().find(fit)
    }

    /// Has the atomic port do `action` on this process's own memory, and waits for the old value.
    fn loopback_atomic(&self, action: Action, at: RemoteAddress) -> Option<u64> {
        let connect = || {
            let iface = Iface::new(self.atomic_port()?, Service::Rc, 0, Waker::noop().clone()).ok()?;
            let (near, far) = (iface.open().ok()?, iface.open().ok()?);
            far.connect(&near.address(), false, Some(LOOPBACK_TIMEOUT)).ok()?;
            near.connect(&far.address(), true, Some(LOOPBACK_TIMEOUT)).ok()?;
            near.enable_events(0);
            Some(Mutex::new([near, far]))
        };
        let links = self.regions.loopback.get_or_init(connect).as_ref()?.lock();
        if links[0].has_ended() {
            return None;
        }
        // SAFETY: an atomic has no local memory.
        links[0].transfer(unsafe { Transfer::new(action, at, std::ptr::null_mut(), 0, 0) }, false);
        loop {
            match links[0].iface().poll(None) {
                Some((_, Event::Transferred { outcome, .. })) => return outcome.ok(),
                Some((_, Event::Closed(_))) => return None,
                _ => std::thread::yield_now(),
            }
        }
    }
}

impl RegisteredRegion {
    /// # Safety
    /// The extent's memory must be valid, for what its access allows, until the result is closed.
    pub unsafe fn open(
        devices: &Arc<Devices>,
        extent: Extent,
        gpu: Option<GpuRun>,
    ) -> Arc<dyn memory::Registration> {
        let registrations = Mutex::new(vec![OnceLock::new(); devices.ports.len()]);
        let (keys, domain) = (OnceLock::new(), OnceLock::new());
        let region = Arc::new(Self { extent, gpu, devices: devices.clone(), registrations, keys, domain });
        devices.regions.open.write().insert((extent.address, extent.id), region.clone());
        region
    }

    fn registration(&self, device: &Arc<Device>) -> Option<Arc<Registration>> {
        use rucx_verbs::Access as Rights;
        let Extent { id, address, length, access, .. } = self.extent;
        let rights = match access {
            Access::None => Rights::LOCAL_WRITE,
            Access::ReadOnly => Rights::REMOTE_READ,
            Access::WriteOnly => Rights::REMOTE_WRITE,
            Access::ReadWrite if device.atomics() == Atomics::None => {
                Rights::REMOTE_READ | Rights::REMOTE_WRITE
            }
            Access::ReadWrite => Rights::REMOTE_READ | Rights::REMOTE_WRITE | Rights::REMOTE_ATOMIC,
        };
        let seen_at = if access == Access::None { address } else { rucx_verbs::region_address(id, address) };
        let register = || {
            // SAFETY: the region is open, or there would be no place for the result, and `close` drops it.
            let result = unsafe {
                match &self.gpu {
                    Some(run) => super::gpu::register(device, run, rights, seen_at),
                    None => Registration::at(device, address as *mut u8, length, rights, seen_at),
                }
            };
            result.inspect_err(|error| log_refusal(device.name(), length, error)).ok().map(Arc::new)
        };
        let index = self.devices.ports.iter().position(|other| Arc::ptr_eq(other.device(), device))?;
        self.registrations.lock().get(index)?.get_or_init(register).clone()
    }
}

/// The limit on locked memory earns one warning a process, since the user can lift it.
fn log_refusal(device: &str, length: usize, error: &rucx_verbs::Error) {
    static WARNED: AtomicBool = AtomicBool::new(false);
    let text = format!("{device} cannot reach a region of {length} bytes, so messages will: {error}");
    if matches!(error, rucx_verbs::Error::LockedMemory { .. }) && !WARNED.swap(true, Relaxed) {
        tracing::warn!("{text}");
    } else {
        tracing::debug!("{text}");
    }
}

impl memory::Registration for RegisteredRegion {
    fn keys(&self, device_domain: bool) -> Arc<[u8]> {
        let find = || {
            let Extent { address, length, access, .. } = self.extent;
            let is_global = |port: &Arc<Port>| port.device().atomics() == Atomics::Global;
            // A narrower atomic is done on the word that holds it, so all words must be whole.
            let is_fit = access == Access::ReadWrite && (address | length as u64).is_multiple_of(8);
            let domain =
                self.devices.atomic_port().filter(|port| device_domain && is_fit && !is_global(port));
            let domain =
                domain.and_then(|port| Some((port.device(), self.registration(port.device())?.remote().key)));
            if let Some((_, key)) = domain {
                let _ = self.domain.set(key);
            }
            let key_at = |port: &Arc<Port>| {
                let atomics =
                    domain.map_or(is_global(port), |(device, _)| Arc::ptr_eq(device, port.device()));
                Some(PortKey { key: self.registration(port.device())?.remote().key, atomics })
            };
            self.devices.ports.iter().map(key_at).flat_map(PortKey::encode).collect()
        };
        self.keys.get_or_init(find).clone()
    }

    fn has_device_domain(&self) -> bool {
        self.domain.get().is_some()
    }

    fn atomic(&self, address: u64, atomic: Atomic) -> Result<u64, Denial> {
        let at = remote_address(self.extent, address & !7, *self.domain.get().ok_or(Denial::Unknown)?);
        let run = |action| self.devices.loopback_atomic(action, at).ok_or(Denial::Unknown);
        if let Some(action) = action_of(atomic) {
            return run(action);
        }
        // Devices have no other atomics, so the rest are a compare-and-swap loop on the word that holds them.
        let mut word = 0;
        loop {
            let mut new = word;
            // SAFETY: the atomic is aligned, so it lies within the copy of its word.
            let old =
                unsafe { atomic.apply(std::ptr::NonNull::from(&mut new).cast().add(address as usize % 8)) };
            match run(Action::CompareSwap(word, new))? {
                found if found == word => return Ok(old),
                found => word = found,
            }
        }
    }

    fn close(&self) {
        let Extent { id, address, length, .. } = self.extent;
        self.devices.regions.open.write().remove(&(address, id));
        self.devices.cache.forget_region(id, address as usize..address as usize + length);
        self.registrations.lock().clear();
    }
}

/// What devices call the byte of a region that its owner has at `address`.
pub(super) fn remote_address(extent: Extent, address: u64, key: u32) -> RemoteAddress {
    let start = rucx_verbs::region_address(extent.id, extent.address);
    RemoteAddress { address: start.wrapping_add(address.wrapping_sub(extent.address)), key }
}

/// The atomic as one that devices have.
pub(super) fn action_of(Atomic { op, operand, width, .. }: Atomic) -> Option<Action> {
    match (width, op) {
        (Width::Bits64, AtomicOp::Add) => Some(Action::FetchAdd(operand)),
        (Width::Bits64, AtomicOp::CompareSwap { expected }) => Some(Action::CompareSwap(expected, operand)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::PortKey;

    #[test]
    fn a_port_is_written_as_its_flags_and_then_its_key() {
        let ports = [
            Some(PortKey { key: 0x1234_5678, atomics: true }),
            Some(PortKey { key: 9, atomics: false }),
            None,
        ];
        assert_eq!(ports.map(PortKey::encode), [[3, 0x78, 0x56, 0x34, 0x12], [1, 9, 0, 0, 0], [0; 5]]);
    }
}
