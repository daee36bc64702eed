//! The library's log, and `ucs_log_dispatch`, through which clients such as UCXX write their own lines to it.

use std::ffi::{c_char, c_uint, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rucx_core::Config;
use tracing::Level;

use crate::abi::*;
use crate::boundary::{Text, entry_point};

static STARTED: AtomicBool = AtomicBool::new(false);

/// Directs the log as `config` says, unless that has been done.
pub fn start_with(config: &Config) {
    if !STARTED.swap(true, Relaxed)
        && let Err(error) = config.init_logging()
    {
        tracing::warn!("{error}");
    }
}

/// Makes sure of a log, for an error that may come before any context.
pub fn start() {
    if !STARTED.load(Relaxed) {
        start_with(&Config::load_for_ucp(None, None).unwrap_or_default());
    }
}

unsafe extern "C" {
    /// In `log.c`: formats the line and calls [`rucx_log_line`].
    fn rucx_log_format(
        file: *const c_char,
        line: c_uint,
        function: *const c_char,
        level: ucs_log_level_t,
        component: *const c_void,
        format: *const c_char,
        ...
    );
}

/// Stable Rust cannot define a variadic function, and exports none that C defines. So this one jumps to C,
/// with its arguments untouched.
#[unsafe(no_mangle)]
#[unsafe(naked)]
unsafe extern "C" fn ucs_log_dispatch() {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!("jmp {}", sym rucx_log_format);
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!("b {}", sym rucx_log_format);
    #[cfg(target_arch = "riscv64")]
    std::arch::naked_asm!("tail {}", sym rucx_log_format);
}

std::arch::global_asm!(".hidden rucx_log_line");

#[unsafe(no_mangle)]
unsafe extern "C" fn rucx_log_line(file: Text, line: c_uint, level: ucs_log_level_t, message: Text) {
    entry_point("ucs_log_dispatch", || {
        let (file, message) = (file.string().unwrap_or_default(), message.string().unwrap_or_default());
        let text = format!("{}:{line}: {message}", file.rsplit('/').next().unwrap_or_default());
        start();
        match level {
            ..=UCS_LOG_LEVEL_ERROR => tracing::error!("{text}"),
            UCS_LOG_LEVEL_WARN => tracing::warn!("{text}"),
            UCS_LOG_LEVEL_DIAG | UCS_LOG_LEVEL_INFO if tracing::enabled!(Level::INFO) => {
                tracing::info!("{text}")
            }
            _ if tracing::enabled!(Level::DEBUG) => tracing::debug!("{text}"),
            // The client has a level of its own, by which its user asked for this line.
            _ => Config::write_to_stderr(&(text + "\n")),
        }
        Ok(())
    })
}
