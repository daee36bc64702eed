//! Yama's exception, which lets neighbours copy to and from this process.

use std::sync::Once;

/// Lets the user's other processes reach our memory where Yama would allow only our ancestors to.
pub(crate) fn admit_neighbours() {
    static ONCE: Once = Once::new();
    if std::fs::read("/proc/sys/kernel/yama/ptrace_scope").is_ok_and(|scope| scope.starts_with(b"1")) {
        ONCE.call_once(|| {
            tracing::debug!("letting this user's processes read and write our memory, despite Yama")
        });
        let _ = rustix::process::set_ptracer(rustix::process::PTracer::Any);
    }
}
