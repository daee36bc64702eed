//! One GPU's copies: a fixed pool of pinned chunks, and a stream for each direction.
//!
//! A transfer may hold chunks while it waits for its peer, but never the last few. Without one, it keeps its
//! piece in ordinary memory, and the copier passes that through a chunk for just as long as the GPU needs. So a
//! stalled peer slows other transfers by a `memcpy`, and stops none.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{ptr, slice};

use rustix_futex_sync::Mutex;

use super::driver::{Chunk, DeviceContext, Owner, Pool, Stream};
use crate::Result;
use crate::memory::{CopyGuard, Denial};

/// The most that one copy moves between the GPU and the host.
pub(crate) const PIECE: usize = 512 << 10;
const CHUNKS: u32 = 32;
/// How many chunks cannot be held.
const RESERVED: usize = 4;
/// Workers stop reading their links while this much has been received and waits for a chunk.
const MAX_BACKLOG: usize = 4 << 20;
/// What a waiting copy costs beyond its bytes.
const OVERHEAD: usize = 256;

static BACKLOG: AtomicUsize = AtomicUsize::new(0);

pub(super) fn is_backlog_full() -> bool {
    BACKLOG.load(Relaxed) >= MAX_BACKLOG
}

/// The host's side of a copy.
pub(super) enum HostBuffer {
    Pinned(Box<dyn Chunk>),
    Pageable(Vec<u8>),
}

impl HostBuffer {
    /// Fails if the application has destroyed `context`, which frees its pinned memory.
    pub fn bytes(&mut self, context: &dyn DeviceContext) -> Result<&mut [u8]> {
        match self {
            Self::Pageable(bytes) => Ok(bytes),
            Self::Pinned(chunk) => {
                context.check()?;
                let start = ptr::with_exposed_provenance_mut(chunk.address() as usize);
                // SAFETY: we have sole use of the chunk, since a running copy would own it.
                Ok(unsafe { slice::from_raw_parts_mut(start, PIECE) })
            }
        }
    }
}

/// The completion of one copy, which any thread may signal.
#[derive(Clone, Default)]
pub(super) struct CopyEvent(Arc<EventState>);

#[derive(Default)]
struct EventState {
    is_complete: AtomicBool,
    result: Mutex<Option<Result<Option<HostBuffer>>>>,
}

impl CopyEvent {
    pub fn is_complete(&self) -> bool {
        // Pairs with the release in `Copy::complete`.
        self.0.is_complete.load(Acquire)
    }

    /// The result, once. That of a copy to the host has its bytes.
    pub fn take(&self) -> Option<Result<Option<HostBuffer>>> {
        if self.is_complete() { self.0.result.lock().take() } else { None }
    }
}

pub(super) enum Direction {
    ToDevice(HostBuffer),
    ToHost(HostBuffer),
    /// `import` and `guard` are dropped as soon as the copy is complete.
    DeviceToDevice {
        from: u64,
        import: Option<Owner>,
        guard: Option<Arc<dyn CopyGuard>>,
    },
}

struct Copy {
    direction: Direction,
    /// The GPU's side, or the destination if both are.
    address: u64,
    length: usize,
    /// The chunk that pageable bytes are passing through.
    bounce: Option<HostBuffer>,
    event: CopyEvent,
}

impl Copy {
    /// What it adds to [`BACKLOG`] while it waits.
    fn backlog(&self) -> usize {
        match &self.direction {
            Direction::ToDevice(HostBuffer::Pageable(bytes)) => bytes.len() + OVERHEAD,
            _ => 0,
        }
    }

    fn complete(self, result: Result<()>, context: &dyn DeviceContext) {
        let Self { direction, length, bounce, event, .. } = self;
        let result = result.and_then(|()| match (direction, bounce) {
            (Direction::ToHost(HostBuffer::Pageable(_)), Some(mut bounce)) => {
                Ok(Some(HostBuffer::Pageable(bounce.bytes(context)?[..length].to_vec())))
            }
            (Direction::ToHost(host), _) => Ok(Some(host)),
            (Direction::DeviceToDevice { import, guard, .. }, _) => {
                drop(import);
                // The peer may have closed its region in mid-copy, and the bytes then mean nothing.
                if guard.is_none_or(|guard| guard.is_intact()) {
                    Ok(None)
                } else {
                    Err(Denial::Unknown.into())
                }
            }
            (Direction::ToDevice(_), _) => Ok(None),
        });
        *event.0.result.lock() = Some(result);
        event.0.is_complete.store(true, Release);
    }
}

/// A stream, and the copies that it is making, oldest first.
struct Queue {
    /// Declared first: dropping it waits for the copies, whose host memory must outlive that.
    stream: Box<dyn Stream>,
    running: VecDeque<Copy>,
}

pub(super) struct Copier {
    /// One for each [`Direction`], so that the device's copy engines overlap.
    queues: [Queue; 3],
    /// The copies that wait for a chunk, and those that may not overtake them.
    waiting: VecDeque<Copy>,
    pool: Box<dyn Pool>,
    context: Arc<dyn DeviceContext>,
}

impl Copier {
    pub fn new(context: Arc<dyn DeviceContext>) -> Result<Self> {
        let queue = || context.create_stream().map(|stream| Queue { stream, running: VecDeque::new() });
        Ok(Self {
            queues: [queue()?, queue()?, queue()?],
            waiting: VecDeque::new(),
            pool: context.create_pool(CHUNKS, PIECE)?,
            context,
        })
    }

    /// A chunk to keep for any time, if one can be spared.
    pub fn hold(&mut self) -> Option<HostBuffer> {
        if self.pool.available() <= RESERVED {
            self.advance();
        }
        if self.pool.available() > RESERVED { self.pool.take().map(HostBuffer::Pinned) } else { None }
    }

    /// Submits a copy. Those in one direction are made in order.
    ///
    /// # Safety
    /// The `length` bytes at each GPU address must stay valid until the copy is complete. To or from the host,
    /// `length` is at most [`PIECE`].
    pub unsafe fn copy(&mut self, direction: Direction, address: u64, length: usize) -> CopyEvent {
        let event = CopyEvent::default();
        let copy = Copy { direction, address, length, bounce: None, event: event.clone() };
        BACKLOG.fetch_add(copy.backlog(), Relaxed);
        self.waiting.push_back(copy);
        self.start_waiting();
        event
    }

    /// Completes the copies that the device has made, and starts more. Returns whether none is left.
    pub fn advance(&mut self) -> bool {
        for Queue { stream, running } in &mut self.queues {
            while let Some(result) = stream.poll()
                && let Some(copy) = running.pop_front()
            {
                copy.complete(result, &*self.context);
            }
        }
        self.start_waiting();
        self.waiting.is_empty() && self.queues.iter().all(|queue| queue.running.is_empty())
    }

    /// The events of the copies that are not complete.
    pub fn pending(&self) -> Vec<CopyEvent> {
        let running = self.queues.iter().flat_map(|queue| &queue.running);
        running.chain(&self.waiting).map(|copy| copy.event.clone()).collect()
    }

    fn start_waiting(&mut self) {
        while let Some(copy) = self.waiting.front_mut() {
            // With pageable memory the driver's asynchronous copy would block.
            if let Direction::ToDevice(HostBuffer::Pageable(_)) | Direction::ToHost(HostBuffer::Pageable(_)) =
                copy.direction
            {
                let Some(chunk) = self.pool.take() else { return };
                copy.bounce = Some(HostBuffer::Pinned(chunk));
            }
            let Some(mut copy) = self.waiting.pop_front() else { return };
            BACKLOG.fetch_sub(copy.backlog(), Relaxed);
            match self.start(&mut copy) {
                Ok(queue) => self.queues[queue].running.push_back(copy),
                Err(error) => copy.complete(Err(error), &*self.context),
            }
        }
    }

    /// Returns the index of the queue whose stream has taken the copy.
    fn start(&mut self, Copy { direction, address, length, bounce, .. }: &mut Copy) -> Result<usize> {
        let context = &*self.context;
        let start_of = |host: &mut HostBuffer| host.bytes(context).map(|bytes| bytes.as_mut_ptr() as u64);
        if let (Direction::ToDevice(HostBuffer::Pageable(bytes)), Some(bounce)) =
            (&mut *direction, &mut *bounce)
        {
            bounce.bytes(context)?[..*length].copy_from_slice(&std::mem::take(bytes)[..*length]);
        }
        let (queue, to, from) = match direction {
            Direction::ToDevice(host) => (0, *address, start_of(bounce.as_mut().unwrap_or(host))?),
            Direction::ToHost(host) => (1, start_of(bounce.as_mut().unwrap_or(host))?, *address),
            Direction::DeviceToDevice { from, .. } => (2, *address, *from),
        };
        // SAFETY: the copy owns its host memory, and the caller of `copy` vouched for the rest.
        unsafe { self.queues[queue].stream.copy(to, from, *length) }?;
        Ok(queue)
    }
}
