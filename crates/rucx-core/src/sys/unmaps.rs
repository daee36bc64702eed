//! Learns from the kernel when the pages behind private, anonymous memory are replaced.
//!
//! A userfaultfd reports `munmap`, `mremap`, `brk`, `madvise` and mappings made over others, whoever calls them. It is
//! registered for write protection, which is never turned on, so it sees no page fault. The kernel cannot vouch for a file's
//! pages or for shared ones, so those are not watched.
//!
//! Each such call waits until our thread has read its event, perhaps holding the allocator's lock. So that thread never
//! allocates, and neither does whoever holds a lock that it takes.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use linux_raw_sys::general::{
    UFFD_API, UFFD_EVENT_REMAP, UFFD_EVENT_REMOVE, UFFD_EVENT_UNMAP, UFFD_FEATURE_EVENT_REMAP,
    UFFD_FEATURE_EVENT_REMOVE, UFFD_FEATURE_EVENT_UNMAP, UFFD_USER_MODE_ONLY, UFFDIO_REGISTER_MODE_WP,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_CONTINUE, UFFDIO_REGISTER};
use rangemap::{RangeMap, RangeSet};
use rustix::event::{EventfdFlags, PollFd, PollFlags};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags};
use rustix::param::page_size;
use rustix_futex_sync::Mutex;
use zerocopy::IntoBytes;

use super::fork::{self, Descriptor};
use super::{Thread, coarse_millis, spawn_without_signals};

/// How many changes are kept apart until they are taken. Further ones are merged into the last.
const MAX_CHANGES: usize = 1024;
/// For how long a mapping that cannot be watched is not looked up again.
const REFUSAL_MILLIS: u64 = 1000;
/// How often a check is tried while another thread is changing some mapping.
const TRIES: usize = 16;

struct Change {
    pages: Range<usize>,
    /// The mapping is gone, and not only its pages.
    is_unmapped: bool,
}

struct Shared {
    events: Descriptor,
    /// Becomes readable when the thread is to end.
    stop: Descriptor,
    is_stopping: AtomicBool,
    /// Locked from before an event is read, since its call returns then.
    changes: Mutex<Vec<Change>>,
}

pub(crate) struct UnmapMonitor {
    shared: Arc<Shared>,
    thread: Option<Thread>,
    /// Takes turns with the thread's list.
    spare: Vec<Change>,
    /// The kernel's mappings that are watched, each with its start, which keeps neighbours apart.
    watched: RangeMap<usize, usize>,
    refused: RangeSet<usize>,
    refused_at: u64,
}

impl UnmapMonitor {
    /// Fails where userfaultfd is forbidden, and before Linux 5.13.
    pub fn start() -> io::Result<Self> {
        let events = fork::postpone(|| {
            let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | UFFD_USER_MODE_ONLY as i32;
            // SAFETY: the call has no preconditions, and the descriptor is new.
            match unsafe { libc::syscall(libc::SYS_userfaultfd, flags) } {
                // SAFETY: as above.
                number @ 0.. => Ok(Descriptor::new(unsafe { OwnedFd::from_raw_fd(number as i32) })),
                _ => Err(io::Error::last_os_error()),
            }
        })?;
        let stop =
            Descriptor::new(rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let changes = Mutex::new(Vec::with_capacity(MAX_CHANGES));
        let shared = Arc::new(Shared { events, stop, is_stopping: false.into(), changes });
        let features = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP;
        shared.control(UFFDIO_API, [UFFD_API.into(), features.into(), 0, 0])?;
        let own = shared.clone();
        let thread = Some(spawn_without_signals("rucx-unmaps", move || own.run())?);
        let (spare, watched, refused) = (Vec::with_capacity(MAX_CHANGES), RangeMap::new(), RangeSet::new());
        let mut monitor = Self { shared, thread, spare, watched, refused, refused_at: 0 };
        monitor.try_out().map(|()| monitor)
    }

    /// Makes sure that this kernel answers as [`Shared::is_watched`] expects, and reports an unmapping.
    fn try_out(&mut self) -> io::Result<()> {
        let (page, rights) = (page_size(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the mapping is new, and nothing touches it.
        let start =
            unsafe { rustix::mm::mmap_anonymous(std::ptr::null_mut(), 2 * page, rights, MapFlags::PRIVATE) }?;
        let (first, both) = (start.addr()..start.addr() + page, start.addr()..start.addr() + 2 * page);
        let registered = self.shared.register(&first);
        let answers = [&first, &both].map(|pages| self.shared.is_watched(pages));
        // SAFETY: as above.
        unsafe { rustix::mm::munmap(start, 2 * page) }?;
        registered?;
        let mut is_reported = false;
        self.take_changes(|pages| is_reported |= pages.contains(&first.start));
        if answers == [Some(true), Some(false)] && is_reported { Ok(()) } else { Err(Errno::NOSYS.into()) }
    }

    /// Whether the kernel will tell when the pages of `bytes` are replaced. Before that, `stale` is shown all the memory whose
    /// pages may have been replaced since it was watched.
    pub fn watch(&mut self, bytes: &Range<usize>, mut stale: impl FnMut(Range<usize>)) -> bool {
        let pages = bytes.start & !(page_size() - 1)..bytes.end.next_multiple_of(page_size());
        // `shmat` replaces a mapping with no event, and another thread's event may be yet to come. So the kernel is asked.
        let answer = self.watched.overlapping(&pages).try_fold(true, |all, (mapping, _)| {
            Some(
                all && self
                    .shared
                    .is_watched(&(mapping.start.max(pages.start)..mapping.end.min(pages.end)))?,
            )
        });
        self.take_changes(&mut stale);
        match answer {
            Some(true) if self.has_record_of(&pages) => true,
            Some(_) => self.add(&pages, stale).is_some(),
            None => false,
        }
    }

    fn has_record_of(&self, pages: &Range<usize>) -> bool {
        self.watched.gaps(pages).next().is_none()
    }

    /// Watches the mappings that hold `pages`. Each is taken whole: splitting one would make the program's `mremap` of it fail.
    #[cold]
    fn add(&mut self, pages: &Range<usize>, mut stale: impl FnMut(Range<usize>)) -> Option<()> {
        if coarse_millis() - self.refused_at >= REFUSAL_MILLIS {
            (self.refused, self.refused_at) = (RangeSet::new(), coarse_millis());
        }
        if self.refused.overlaps(pages) {
            return None;
        }
        let mut next = pages.start;
        for line in BufReader::new(File::open("/proc/self/maps").ok()?).split(b'\n') {
            let (mapping, is_private) = parse_mapping(&String::from_utf8_lossy(&line.ok()?))?;
            if mapping.end <= next {
                continue;
            } else if mapping.start > next {
                return None;
            }
            if !(is_private && self.has_record_of(&mapping) && self.shared.is_watched(&mapping)?) {
                if is_private || self.watched.overlaps(&mapping) {
                    self.watched.remove(mapping.clone());
                    stale(mapping.clone());
                }
                if !is_private || self.shared.register(&mapping).is_err() {
                    self.refused.insert(mapping);
                    return None;
                }
            }
            next = mapping.end;
            self.watched.insert(mapping.clone(), mapping.start);
            if next >= pages.end {
                return Some(());
            }
        }
        None
    }

    /// Shows `stale` the memory whose pages have been replaced since the last call.
    pub fn take_changes(&mut self, mut stale: impl FnMut(Range<usize>)) {
        std::mem::swap(&mut *self.shared.changes.lock(), &mut self.spare);
        for Change { pages, is_unmapped } in self.spare.drain(..) {
            if is_unmapped {
                self.watched.remove(pages.clone());
            }
            stale(pages);
        }
    }
}

impl Drop for UnmapMonitor {
    fn drop(&mut self) {
        // A thread frees its stack as it ends, which may be an event that nobody is left to read. So the userfaultfd is
        // closed first, by a way that leaves its number valid.
        let Shared { events, stop, is_stopping, .. } = &*self.shared;
        is_stopping.store(true, SeqCst);
        // SAFETY: both numbers are ours, and stay open.
        unsafe { libc::dup3(stop.as_fd().as_raw_fd(), events.as_fd().as_raw_fd(), libc::O_CLOEXEC) };
        _ = rustix::io::write(stop, &1_u64.to_ne_bytes());
        self.thread.take().into_iter().for_each(Thread::join);
    }
}

impl Shared {
    /// Each request that we make takes a structure of up to four words.
    fn control(&self, request: u32, mut words: [u64; 4]) -> io::Result<()> {
        // SAFETY: the kernel reads and writes only the words. None of the requests changes what memory holds.
        let returned =
            unsafe { libc::ioctl(self.events.as_fd().as_raw_fd(), request as _, words.as_mut_ptr()) };
        if returned == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    fn register(&self, pages: &Range<usize>) -> io::Result<()> {
        self.control(
            UFFDIO_REGISTER,
            [pages.start as u64, pages.len() as u64, UFFDIO_REGISTER_MODE_WP.into(), 0],
        )
    }

    /// Whether `pages` lie in one anonymous mapping that is watched, or `None` while some event is unread.
    ///
    /// `UFFDIO_CONTINUE` looks the mapping up, and then refuses an anonymous one, so it takes the same short time for any length.
    fn is_watched(&self, pages: &Range<usize>) -> Option<bool> {
        for _ in 0..TRIES {
            let result = self.control(UFFDIO_CONTINUE, [pages.start as u64, pages.len() as u64, 0, 0]);
            match result.err().and_then(|error| error.raw_os_error()) {
                Some(libc::EAGAIN) => std::thread::yield_now(),
                errno => return Some(errno == Some(libc::EINVAL)),
            }
        }
        None
    }

    fn run(&self) {
        while !self.is_stopping.load(SeqCst) {
            let mut descriptors = [&self.events, &self.stop].map(|own| PollFd::new(own, PollFlags::IN));
            _ = rustix::event::poll(&mut descriptors, None);
            let (mut changes, mut message) = (self.changes.lock(), [0_u64; 4]);
            if rustix::io::read(&self.events, message.as_mut_bytes()) != Ok(size_of_val(&message)) {
                continue;
            }
            let [_, first, second, length] = message.map(|word| word as usize);
            match u32::from(message.as_bytes()[0]) {
                UFFD_EVENT_REMOVE => note(&mut changes, first..second, false),
                UFFD_EVENT_UNMAP => note(&mut changes, first..second, true),
                UFFD_EVENT_REMAP => {
                    [first, second].into_iter().for_each(|at| note(&mut changes, at..at + length, true))
                }
                _ => {}
            }
        }
    }
}

/// Adds a change without allocating.
fn note(changes: &mut Vec<Change>, pages: Range<usize>, is_unmapped: bool) {
    match changes.get_mut(MAX_CHANGES - 1) {
        _ if pages.is_empty() => {}
        Some(last) => {
            last.pages = last.pages.start.min(pages.start)..last.pages.end.max(pages.end);
            last.is_unmapped |= is_unmapped;
        }
        None => changes.push(Change { pages, is_unmapped }),
    }
}

/// The addresses in a line of `/proc/self/maps`, and whether they are writable, private and of no file.
fn parse_mapping(line: &str) -> Option<(Range<usize>, bool)> {
    let mut fields = line.split(' ');
    let ((start, end), rights, inode) = (fields.next()?.split_once('-')?, fields.next()?, fields.nth(2)?);
    let addresses = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
    Some((addresses, rights.starts_with("rw") && rights.ends_with('p') && inode == "0"))
}
