//! How much more memory `ulimit -d` and `ulimit -v` let the process map.

use std::fs::File;
use std::io::Read;

use rustix::process::{Resource, getrlimit};

/// `None` if there is no limit. It is 0 if there is one and `/proc` does not tell what has been used of it.
pub(crate) fn room() -> Option<u64> {
    let limits = [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current);
    if limits == [None; 2] {
        return None;
    }
    let used = mapped_bytes().unwrap_or([u64::MAX; 2]);
    limits.into_iter().zip(used).filter_map(|(limit, used)| Some(limit?.saturating_sub(used))).min()
}

/// The size of all mappings, and that of data and stack. This allocates nothing, since memory may have run out.
fn mapped_bytes() -> Option<[u64; 2]> {
    let mut line = [0; 160];
    let length = File::open("/proc/self/statm").ok()?.read(&mut line).ok()?;
    let line = str::from_utf8(&line[..length]).ok()?;
    let field = |index| line.split(' ').nth(index)?.parse::<u64>().ok();
    Some([field(0)?, field(5)?].map(|pages| pages * rustix::param::page_size() as u64))
}
