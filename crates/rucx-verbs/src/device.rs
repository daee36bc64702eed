//! An open device with its protection domain, and [`Owned`], which every verbs object is held by.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::ffi::*;
use crate::queue::QueuePair;
use crate::{Error, Result};

/// A verbs object, destroyed on drop. Its owner declares it before whatever must outlive it.
pub(crate) struct Owned<T> {
    pointer: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    /// A forked child shares the kernel's objects with its parent, and must leave them alone.
    process: u32,
}

// SAFETY: libibverbs lets any thread use any object.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above; it takes its own locks.
unsafe impl<T> Sync for Owned<T> {}

/// `create!(functions, ibv_create_x(arguments), ibv_destroy_x)` makes an [`Owned`] object. It is unsafe.
macro_rules! create {
    ($functions:expr, $create:ident($($argument:expr),*), $destroy:ident) => {
        Owned::new(stringify!($create), ($functions.$create)($($argument),*), $functions.$destroy)
    };
}
pub(crate) use create;

impl<T> Owned<T> {
    /// # Safety
    /// `pointer` is what the call `name` just returned, and `destroy` is that call's counterpart.
    pub unsafe fn new(
        name: &'static str,
        pointer: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> Result<Self> {
        let pointer = NonNull::new(pointer).ok_or_else(|| Error::last(name))?;
        Ok(Self { pointer, destroy, process: std::process::id() })
    }

    #[inline]
    pub fn get(&self) -> *mut T {
        self.pointer.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            // SAFETY: the object is ours, and everything made from it has been dropped.
            let returned = unsafe { (self.destroy)(self.get()) };
            if let Err(error) = Error::check(std::any::type_name::<T>(), returned) {
                tracing::warn!("destroying {error}");
            }
        }
    }
}

/// Which accesses a device's 64-bit atomics are atomic against.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomics {
    /// It has none.
    None,
    /// Only its own.
    Device,
    /// Those of processors and other devices too.
    Global,
}

/// An open RDMA device.
pub struct Device {
    pub(crate) domain: Owned<ibv_pd>,
    pub(crate) context: Owned<ibv_context>,
    pub(crate) functions: &'static Functions,
    pub(crate) attributes: ibv_device_attr,
    name: String,
    survives_fork: bool,
    broken: AtomicBool,
    /// One of its ports has gone down since it was opened.
    pub(crate) has_lost_port: AtomicBool,
}

impl Device {
    /// Opens each device that `wanted` accepts by name.
    pub(crate) fn open_all(
        library: Library,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<(String, Result<Arc<Self>>)>> {
        let functions = library.0;
        let mut count = 0;
        // SAFETY: the list holds `count` valid devices until it is freed, and open ones outlive it.
        unsafe {
            let survives_fork =
                functions.ibv_is_fork_initialized.is_some_and(|ask| ask() == IBV_FORK_UNNEEDED);
            // Otherwise the parent's first write after a fork would move a page away from the device.
            if !survives_fork && let Err(error) = Error::check("ibv_fork_init", (functions.ibv_fork_init)()) {
                tracing::debug!("{error}; a fork may corrupt registered memory");
            }
            let list = (functions.ibv_get_device_list)(&mut count);
            if list.is_null() {
                return Err(match Error::last("ibv_get_device_list") {
                    Error::Call { errno: libc::ENOSYS, .. } => {
                        Error::Unusable("the kernel offers no RDMA devices: ib_uverbs is not loaded".into())
                    }
                    error => error,
                });
            }
            let mut devices = Vec::new();
            for &device in std::slice::from_raw_parts(list, count as usize) {
                let name = text((*device).name.as_ptr());
                if wanted(&name) {
                    devices.push((name.clone(), Self::open(functions, device, name, survives_fork)));
                }
            }
            (functions.ibv_free_device_list)(list);
            Ok(devices)
        }
    }

    /// # Safety
    /// `device` is on a list from `functions` that has not been freed.
    unsafe fn open(
        functions: &'static Functions,
        device: *mut ibv_device,
        name: String,
        survives_fork: bool,
    ) -> Result<Arc<Self>> {
        // SAFETY: each call gets the live object that the one before it made.
        unsafe {
            if (*device).transport_type == IBV_TRANSPORT_IWARP {
                return Err(Error::Unusable("it speaks iWARP, which is not supported".into()));
            }
            let context = create!(functions, ibv_open_device(device), ibv_close_device)?;
            let mut attributes = ibv_device_attr::default();
            Error::check("ibv_query_device", (functions.ibv_query_device)(context.get(), &mut attributes))?;
            let domain = create!(functions, ibv_alloc_pd(context.get()), ibv_dealloc_pd)?;
            set_nonblocking(BorrowedFd::borrow_raw((*context.get()).async_fd))?;
            let (broken, has_lost_port) = Default::default();
            Ok(Arc::new(Self {
                domain,
                context,
                functions,
                attributes,
                name,
                survives_fork,
                broken,
                has_lost_port,
            }))
        }
    }

    /// The kernel's name for it, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How far its atomics can be trusted. An unknown code counts as the weaker promise.
    pub fn atomics(&self) -> Atomics {
        match self.attributes.atomic_cap {
            IBV_ATOMIC_NONE => Atomics::None,
            IBV_ATOMIC_GLOB => Atomics::Global,
            _ => Atomics::Device,
        }
    }

    /// Whether the kernel copies registered pages for a forked child. Otherwise the child does not have them at all.
    pub fn survives_fork(&self) -> bool {
        self.survives_fork
    }

    #[inline]
    pub(crate) fn operations(&self) -> &ibv_context_ops {
        // SAFETY: the context is open, and its table does not change.
        unsafe { &(*self.context.get()).ops }
    }

    /// The provider's extended operations, if it has all that we declare.
    pub(crate) fn extended(&self) -> Option<&verbs_context> {
        let context = self.context.get();
        let extended =
            context.wrapping_byte_sub(std::mem::offset_of!(verbs_context, context)).cast::<verbs_context>();
        // SAFETY: an all-ones `abi_compat` says that the context ends a `verbs_context` of `sz` bytes.
        unsafe {
            ((*context).abi_compat == usize::MAX && (*extended).sz >= size_of::<verbs_context>())
                .then(|| &*extended)
        }
    }

    /// Prefers the extended call, which alone reports `flags` and speeds from XDR on.
    pub(crate) fn query_port(&self, number: u8) -> Result<ibv_port_attr> {
        let (context, mut attributes) = (self.context.get(), ibv_port_attr::default());
        // SAFETY: the context is open, and `attributes` has that many bytes.
        let returned = unsafe {
            match self.extended().and_then(|extended| extended.query_port) {
                Some(query) => query(context, number, &mut attributes, size_of::<ibv_port_attr>()),
                None => (self.functions.ibv_query_port)(context, number, &mut attributes),
            }
        };
        Error::check("ibv_query_port", returned).map(|()| attributes)
    }

    /// A port's GID and its `IBV_GID_TYPE`, unless the entry is empty.
    pub(crate) fn query_gid(&self, port: u8, index: u8) -> Option<([u8; 16], u32)> {
        let (context, mut entry) = (self.context.get(), ibv_gid_entry::default());
        let size = size_of_val(&entry);
        // SAFETY: the context is open, and `entry` has `size` bytes.
        let typed =
            |query: QueryGidEntry| unsafe { query(context, port.into(), index.into(), &mut entry, 0, size) };
        match self.functions._ibv_query_gid_ex.map(typed) {
            Some(0) => {}
            Some(libc::ENODATA) => return None,
            _ => {
                // SAFETY: as above.
                if unsafe { (self.functions.ibv_query_gid)(context, port, index.into(), &mut entry.gid) } != 0
                {
                    return None;
                }
                let path =
                    format!("/sys/class/infiniband/{}/ports/{port}/gid_attrs/types/{index}", self.name);
                let is_v2 = std::fs::read_to_string(path).is_ok_and(|name| name.trim() == "RoCE v2");
                entry.gid_type = if is_v2 { IBV_GID_TYPE_ROCE_V2 } else { IBV_GID_TYPE_ROCE_V1 };
            }
        }
        (entry.gid.0 != [0; 16]).then_some((entry.gid.0, entry.gid_type))
    }

    pub(crate) fn query_partition(&self, port: u8, index: u16) -> Option<u16> {
        let mut key = 0;
        // SAFETY: the context is open.
        let returned =
            unsafe { (self.functions.ibv_query_pkey)(self.context.get(), port, index.into(), &mut key) };
        (returned == 0).then_some(u16::from_be(key))
    }

    /// Takes the asynchronous events, and leaves a flag for each that somebody acts on.
    pub(crate) fn handle_events(&self) {
        let mut event = ibv_async_event::default();
        // SAFETY: the context is open, each event is acknowledged once, and its name is static. Until then, the object
        // that it is about cannot be destroyed.
        unsafe {
            while (self.functions.ibv_get_async_event)(self.context.get(), &mut event) == 0 {
                let what = text((self.functions.ibv_event_type_str)(event.event_type));
                match event.event_type {
                    IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR | IBV_EVENT_DEVICE_FATAL => {
                        tracing::error!("{} has failed: {what}", self.name);
                        self.broken.store(true, Relaxed);
                    }
                    IBV_EVENT_PORT_ERR => {
                        tracing::info!("{}: {what}", self.name);
                        self.has_lost_port.store(true, Relaxed);
                    }
                    IBV_EVENT_QP_LAST_WQE_REACHED => QueuePair::handle_last_wqe(event.element as *mut ibv_qp),
                    _ => tracing::debug!("{}: {what}", self.name),
                }
                (self.functions.ibv_ack_async_event)(&mut event);
            }
        }
    }

    pub(crate) fn is_broken(&self) -> bool {
        self.broken.load(Relaxed)
    }

    /// The error for a work completion's `IBV_WC` status.
    pub(crate) fn status_error(&self, status: u32) -> Error {
        // SAFETY: the function returns a static string for any value.
        Error::Unusable(unsafe { text((self.functions.ibv_wc_status_str)(status)) })
    }
}

/// # Safety
/// `string` is a C string.
unsafe fn text(string: *const c_char) -> String {
    // SAFETY: by the caller's promise.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}

pub(crate) fn set_nonblocking(descriptor: BorrowedFd<'_>) -> Result<()> {
    rustix::io::ioctl_fionbio(descriptor, true).map_err(Error::system("ioctl(FIONBIO)"))
}
