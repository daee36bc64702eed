//! Transfers that GPU code starts. They need a network card that a GPU can drive, so no list can be made.
//! A counter in host memory is a plain word.

use std::ffi::c_void;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use rucx_core::Result;

use crate::abi::*;
use crate::boundary::{Fields, apply, export, required, unsupported};
use crate::gpu::check_host;

#[apply(export)]
fn ucp_device_local_mem_list_create(_params: *const c_void, _list: *mut c_void) -> Result<ucs_status_t> {
    Err(unsupported("transfers that GPU code starts"))
}

#[apply(export)]
fn ucp_device_remote_mem_list_create(_params: *const c_void, _list: *mut c_void) -> Result<ucs_status_t> {
    Err(unsupported("transfers that GPU code starts"))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_get_mem_list_length(_list: *const c_void) -> u32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_mem_list_release(_list: *mut c_void) {}

fn host_counter(
    params: Option<Fields<ucp_device_counter_params_t>>,
    counter: Option<&AtomicU64>,
) -> Result<&AtomicU64> {
    check_host(params.and_then(|params| params.mem_type().get()), "a counter")?;
    required(counter, "counter_ptr")
}

#[apply(export)]
fn ucp_device_counter_init(
    _worker: ucp_worker_h,
    params: Option<Fields<ucp_device_counter_params_t>>,
    counter: Option<&AtomicU64>,
) -> Result<ucs_status_t> {
    host_counter(params, counter)?.store(0, Release);
    Ok(UCS_OK)
}

#[apply(export)]
fn ucp_device_counter_read(
    _worker: ucp_worker_h,
    params: Option<Fields<ucp_device_counter_params_t>>,
    counter: Option<&AtomicU64>,
) -> Result<u64> {
    Ok(host_counter(params, counter)?.load(Acquire))
}
