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

use rucx_cuda::{Chunk, Context, Pool, Stream};
use rustix_futex_sync::Mutex;

use crate::memory::{CopyGuard, Denial};
use crate::{Error, Result};

/// The most that one copy moves between the GPU and the host.
pub(crate) const PIECE: usize = 512 << 10;
const CHUNKS: u32 = 32;
/// How many chunks cannot be held.
const RESERVED: usize = 4;
/// Workers stop reading their links while this much has been received and waits for a chunk.
const MOST_BEHIND: usize = 4 << 20;
/// What a waiting copy costs beyond its bytes.
const OVERHEAD: usize = 256;

static BEHIND: AtomicUsize = AtomicUsize::new(0);

/// Whether the GPUs take data more slowly than it has come.
pub(crate) fn is_behind() -> bool {
    BEHIND.load(Relaxed) >= MOST_BEHIND && super::device::has_devices()
}

/// The host's side of a copy.
pub(super) enum Host {
    Pinned(Chunk),
    Pageable(Vec<u8>),
}

impl Host {
    /// Its room. Pinned memory goes with `context`, which is therefore checked.
    pub fn bytes(&mut self, context: &Context) -> Result<&mut [u8]> {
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

/// Tells when a copy is over, and how it went.
#[derive(Clone, Default)]
pub(super) struct Receipt(Arc<Ending>);

#[derive(Default)]
struct Ending {
    is_over: AtomicBool,
    result: Mutex<Option<Result<Option<Host>>>>,
}

impl Receipt {
    pub fn is_over(&self) -> bool {
        // Pairs with the release in `Copy::end`.
        self.0.is_over.load(Acquire)
    }

    /// The result, once. A download's has its bytes.
    pub fn take(&self) -> Option<Result<Option<Host>>> {
        self.is_over().then(|| self.0.result.lock().take())?
    }
}

pub(super) enum Route {
    /// From the host to the GPU.
    Up(Host),
    Down(Host),
    /// From one GPU address to another. `keep` and `guard` are dropped as soon as the copy is over.
    Across {
        from: u64,
        keep: Box<dyn Send>,
        guard: Option<Arc<dyn CopyGuard>>,
    },
}

struct Copy {
    route: Route,
    /// The GPU's side, or the destination if both are.
    address: u64,
    length: usize,
    /// The chunk that pageable bytes are passing through.
    transit: Option<Host>,
    receipt: Receipt,
}

impl Copy {
    /// What it adds to [`BEHIND`] while it waits.
    fn backlog(&self) -> usize {
        match &self.route {
            Route::Up(Host::Pageable(bytes)) => bytes.len() + OVERHEAD,
            _ => 0,
        }
    }

    fn end(self, result: Result<()>, context: &Context) {
        let Self { route, length, transit, receipt, .. } = self;
        let result = result.and_then(|()| match (route, transit) {
            (Route::Down(Host::Pageable(_)), Some(mut transit)) => {
                Ok(Some(Host::Pageable(transit.bytes(context)?[..length].to_vec())))
            }
            (Route::Down(host), _) => Ok(Some(host)),
            (Route::Across { keep, guard, .. }, _) => {
                drop(keep);
                if guard.is_none_or(|guard| guard.is_intact()) {
                    Ok(None)
                } else {
                    Err(Denial::Unknown.into())
                }
            }
            (Route::Up(_), _) => Ok(None),
        });
        *receipt.0.result.lock() = Some(result);
        receipt.0.is_over.store(true, Release);
    }
}

pub(super) struct Copier {
    /// For copies up, down and across. Dropping a stream waits for its copies.
    streams: [Stream<Copy>; 3],
    /// The copies that wait for a chunk, and those that may not overtake them.
    waiting: VecDeque<Copy>,
    pool: Pool,
    context: Context,
}

impl Copier {
    pub fn new(context: &Context) -> Result<Self> {
        Ok(Self {
            streams: [Stream::new(context)?, Stream::new(context)?, Stream::new(context)?],
            waiting: VecDeque::new(),
            pool: Pool::new(context, CHUNKS, PIECE)?,
            context: context.clone(),
        })
    }

    /// A chunk to keep for any time, if one can be spared.
    pub fn hold(&mut self) -> Option<Host> {
        if self.pool.available() <= RESERVED {
            self.advance();
        }
        (self.pool.available() > RESERVED).then(|| self.pool.take().map(Host::Pinned))?
    }

    /// Asks for a copy. Those in one direction are made in order.
    ///
    /// # Safety
    /// The `length` bytes at each GPU address must stay valid until the copy is over. To or from the host,
    /// `length` is at most [`PIECE`].
    pub unsafe fn copy(&mut self, route: Route, address: u64, length: usize) -> Receipt {
        let receipt = Receipt::default();
        let copy = Copy { route, address, length, transit: None, receipt: receipt.clone() };
        BEHIND.fetch_add(copy.backlog(), Relaxed);
        self.waiting.push_back(copy);
        self.start_waiting();
        receipt
    }

    /// Ends the copies that the GPU has made, and starts more. Returns whether none is left.
    pub fn advance(&mut self) -> bool {
        for stream in &mut self.streams {
            while let Some((copy, result)) = stream.poll() {
                copy.end(result.map_err(Error::from), &self.context);
            }
        }
        self.start_waiting();
        self.waiting.is_empty() && self.streams.iter().all(|stream| stream.running() == 0)
    }

    /// One for each copy that is not over.
    pub fn receipts(&self) -> Vec<Receipt> {
        let running = self.streams.iter().flat_map(Stream::cargoes);
        running.chain(&self.waiting).map(|copy| copy.receipt.clone()).collect()
    }

    fn start_waiting(&mut self) {
        while let Some(copy) = self.waiting.front_mut() {
            if let Route::Up(Host::Pageable(_)) | Route::Down(Host::Pageable(_)) = copy.route {
                let Some(chunk) = self.pool.take() else { return };
                copy.transit = Some(Host::Pinned(chunk));
            }
            let Some(mut copy) = self.waiting.pop_front() else { return };
            BEHIND.fetch_sub(copy.backlog(), Relaxed);
            let started = match self.ends_of(&mut copy) {
                // SAFETY: the copy owns its host memory, and the caller of `copy` vouched for the rest.
                Ok((stream, to, from)) => unsafe { self.streams[stream].copy(to, from, copy.length, copy) }
                    .map_err(|(copy, error)| (copy, error.into())),
                Err(error) => Err((copy, error)),
            };
            if let Err((copy, error)) = started {
                copy.end(Err(error), &self.context);
            }
        }
    }

    /// The copy's stream, destination and source.
    fn ends_of(&self, Copy { route, address, length, transit, .. }: &mut Copy) -> Result<(usize, u64, u64)> {
        let start_of = |host: &mut Host| host.bytes(&self.context).map(|bytes| bytes.as_mut_ptr() as u64);
        if let (Route::Up(Host::Pageable(bytes)), Some(transit)) = (&mut *route, &mut *transit) {
            transit.bytes(&self.context)?[..*length].copy_from_slice(&std::mem::take(bytes)[..*length]);
        }
        Ok(match route {
            Route::Up(host) => (0, *address, start_of(transit.as_mut().unwrap_or(host))?),
            Route::Down(host) => (1, start_of(transit.as_mut().unwrap_or(host))?, *address),
            Route::Across { from, .. } => (2, *address, *from),
        })
    }
}
