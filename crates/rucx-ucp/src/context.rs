//! The library's version, and contexts. Workers keep their context alive, so it may be cleaned up first.

use std::ffi::{CStr, c_char, c_uint};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use rucx_core::{Config, Error, ErrorKind, Result};
use rucx_core::{GpuWatch, Interface};

use crate::abi::*;
use crate::boundary::{Fields, Out, Stream, Text, answer, entity_name, fill, read, required};
use crate::endpoint::OwnedEndpoint;
use crate::request::{Record, Shape};
use crate::{gpu, log, reserve, status};

const VERSION: &CStr = c"1.22.0";

pub struct Context {
    pub inner: rucx_core::Context,
    pub requests: Shape,
    /// For mappings. Each worker has its own.
    pub gpus: Mutex<GpuWatch>,
    name: String,
    pub has_only_tags: bool,
    /// The endpoints that destroyed workers still had. A caller that closes one later comes to no harm.
    pub orphans: Mutex<Vec<OwnedEndpoint>>,
}

impl Context {
    /// Another share in the context behind a handle.
    pub fn share(handle: NonNull<Self>) -> Arc<Self> {
        // SAFETY: a handle is a share of the `Arc` that `ucp_init_version` made.
        unsafe {
            Arc::increment_strong_count(handle.as_ptr());
            Arc::from_raw(handle.as_ptr())
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_get_version(major: Out<c_uint>, minor: Out<c_uint>, release: Out<c_uint>) {
    for (out, number) in [(major, UCP_API_MAJOR), (minor, UCP_API_MINOR), (release, 0)] {
        if let Some(out) = out {
            out.write(number);
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version_string() -> *const c_char {
    VERSION.as_ptr()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_lib_query(attr: Option<Fields<ucp_lib_attr_t>>) -> ucs_status_t {
    answer("ucp_lib_query", || {
        let attr = required(attr, "attr")?;
        fill!(attr.max_thread_level if UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL, UCS_THREAD_MODE_MULTI);
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_init_version(
    major: c_uint,
    minor: c_uint,
    params: Option<Fields<ucp_params_t>>,
    config: Option<&Config>,
    context: Out<*const Context>,
) -> ucs_status_t {
    answer("ucp_init", || {
        let (params, context) = (required(params, "params")?, required(context, "context")?);
        reserve::check_creation("a context")?;
        let mut config = config.cloned().map_or_else(|| Config::load_for_ucp(None, None), Ok)?;
        log::start_with(&config);
        config.check_transports().map_err(|error| status::with(error, UCS_ERR_NO_DEVICE))?;
        if major != UCP_API_MAJOR || minor > UCP_API_MINOR {
            tracing::warn!("this program was built for UCP {major}.{minor}, and rucx implements {VERSION:?}");
        }
        let features = required(read!(params.features if UCP_PARAM_FIELD_FEATURES), "features")?;
        if let Some(count) = read!(params.estimated_num_eps if UCP_PARAM_FIELD_ESTIMATED_NUM_EPS)
            && config.get("NUM_EPS").is_some_and(|value| value.eq_ignore_ascii_case("auto"))
        {
            config.set("NUM_EPS", &count.to_string())?;
        }
        let requests = Shape::new(
            read!(params.request_size if UCP_PARAM_FIELD_REQUEST_SIZE).unwrap_or(0),
            read!(params.request_init if UCP_PARAM_FIELD_REQUEST_INIT).flatten(),
            read!(params.request_cleanup if UCP_PARAM_FIELD_REQUEST_CLEANUP).flatten(),
        )?;
        let name = read!(params.name if UCP_PARAM_FIELD_NAME).and_then(|name| Text(name).string());
        let inner = rucx_core::Context::with_config(config).map_err(|error| match error.kind() {
            ErrorKind::Unsupported => status::with(error, UCS_ERR_NO_DEVICE),
            _ => error,
        })?;
        check_devices(&inner).map_err(|error| status::with(error, UCS_ERR_NO_DEVICE))?;
        let name = name.unwrap_or_else(|| "rucx".to_owned());
        tracing::info!(
            "rucx {} serves UCP {major}.{minor} to the context {name:?}",
            env!("CARGO_PKG_VERSION")
        );
        context.write(Arc::into_raw(Arc::new(Context {
            inner,
            requests,
            gpus: Mutex::default(),
            name,
            has_only_tags: features == UCP_FEATURE_TAG,
            orphans: Mutex::default(),
        })));
        Ok(UCS_OK)
    })
}

/// Like UCX, warns of each device that was asked for in vain, and fails if the settings leave nothing to use.
/// Programs take that as their cue to try another library.
fn check_devices(context: &rucx_core::Context) -> Result<()> {
    let config = context.config();
    let given = |name| config.get(name).unwrap_or_default();
    let (transports, devices) = (given("TLS"), given("NET_DEVICES"));
    if (transports, devices) == ("all", "all") {
        return Ok(());
    }
    // A sandbox may hide interfaces that work.
    let Ok(interfaces) = Interface::all() else { return Ok(()) };
    let resources = context.resources();
    let mut present: Vec<_> = interfaces.into_iter().map(|interface| interface.name).collect();
    present.extend(resources.iter().map(|(_, device)| device.clone()));
    for device in config.absent_devices(&present) {
        tracing::warn!(
            "NET_DEVICES lists {device:?}, and no such device can be used; `rucx info` lists them"
        );
    }
    if resources.is_empty() {
        let text = format!(
            "TLS={transports} and NET_DEVICES={devices} leave nothing to use on this host; `rucx info` says why"
        );
        return Err(Error::new(ErrorKind::InvalidSetting, text));
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_cleanup(context: Option<NonNull<Context>>) {
    answer("ucp_cleanup", || {
        // SAFETY: the caller gives up the share that `ucp_init_version` gave it.
        drop(context.map(|context| unsafe { Arc::from_raw(context.as_ptr()) }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_context_query(
    context: Option<&Context>,
    attr: Option<Fields<ucp_context_attr_t>>,
) -> ucs_status_t {
    answer("ucp_context_query", || {
        let (context, attr) = (required(context, "context")?, required(attr, "attr")?);
        fill!(attr.request_size if UCP_ATTR_FIELD_REQUEST_SIZE, Record::ROOM);
        fill!(attr.thread_mode if UCP_ATTR_FIELD_THREAD_MODE, UCS_THREAD_MODE_MULTI);
        fill!(attr.memory_types if UCP_ATTR_FIELD_MEMORY_TYPES, gpu::usable_types(&context.inner));
        fill!(attr.name if UCP_ATTR_FIELD_NAME, entity_name(&context.name));
        fill!(attr.device_counter_size if UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE, size_of::<u64>());
        Ok(UCS_OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_context_print_info(context: Option<&Context>, stream: Option<Stream>) {
    answer("ucp_context_print_info", || {
        let (context, stream) = (required(context, "context")?, required(stream, "stream")?);
        stream.print(&format!("#\n# UCP context, served by rucx {}\n#\n", env!("CARGO_PKG_VERSION")));
        // Open MPI parses these lines.
        for (index, (transport, device)) in context.inner.resources().iter().enumerate() {
            stream.print(&format!(
                "#      resource {index:<2} :  md {index:<2} dev {index:<2} flags -- {transport}/{device}\n"
            ));
        }
        stream.print("#\n");
        Ok(())
    })
}
