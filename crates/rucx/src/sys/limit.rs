//! Keeps our descriptors, one or more for each peer, from using up the process's soft limit.

use std::os::fd::RawFd;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Doubles the soft limit, as far as the hard one lets it, once a new descriptor is in its last quarter.
/// It stays as it is until then, since programs that use `select` count on it.
pub(super) fn keep_room_above(descriptor: RawFd) {
    let Rlimit { current: Some(soft), maximum } = getrlimit(Resource::Nofile) else { return };
    let wanted = soft.saturating_mul(2).min(maximum.unwrap_or(u64::MAX));
    if descriptor as u64 >= soft / 4 * 3
        && wanted > soft
        && setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum }).is_ok()
    {
        tracing::debug!("raised the soft limit on descriptors from {soft} to {wanted}");
    }
}
