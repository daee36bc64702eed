//! The part of libibverbs' ABI that we use, under its C names, and the table of its functions.
//!
//! It is public so that a test can stand in for the library. `tests.rs` checks every field and
//! constant against rdma-core's header.
#![allow(unsafe_code, missing_docs, non_camel_case_types)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use crate::{Error, Result};

#[cfg(test)]
mod tests;
mod types;

pub use types::*;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// The library's exported functions. Those of the data path are in [`ibv_context_ops`].
        #[derive(Clone, Copy)]
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            /// Absent before rdma-core 32.
            pub _ibv_query_gid_ex: Option<QueryGidEntry>,
            /// Absent before rdma-core 25.
            pub ibv_reg_mr_iova: Option<RegisterAt>,
            /// Absent before rdma-core 28. It alone takes `IBV_ACCESS_RELAXED_ORDERING`.
            pub ibv_reg_mr_iova2: Option<RegisterAt>,
            /// Absent before rdma-core 34.
            pub ibv_reg_dmabuf_mr: Option<RegisterDmaBuf>,
            /// Absent before rdma-core 24.
            pub ibv_qp_to_qp_ex: Option<unsafe extern "C" fn(*mut ibv_qp) -> *mut ibv_qp_ex>,
            /// Absent before rdma-core 35.
            pub ibv_is_fork_initialized: Option<unsafe extern "C" fn() -> c_uint>,
        }

        impl Functions {
            /// # Safety
            /// `library` is libibverbs, and is never unloaded.
            unsafe fn find(library: &libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: each symbol has the type that `verbs.h` declares for it.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes())?,)*
                        _ibv_query_gid_ex: library.get(b"_ibv_query_gid_ex").ok().map(|symbol| *symbol),
                        ibv_reg_mr_iova: library.get(b"ibv_reg_mr_iova").ok().map(|symbol| *symbol),
                        ibv_reg_mr_iova2: library.get(b"ibv_reg_mr_iova2").ok().map(|symbol| *symbol),
                        ibv_reg_dmabuf_mr: library.get(b"ibv_reg_dmabuf_mr").ok().map(|symbol| *symbol),
                        ibv_qp_to_qp_ex: library.get(b"ibv_qp_to_qp_ex").ok().map(|symbol| *symbol),
                        ibv_is_fork_initialized: library.get(b"ibv_is_fork_initialized").ok().map(|symbol| *symbol),
                    })
                }
            }
        }
    };
}

pub type QueryGidEntry =
    unsafe extern "C" fn(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
pub type RegisterAt = unsafe extern "C" fn(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
pub type RegisterDmaBuf = unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
pub type QueryPort = unsafe extern "C" fn(*mut ibv_context, u8, *mut ibv_port_attr, usize) -> c_int;
pub type CreateQp = unsafe extern "C" fn(*mut ibv_context, *mut ibv_qp_init_attr_ex) -> *mut ibv_qp;

functions! {
    ibv_fork_init() -> c_int;
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
    ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event(*mut ibv_async_event);
    ibv_event_type_str(c_uint) -> *const c_char;
    ibv_wc_status_str(c_uint) -> *const c_char;
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_uint) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, c_uint);
    ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    ibv_destroy_srq(*mut ibv_srq) -> c_int;
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_uint) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    ibv_destroy_ah(*mut ibv_ah) -> c_int;
}

/// An implementation of verbs: the system's, or a test's.
#[derive(Clone, Copy)]
pub struct Library(pub(crate) &'static Functions);

impl Library {
    /// Loads `libibverbs.so.1`, once for the life of the process.
    pub fn system() -> Result<Self> {
        static LOADED: OnceLock<Result<Functions>> = OnceLock::new();
        // SAFETY: the library with this SONAME is libibverbs, and it is leaked.
        let load =
            || unsafe { Functions::find(Box::leak(Box::new(libloading::Library::new("libibverbs.so.1")?))) };
        let explain = |error| Error::Unusable(format!("{error}; install rdma-core to use RDMA devices"));
        LOADED.get_or_init(|| load().map_err(explain)).as_ref().map(Self).map_err(Error::clone)
    }

    /// Uses `functions` in place of the system's library.
    ///
    /// # Safety
    /// They keep the contracts in libibverbs' manual pages.
    pub unsafe fn injected(functions: &'static Functions) -> Self {
        Self(functions)
    }
}
