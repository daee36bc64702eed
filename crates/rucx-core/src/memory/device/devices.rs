//! The device contexts that buffers have been seen in, each with a copier that the whole process shares.
//!
//! They are kept for as long as any of our own contexts lives. Any thread may progress their copies.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use rustix_futex_sync::{Mutex, RwLock};

use super::copier::{self, Copier};
use super::driver::{DeviceContext, Driver};
use crate::Result;
use crate::sys::fork::{Birth, PerProcess};
use crate::sys::spawn_without_signals;
use crate::sys::topology::Place;

const BACKGROUND_POLL: Duration = Duration::from_millis(2);
/// After this many polls in a row with nothing to do, the background thread ends.
const IDLE_POLLS: u32 = 50;

static DEVICES: PerProcess<RwLock<Vec<Arc<Device>>>> = PerProcess::new();
static IN_USE: AtomicBool = AtomicBool::new(false);
static LAST_ID: AtomicU64 = AtomicU64::new(0);
static REFERENCES: AtomicUsize = AtomicUsize::new(0);

pub(super) struct Device {
    /// No other device of this process ever has it.
    pub id: u64,
    pub driver: &'static dyn Driver,
    pub context: Arc<dyn DeviceContext>,
    pub copier: Mutex<Copier>,
    pub place: Place,
    has_thread: AtomicBool,
}

impl Device {
    /// The device whose context `matches`, or else a new one with the context from `create`. A new context may have the handle
    /// of one that the application has destroyed, which must not match.
    pub fn find_or_add<C: DeviceContext>(
        driver: &'static dyn Driver,
        matches: impl Fn(&C) -> bool,
        create: impl FnOnce() -> Result<C>,
    ) -> Result<Arc<Self>> {
        let is_match = |device: &&Arc<Self>| device.context_as().is_some_and(&matches);
        if let Some(device) = DEVICES.get().read().iter().find(is_match) {
            return Ok(device.clone());
        }
        let mut devices = DEVICES.get().write();
        if let Some(device) = devices.iter().find(is_match) {
            return Ok(device.clone());
        }
        // A dead device stays until its copies have been failed, or `drain` could not see them.
        devices.retain(|device| device.is_alive() || !device.copier.lock().advance());
        let context: Arc<dyn DeviceContext> = Arc::new(create()?);
        let copier = Mutex::new(Copier::new(context.clone())?);
        let place = place_at(&context.pci_address()?);
        let id = LAST_ID.fetch_add(1, Relaxed);
        let device = Arc::new(Self { id, driver, context, copier, place, has_thread: false.into() });
        devices.push(device.clone());
        IN_USE.store(true, Relaxed);
        Ok(device)
    }

    /// The live context of this type that was added last.
    pub fn newest_context<C: DeviceContext, T>(take: impl FnOnce(&C) -> T) -> Option<T> {
        DEVICES
            .get()
            .read()
            .iter()
            .rev()
            .filter(|device| device.is_alive())
            .find_map(|device| device.context_as())
            .map(take)
    }

    /// The context, if it is of this vendor's type.
    pub fn context_as<C: DeviceContext>(&self) -> Option<&C> {
        (&*self.context as &dyn Any).downcast_ref()
    }

    fn is_alive(&self) -> bool {
        self.context.check().is_ok()
    }

    /// Completes the running copies even if no worker makes progress, since a peer may be waiting for that.
    pub fn poll_in_background(self: &Arc<Self>) {
        if self.has_thread.swap(true, SeqCst) {
            return;
        }
        let device = Arc::downgrade(self);
        let thread = spawn_without_signals("rucx-gpu", move || {
            let mut idle = 0;
            loop {
                std::thread::sleep(BACKGROUND_POLL);
                let Some(device) = device.upgrade() else { return };
                let mut copier = device.copier.lock();
                idle = if copier.advance() { idle + 1 } else { 0 };
                if idle > IDLE_POLLS {
                    // Under the lock, so that whoever starts the next copy sees it and starts another thread.
                    return device.has_thread.store(false, SeqCst);
                }
            }
        });
        if thread.is_err() {
            self.has_thread.store(false, SeqCst);
        }
    }
}

pub(super) fn place_at(pci_address: &str) -> Place {
    Place::of_device(format!("/sys/bus/pci/devices/{}", pci_address.to_ascii_lowercase()))
}

pub(super) fn places() -> Vec<Place> {
    DEVICES.get().read().iter().map(|device| device.place.clone()).collect()
}

/// Whether this process has ever had a device buffer.
#[inline(always)]
pub(crate) fn is_in_use() -> bool {
    IN_USE.load(Relaxed)
}

/// Whether the devices take data more slowly than it has arrived, so that workers should stop reading.
#[inline]
pub(crate) fn is_behind() -> bool {
    #[cold]
    fn has_devices() -> bool {
        !DEVICES.get().read().is_empty()
    }
    // A forked child inherits the count, but none of the copies that would bring it down.
    copier::is_backlog_full() && has_devices()
}

/// Progresses the copies of every device that no other thread is polling.
pub(crate) fn advance() {
    for device in DEVICES.get().read().iter() {
        if let Some(mut copier) = device.copier.try_lock() {
            copier.advance();
        }
    }
}

/// Waits for every copy that has been submitted so far.
pub(crate) fn drain() {
    let devices = DEVICES.get().read().clone();
    for device in devices {
        let pending = device.copier.lock().pending();
        while !pending.iter().all(|event| event.is_complete()) {
            device.copier.lock().advance();
            std::thread::yield_now();
        }
    }
}

/// One of our contexts' references to the devices. Dropping the last frees their streams and pinned memory.
pub(crate) struct DevicesRef(Birth);

impl DevicesRef {
    pub fn new() -> Self {
        REFERENCES.fetch_add(1, SeqCst);
        Self(Birth::now())
    }
}

impl Drop for DevicesRef {
    fn drop(&mut self) {
        if !self.0.is_inherited() && REFERENCES.fetch_sub(1, SeqCst) == 1 && is_in_use() {
            let mut devices = DEVICES.get().write();
            // Another context may have been made while we waited for the lock.
            if REFERENCES.load(SeqCst) == 0 {
                devices.clear();
            }
        }
    }
}
