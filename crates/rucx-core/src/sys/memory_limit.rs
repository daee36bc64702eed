//! How much more memory `ulimit -d` and `ulimit -v` let the process map.

use std::fs::File;
use std::io::Read;

use rustix::process::{Resource, getrlimit};

/// `None` if there is no limit, or if `/proc` does not tell how much of it is used.
pub(crate) fn room_under_limits() -> Option<usize> {
    let limits = [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current);
    if limits == [None; 2] {
        return None;
    }
    let rooms =
        limits.into_iter().zip(mapped_bytes()?).filter_map(|(limit, used)| Some(limit?.saturating_sub(used)));
    rooms.min()?.try_into().ok()
}

/// The size of all mappings, and that of data and stack. This allocates nothing, since memory may have run out.
fn mapped_bytes() -> Option<[u64; 2]> {
    let mut line = [0; 160];
    let length = File::open("/proc/self/statm").ok()?.read(&mut line).ok()?;
    let line = str::from_utf8(&line[..length]).ok()?;
    let field = |index| line.split(' ').nth(index)?.parse::<u64>().ok();
    Some([field(0)?, field(5)?].map(|pages| pages * rustix::param::page_size() as u64))
}
