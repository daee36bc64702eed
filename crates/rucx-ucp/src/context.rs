//! The library's version, and contexts. Workers keep their context alive, so it may be cleaned up first.

use std::ffi::{CStr, c_char, c_uint};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use rucx_core::{Config, Error, ErrorKind, GpuWatch, Interface, Result};

use crate::abi::*;
use crate::boundary::{CFile, Fields, Out, apply, entity_name, entry_point, export, required};
use crate::endpoint::OwnedEndpoint;
use crate::request::{Record, RequestSpec};
use crate::{gpu, log, reserve, status};

const VERSION: &CStr = c"1.23.0";

pub struct Context {
    pub inner: rucx_core::Context,
    pub requests: RequestSpec,
    /// For mappings. Each worker has its own.
    pub gpus: Mutex<GpuWatch>,
    name: String,
    pub has_only_tags: bool,
    /// The endpoints that destroyed workers still had. A caller that closes one later comes to no harm.
    pub orphans: Mutex<Vec<OwnedEndpoint>>,
}

impl Context {
    /// Another reference to the context behind a handle.
    pub fn share(handle: NonNull<Self>) -> Arc<Self> {
        // SAFETY: a handle is a reference to the `Arc` that `ucp_init_version` made.
        unsafe {
            Arc::increment_strong_count(handle.as_ptr());
            Arc::from_raw(handle.as_ptr())
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_get_version(
    major: Option<Out<c_uint>>,
    minor: Option<Out<c_uint>>,
    release: Option<Out<c_uint>>,
) {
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

#[apply(export)]
fn ucp_lib_query(attr: Fields<ucp_lib_attr_t>) -> Result<ucs_status_t> {
    attr.max_thread_level().set(UCS_THREAD_MODE_MULTI);
    Ok(UCS_OK)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_init_version(
    major: c_uint,
    minor: c_uint,
    params: Option<Fields<ucp_params_t>>,
    config: Option<&Config>,
    context: Option<Out<*const Context>>,
) -> ucs_status_t {
    entry_point("ucp_init", || {
        let (params, context) = (required(params, "params")?, required(context, "context")?);
        reserve::check_creation("a context")?;
        // A copy, since the caller may release its configuration at once.
        let mut config = config.cloned().map_or_else(|| Config::load_for_ucp(None, None), Ok)?;
        log::start_with(&config);
        config.check_transports().map_err(|error| status::with(error, UCS_ERR_NO_DEVICE))?;
        if major != UCP_API_MAJOR || minor > UCP_API_MINOR {
            tracing::warn!("this program was built for UCP {major}.{minor}, and rucx implements {VERSION:?}");
        }
        let features = params.features().required()?;
        if let Some(count) = params.estimated_num_eps().get()
            && config.get("NUM_EPS").is_some_and(|value| value.eq_ignore_ascii_case("auto"))
        {
            config.set("NUM_EPS", &count.to_string())?;
        }
        let requests = RequestSpec::new(
            params.request_size().get().unwrap_or(0),
            params.request_init().get().flatten(),
            params.request_cleanup().get().flatten(),
        )?;
        let name = params.name().string();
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

/// Like UCX, fails if the settings leave nothing to use.
/// Programs then try another library.
fn check_devices(context: &rucx_core::Context) -> Result<()> {
    let config = context.config();
    let given = |name| config.get(name).unwrap_or_default();
    let (transports, devices) = (given("TLS"), given("NET_DEVICES"));
    if (transports, devices) == ("all", "all") {
        return Ok(());
    }
    // A sandbox may hide interfaces that work.
    if Interface::all().is_ok() && context.resources().is_empty() {
        let text = format!(
            "TLS={transports} and NET_DEVICES={devices} leave nothing to use on this host; `rucx info` says why"
        );
        return Err(Error::new(ErrorKind::InvalidSetting, text));
    }
    Ok(())
}

#[apply(export)]
fn ucp_cleanup(context: Option<NonNull<Context>>) -> Result<()> {
    // SAFETY: the caller gives up the reference that `ucp_init_version` gave it.
    drop(context.map(|context| unsafe { Arc::from_raw(context.as_ptr()) }));
    Ok(())
}

#[apply(export)]
fn ucp_context_query(context: &Context, attr: Fields<ucp_context_attr_t>) -> Result<ucs_status_t> {
    attr.request_size().set(Record::HEADROOM);
    attr.thread_mode().set(UCS_THREAD_MODE_MULTI);
    // Finding these out looks for the GPU's driver.
    if attr.memory_types().is_present() {
        attr.memory_types().set(gpu::usable_types(&context.inner));
    }
    attr.name().set(entity_name(&context.name));
    attr.device_counter_size().set(size_of::<u64>());
    Ok(UCS_OK)
}

#[apply(export)]
fn ucp_context_print_info(context: &Context, stream: CFile) -> Result<()> {
    stream.print(&format!("#\n# UCP context, served by rucx {}\n#\n", env!("CARGO_PKG_VERSION")));
    // Open MPI parses these lines.
    for (index, (transport, device)) in context.inner.resources().iter().enumerate() {
        stream.print(&format!(
            "#      resource {index:<2} :  md {index:<2} dev {index:<2} flags -- {transport}/{device}\n"
        ));
    }
    stream.print("#\n");
    Ok(())
}
