//! Keeps room for our descriptors, one or more for each peer: under the soft limit, and in the kernel's table.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The kernel's table starts with 64 places and doubles when it is full. In a process with threads each doubling
/// stalls for about 10 ms, so we go to this size, which takes 32 KiB, in one step.
const WIDE_TABLE: u64 = 4096;

/// Doubles the soft limit once a new descriptor is in its last quarter, and widens the table if that is nearly full.
/// The limit stays as it is until then, since programs that use `select` count on it.
pub(super) fn keep_room_above(descriptor: BorrowedFd<'_>) {
    let (number, limit) = (descriptor.as_raw_fd() as u64, getrlimit(Resource::Nofile));
    if limit.current.is_some_and(|soft| number >= soft / 4 * 3) {
        double_limit();
    }
    let next_eight = (number + 1).next_multiple_of(8);
    if (64..WIDE_TABLE).contains(&next_eight) && next_eight.is_power_of_two() {
        widen_table(descriptor);
    }
}

/// Doubles the soft limit as far as the hard one lets it, and returns whether it has grown.
pub(crate) fn double_limit() -> bool {
    let Rlimit { current: Some(soft), maximum } = getrlimit(Resource::Nofile) else { return false };
    let wanted = soft.saturating_mul(2).min(maximum.unwrap_or(u64::MAX));
    let grown =
        wanted > soft && setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum }).is_ok();
    if grown {
        tracing::debug!("raised the soft limit on descriptors from {soft} to {wanted}");
    }
    grown
}

/// Widens the table now if that is instant, as it is while the process has one thread.
pub(crate) fn widen_table_if_alone() {
    // The directory has two links, and one for each thread.
    if let Ok(threads) = File::open("/proc/self/task")
        && threads.metadata().is_ok_and(|status| status.nlink() == 3)
    {
        widen_table(threads.as_fd());
    }
}

fn widen_table(any: BorrowedFd<'_>) {
    let size = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(WIDE_TABLE);
    drop(rustix::io::fcntl_dupfd_cloexec(any, size as i32 - 1));
}
