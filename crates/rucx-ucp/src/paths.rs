//! What an endpoint can say of itself: its addresses, its paths and their speed.

use std::ffi::{CString, c_char};

use rucx_core::{EndpointInfo, Interface, Path, PathState, Result};

use crate::abi::*;
use crate::boundary::{CFile, Fields, apply, entity_name, export, invalid};
use crate::endpoint::Endpoint;
use crate::socket;
use crate::worker::with_state;

/// Runs `body` with the worker locked, since the lock guards the endpoint's cells.
fn inspect<R>(ep: &Endpoint, body: impl FnOnce(EndpointInfo) -> Result<R>) -> Result<R> {
    let (core, id) = Endpoint::route(Some(ep))?;
    with_state(core, |state| body(state.engine.endpoint_info(id)?))
}

fn in_use(info: &EndpointInfo) -> impl Iterator<Item = &Path> {
    info.paths.iter().filter(|path| !matches!(path.state, PathState::PassedOver(_)))
}

fn name(ep: &Endpoint) -> String {
    ep.name.borrow().clone().unwrap_or_else(|| format!("{:p}", ep.handle()))
}

/// `text` as a C string that lasts as long as the endpoint.
fn intern(ep: &Endpoint, text: &str) -> *const c_char {
    let mut interned = ep.interned.borrow_mut();
    let index = interned.iter().position(|known| known.as_bytes() == text.as_bytes()).unwrap_or_else(|| {
        interned.push(CString::new(text).unwrap_or_default());
        interned.len() - 1
    });
    interned[index].as_ptr()
}

/// Fills the caller's array, under UCX's names.
fn list(ep: &Endpoint, info: &EndpointInfo, array: ucp_transports_t) -> Result<ucp_transports_t> {
    if array.entries.is_null() && array.num_entries > 0 {
        return Err(invalid("`transports.entries` is null"));
    }
    let mut count = 0;
    for path in in_use(info).take(array.num_entries as usize) {
        let (transport, device) = match path.transport {
            "self" => ("self", "memory"),
            "shm" => ("posix", "memory"),
            "rc" => ("rc_verbs", path.device.as_str()),
            "ud" => ("ud_verbs", path.device.as_str()),
            transport => (transport, path.device.as_str()),
        };
        let entry =
            ucp_transport_entry_t { transport_name: intern(ep, transport), device_name: intern(ep, device) };
        // SAFETY: the caller vouches for `num_entries` entries of its own size, which is not exceeded.
        unsafe {
            let to = array.entries.byte_add(count * array.entry_size).cast::<u8>();
            to.copy_from_nonoverlapping((&raw const entry).cast(), size_of_val(&entry).min(array.entry_size));
        }
        count += 1;
    }
    Ok(ucp_transports_t { num_entries: count as u32, ..array })
}

#[apply(export)]
fn ucp_ep_query(ep: &Endpoint, attr: Fields<ucp_ep_attr_t>) -> Result<ucs_status_t> {
    inspect(ep, |info| {
        attr.name().set(entity_name(&name(ep)));
        attr.user_data().set(ep.user_data.get().unwrap_or_default());
        if let Some(array) = attr.transports().get() {
            attr.transports().set(list(ep, &info, array)?);
        }
        let addresses = [(attr.local_sockaddr(), info.local), (attr.remote_sockaddr(), info.remote)];
        if addresses.iter().any(|(field, address)| field.is_present() && address.is_none()) {
            return Ok(UCS_ERR_NOT_CONNECTED);
        }
        for (field, address) in addresses {
            if let Some(address) = address {
                field.set(socket::to_c(address));
            }
        }
        Ok(UCS_OK)
    })
}

#[apply(export)]
fn ucp_ep_print_info(ep: &Endpoint, stream: CFile) -> Result<()> {
    inspect(ep, |info| {
        let state = match &info.failure {
            Some(error) => format!("failed: {error}"),
            None => if info.connected { "connected" } else { "connecting" }.to_owned(),
        };
        let paths = info.paths.iter().map(|path| format!("{path}\n")).collect::<String>();
        stream.print_block(
            &format!("UCP endpoint '{}': {state}", name(ep)),
            &(paths + &info.counters.to_string()),
        );
        Ok(())
    })
}

/// A path's latency in seconds and its bytes a second: orders of magnitude, or the link's stated speed.
fn model(path: Option<&Path>) -> (f64, f64) {
    let link_speed =
        |path: &Path| Interface::all().ok()?.iter().find(|found| found.name == path.device)?.speed();
    match path.map(|path| path.transport) {
        Some("self") => (1e-7, 1e10),
        Some("shm") => (3e-7, 1e10),
        Some("rc" | "ud") => (2e-6, 1e10),
        _ => match path.and_then(link_speed) {
            Some(megabits @ 1..) => (1e-5, megabits as f64 * 125e3),
            _ => (1e-5, 1e9),
        },
    }
}

#[apply(export)]
fn ucp_ep_evaluate_perf(
    ep: &Endpoint,
    param: Fields<ucp_ep_evaluate_perf_param_t>,
    attr: Fields<ucp_ep_evaluate_perf_attr_t>,
) -> Result<ucs_status_t> {
    let size = param.message_size().required()?;
    inspect(ep, |info| {
        let (latency, main) = model(in_use(&info).next());
        let rails: f64 = in_use(&info).skip(1).map(|path| model(Some(path)).1).sum();
        attr.estimated_time().set(latency + size as f64 / (main + rails));
        Ok(UCS_OK)
    })
}
