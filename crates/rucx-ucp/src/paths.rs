//! What an endpoint can say of itself: its addresses, its paths and their speed.

use std::ffi::{CString, c_char};

use rucx_core::{EndpointInfo, Interface, Path, PathState, Result};

use crate::abi::*;
use crate::boundary::{CFile, Fields, apply, entity_name, export, invalid, required};
use crate::endpoint::Endpoint;
use crate::socket;

/// Runs `body` with the worker locked.
fn inspect<R>(
    endpoint: Option<&Endpoint>,
    body: impl FnOnce(&Endpoint, EndpointInfo) -> Result<R>,
) -> Result<R> {
    let (core, id) = Endpoint::route(endpoint)?;
    core.with(|guard| {
        let info = guard.borrow().engine.endpoint_info(id)?;
        body(required(endpoint, "ep")?, info)
    })
}

fn in_use(info: &EndpointInfo) -> impl Iterator<Item = &Path> {
    info.paths.iter().filter(|path| !matches!(path.state, PathState::PassedOver(_)))
}

fn name(endpoint: &Endpoint) -> String {
    endpoint.name.borrow().clone().unwrap_or_else(|| format!("{:p}", endpoint.handle()))
}

/// `text` as a C string that lasts as long as the endpoint.
fn intern(endpoint: &Endpoint, text: &str) -> *const c_char {
    let mut texts = endpoint.texts.borrow_mut();
    let index = texts.iter().position(|known| known.as_bytes() == text.as_bytes()).unwrap_or_else(|| {
        texts.push(CString::new(text).unwrap_or_default());
        texts.len() - 1
    });
    texts[index].as_ptr()
}

/// Fills the caller's array, under UCX's names.
fn list(endpoint: &Endpoint, info: &EndpointInfo, room: ucp_transports_t) -> Result<ucp_transports_t> {
    if room.entries.is_null() && room.num_entries > 0 {
        return Err(invalid("`transports.entries` is null"));
    }
    let mut count = 0;
    for path in in_use(info).take(room.num_entries as usize) {
        let (transport, device) = match path.transport {
            "self" => ("self", "memory"),
            "shm" => ("posix", "memory"),
            "rc" => ("rc_verbs", path.device.as_str()),
            "ud" => ("ud_verbs", path.device.as_str()),
            transport => (transport, path.device.as_str()),
        };
        let entry = ucp_transport_entry_t {
            transport_name: intern(endpoint, transport),
            device_name: intern(endpoint, device),
        };
        // SAFETY: the caller vouches for `num_entries` entries of its own size, which is not exceeded.
        unsafe {
            let to = room.entries.byte_add(count * room.entry_size).cast::<u8>();
            to.copy_from_nonoverlapping((&raw const entry).cast(), size_of_val(&entry).min(room.entry_size));
        }
        count += 1;
    }
    Ok(ucp_transports_t { num_entries: count as u32, ..room })
}

#[apply(export)]
fn ucp_ep_query(endpoint: Option<&Endpoint>, attr: Fields<ucp_ep_attr_t>) -> Result<ucs_status_t> {
    inspect(endpoint, |endpoint, info| {
        attr.name().set(entity_name(&name(endpoint)));
        attr.user_data().set(endpoint.user_data.get().unwrap_or_default());
        if let Some(room) = attr.transports().get() {
            attr.transports().set(list(endpoint, &info, room)?);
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
fn ucp_ep_print_info(endpoint: Option<&Endpoint>, stream: CFile) -> Result<()> {
    inspect(endpoint, |endpoint, info| {
        let state = match &info.failure {
            Some(error) => format!("failed: {error}"),
            None => if info.connected { "connected" } else { "connecting" }.to_owned(),
        };
        stream.print(&format!("#\n# UCP endpoint '{}': {state}\n#\n", name(endpoint)));
        let paths = info.paths.iter().map(|path| format!("{path}\n")).collect::<String>();
        for line in (paths + &info.counters.to_string()).lines() {
            stream.print(&format!("#   {line}\n"));
        }
        stream.print("#\n");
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
        _ => (
            1e-5,
            path.and_then(link_speed)
                .filter(|&speed| speed > 0)
                .map_or(1e9, |megabits| megabits as f64 * 125e3),
        ),
    }
}

#[apply(export)]
fn ucp_ep_evaluate_perf(
    endpoint: Option<&Endpoint>,
    param: Fields<ucp_ep_evaluate_perf_param_t>,
    attr: Fields<ucp_ep_evaluate_perf_attr_t>,
) -> Result<ucs_status_t> {
    let size = param.message_size().required()?;
    inspect(endpoint, |_, info| {
        let (latency, main) = model(in_use(&info).next());
        let rails: f64 = in_use(&info).skip(1).map(|path| model(Some(path)).1).sum();
        attr.estimated_time().set(latency + size as f64 / (main + rails));
        Ok(UCS_OK)
    })
}
