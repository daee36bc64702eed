//! One GPU's copies: a fixed pool of pinned chunks, a stream to the host, one from it, and several between devices.
//!
//! A transfer may hold chunks while it waits for its peer, but never the last few. Without one, it keeps its
//! piece in ordinary memory, and the copier passes that through a chunk for just as long as the GPU needs. So a
//! stalled peer slows other transfers by a `memcpy`, and stops none.
//!
//! A copy between devices starts at once if a stream is idle. Otherwise it gathers with others into a batch, which costs as
//! few calls as one copy, and starts when it is full or at the next [`Copier::advance`].

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{ptr, slice};

use rustix_futex_sync::Mutex;

use super::driver::{Chunk, DeviceContext, Pool, Stream, Transfer};
use super::ipc::Guard;
use crate::Result;
use crate::memory::Denial;

/// The most that one copy moves between the GPU and the host.
pub(crate) const PIECE: usize = 512 << 10;
const CHUNKS: u32 = 32;
/// How many chunks cannot be held.
const RESERVED: usize = 4;
/// Workers stop reading their links while this much has been received and waits for a chunk.
const MAX_BACKLOG: usize = 4 << 20;
/// What a waiting copy costs beyond its bytes.
const OVERHEAD: usize = 256;
/// The streams for copies between devices. A GPU has several copy engines, and its peers lie behind different links.
const PEER_STREAMS: usize = 4;
/// A batch starts once it has this many copies or bytes, so that the GPU works while the program asks for more.
const BATCH_COPIES: usize = 128;
const BATCH_BYTES: usize = 8 << 20;

// The indexes of the queues.
const TO_DEVICE: usize = 0;
const TO_HOST: usize = 1;
const FIRST_PEER: usize = 2;

static BACKLOG: AtomicUsize = AtomicUsize::new(0);

#[inline]
pub(super) fn is_backlog_full() -> bool {
    BACKLOG.load(Relaxed) >= MAX_BACKLOG
}

/// The host's side of a copy.
pub(super) enum HostBuffer {
    Pinned(Box<dyn Chunk>),
    Pageable(Vec<u8>),
}

impl HostBuffer {
    /// Where a stream finds a chunk. The stream itself fails if the chunk has gone with its context.
    fn address(&self) -> u64 {
        match self {
            Self::Pinned(chunk) => chunk.address(),
            Self::Pageable(_) => unreachable!("pageable bytes pass through a chunk"),
        }
    }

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
    /// `guard` is dropped as soon as the copy is complete.
    DeviceToDevice {
        from: u64,
        guard: Arc<Guard>,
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

    fn transfer(&self) -> Transfer {
        let host = |own| self.bounce.as_ref().unwrap_or(own).address();
        match &self.direction {
            Direction::ToDevice(own) => (self.address, host(own), self.length),
            Direction::ToHost(own) => (host(own), self.address, self.length),
            Direction::DeviceToDevice { from, .. } => (self.address, *from, self.length),
        }
    }

    /// Moves pageable bytes that are bound for the device into their chunk.
    fn fill_bounce(&mut self, context: &dyn DeviceContext) -> Result<()> {
        if let (Direction::ToDevice(HostBuffer::Pageable(bytes)), Some(bounce)) =
            (&mut self.direction, &mut self.bounce)
        {
            bounce.bytes(context)?[..self.length].copy_from_slice(&std::mem::take(bytes)[..self.length]);
        }
        Ok(())
    }

    fn complete(self, result: Result<()>, context: &dyn DeviceContext) {
        let Self { direction, length, bounce, event, .. } = self;
        let result = result.and_then(|()| match (direction, bounce) {
            (Direction::ToHost(HostBuffer::Pageable(_)), Some(mut bounce)) => {
                Ok(Some(HostBuffer::Pageable(bounce.bytes(context)?[..length].to_vec())))
            }
            (Direction::ToHost(host), _) => Ok(Some(host)),
            // The peer may have let go of its memory in mid-copy, and the bytes then mean nothing.
            (Direction::DeviceToDevice { guard, .. }, _) if !guard.is_intact() => Err(Denial::Unknown.into()),
            _ => Ok(None),
        });
        *event.0.result.lock() = Some(result);
        event.0.is_complete.store(true, Release);
    }
}

/// A stream, and the batches that it is making, oldest first.
struct Queue {
    /// Declared first: dropping it waits for the copies, whose host memory must outlive that.
    stream: Box<dyn Stream>,
    running: VecDeque<Vec<Copy>>,
}

pub(super) struct Copier {
    queues: Vec<Queue>,
    /// The copies to or from the host that wait for a chunk, and those that may not overtake them.
    waiting: VecDeque<Copy>,
    /// The next batch of copies between devices, and its bytes.
    gathered: (Vec<Copy>, usize),
    pool: Box<dyn Pool>,
    context: Arc<dyn DeviceContext>,
}

impl Copier {
    pub fn new(context: Arc<dyn DeviceContext>) -> Result<Self> {
        let queue = |_| context.create_stream().map(|stream| Queue { stream, running: VecDeque::new() });
        Ok(Self {
            queues: (0..FIRST_PEER + PEER_STREAMS).map(queue).collect::<Result<_>>()?,
            waiting: VecDeque::new(),
            gathered: Default::default(),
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

    /// Submits a copy. Those to the host are made in order, and so are those from it.
    ///
    /// # Safety
    /// The `length` bytes at each GPU address must stay valid until the copy is complete. To or from the host,
    /// `length` is at most [`PIECE`].
    pub unsafe fn copy(&mut self, direction: Direction, address: u64, length: usize) -> CopyEvent {
        let event = CopyEvent::default();
        let copy = Copy { direction, address, length, bounce: None, event: event.clone() };
        if let Direction::DeviceToDevice { .. } = copy.direction {
            self.gather(copy);
        } else {
            BACKLOG.fetch_add(copy.backlog(), Relaxed);
            self.waiting.push_back(copy);
            self.start_waiting();
        }
        event
    }

    /// Completes the copies that the device has made, and starts more. Returns whether none is left.
    pub fn advance(&mut self) -> bool {
        for Queue { stream, running } in &mut self.queues {
            while let Some(result) = stream.poll()
                && let Some(batch) = running.pop_front()
            {
                batch.into_iter().for_each(|copy| copy.complete(result.clone(), &*self.context));
            }
        }
        self.start_gathered();
        self.start_waiting();
        self.waiting.is_empty() && self.queues.iter().all(|queue| queue.running.is_empty())
    }

    /// The events of the copies that are not complete.
    pub fn pending(&self) -> Vec<CopyEvent> {
        let running = self.queues.iter().flat_map(|queue| &queue.running).flatten();
        running.chain(&self.waiting).chain(&self.gathered.0).map(|copy| copy.event.clone()).collect()
    }

    fn gather(&mut self, copy: Copy) {
        let (copies, bytes) = &mut self.gathered;
        *bytes += copy.length;
        copies.push(copy);
        let has_idle_stream = self.queues[FIRST_PEER..].iter().any(|queue| queue.running.is_empty());
        if has_idle_stream || copies.len() >= BATCH_COPIES || *bytes >= BATCH_BYTES {
            self.start_gathered();
        }
    }

    fn start_gathered(&mut self) {
        if !self.gathered.0.is_empty() {
            let shortest =
                (FIRST_PEER..self.queues.len()).min_by_key(|&queue| self.queues[queue].running.len());
            let (batch, _) = std::mem::take(&mut self.gathered);
            self.start(shortest.unwrap_or(FIRST_PEER), batch);
        }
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
            match (copy.fill_bounce(&*self.context), &copy.direction) {
                (Ok(()), Direction::ToHost(_)) => self.start(TO_HOST, vec![copy]),
                (Ok(()), _) => self.start(TO_DEVICE, vec![copy]),
                (Err(error), _) => copy.complete(Err(error), &*self.context),
            }
        }
    }

    fn start(&mut self, queue: usize, mut batch: Vec<Copy>) {
        let transfers = Vec::from_iter(batch.iter().map(Copy::transfer));
        // SAFETY: each copy owns its host memory, and the caller of `copy` vouched for the rest.
        match unsafe { self.queues[queue].stream.submit(&transfers) } {
            Ok(()) => self.queues[queue].running.push_back(batch),
            Err(error) if batch.len() == 1 => batch.remove(0).complete(Err(error), &*self.context),
            // One bad copy must not fail the others, and making one twice does no harm.
            Err(_) => batch.into_iter().for_each(|copy| self.start(queue, vec![copy])),
        }
    }
}
