//! A GPU buffer as the engine sees it: a pipeline of copies to the host ahead of a send, or from it behind a receive.
//!
//! Nothing here waits for the GPU but [`Layout::finish`] and dropping a buffer that is not [idle](Staged::is_idle).

use std::collections::VecDeque;
use std::sync::Arc;

use super::copier::{CopyEvent, Direction, HostBuffer, PIECE};
use super::ipc::Route;
use super::{GpuRun, MemoryKind};
use crate::buffer::{Buffer, Layout};
use crate::memory::Region;
use crate::sys::fork::Birth;
use crate::{Error, Result};

/// How far ahead of a send its bytes are fetched.
const AHEAD: usize = 4 * PIECE;

pub(crate) struct Staged {
    /// Each with its offset.
    runs: Vec<(usize, GpuRun)>,
    length: usize,
    /// The region that this is a part of. No copy starts once that is closed.
    region: Option<Arc<Region>>,
    /// Consecutive pieces that have been fetched, or are being fetched.
    ahead: VecDeque<Piece<Fetched>>,
    /// Received bytes that are not yet worth a copy.
    filling: Option<Piece<HostBuffer>>,
    /// The other copies that are under way, each with its run.
    running: VecDeque<(usize, CopyEvent)>,
    /// Why a copy failed.
    error: Option<Error>,
    birth: Birth,
}

/// The bytes `start..end`, which lie in one run.
struct Piece<T> {
    start: usize,
    end: usize,
    run: usize,
    bytes: T,
}

enum Fetched {
    Pending(CopyEvent),
    Ready(HostBuffer),
}

impl Staged {
    /// # Safety
    /// The runs must stay valid until this is dropped, or `region` has been closed.
    pub unsafe fn new(runs: impl IntoIterator<Item = GpuRun>, region: Option<Arc<Region>>) -> Self {
        let mut length = 0;
        let runs = runs.into_iter().filter(|run| !run.is_empty()).map(|run| {
            length += run.length;
            (length - run.length, run)
        });
        Self {
            runs: runs.collect(),
            length,
            region,
            ahead: VecDeque::new(),
            filling: None,
            running: VecDeque::new(),
            error: None,
            birth: Birth::now(),
        }
    }

    pub fn kind(&self) -> MemoryKind {
        self.runs.first().map_or(MemoryKind::Host, |(_, run)| run.kind())
    }

    /// The run that has the byte at `offset`, and where a piece that starts there must end.
    fn locate(&self, offset: usize) -> (usize, usize) {
        let index = self.runs.partition_point(|(start, _)| *start <= offset) - 1;
        let (start, run) = &self.runs[index];
        (index, (start + run.length).min(offset + PIECE))
    }

    fn copy(&self, direction: Direction, index: usize, start: usize, end: usize) -> Result<CopyEvent> {
        let (offset, run) = &self.runs[index];
        // SAFETY: the bytes are inside the run. Dropping `self` waits for the copy, and so does closing a region.
        let copy = || unsafe {
            run.device.copier.lock().copy(direction, run.address + (start - offset) as u64, end - start)
        };
        match &self.region {
            Some(region) => Ok(region.while_open(copy)?),
            None => Ok(copy()),
        }
    }

    /// Prefetches from `offset` on. Returns whether the bytes up to `end`, or a piece's worth, are on the host.
    pub fn prepare(&mut self, offset: usize, end: usize) -> Result<bool> {
        let end = end.min(offset + PIECE);
        while self.ahead.front().is_some_and(|piece| !(piece.start..piece.end).contains(&offset)) {
            self.drop_oldest();
        }
        let mut start = self.ahead.back().map_or(offset, |piece| piece.end);
        while start < self.length.min(offset + AHEAD) {
            let (run, piece_end) = self.locate(start);
            let chunk = self.runs[run].1.device.copier.lock().hold();
            // Bytes that the send needs now cannot wait for a chunk, which a stalled transfer may hold.
            let Some(host) = chunk.or_else(|| (start < end).then(|| HostBuffer::Pageable(Vec::new()))) else {
                break;
            };
            let event = self.copy(Direction::ToHost(host), run, start, piece_end)?;
            self.ahead.push_back(Piece { start, end: piece_end, run, bytes: Fetched::Pending(event) });
            start = piece_end;
        }
        for piece in self.ahead.iter_mut().take_while(|piece| piece.start < end) {
            let Fetched::Pending(event) = &piece.bytes else { continue };
            if !poll_event(event, &self.runs[piece.run].1) {
                return Ok(false);
            }
            match event.take() {
                Some(Ok(Some(host))) => piece.bytes = Fetched::Ready(host),
                Some(Err(error)) => self.error = Some(error),
                _ => {}
            }
        }
        self.error.clone().map_or(Ok(true), Err)
    }

    fn drop_oldest(&mut self) {
        if let Some(Piece { run, bytes: Fetched::Pending(event), .. }) = self.ahead.pop_front() {
            self.running.push_back((run, event));
        }
    }

    /// Starts copying the last received bytes to the device, and stops prefetching.
    pub fn seal(&mut self) {
        while !self.ahead.is_empty() {
            self.drop_oldest();
        }
        if let Some(Piece { start, end, run, bytes }) =
            self.filling.take().filter(|piece| piece.end > piece.start)
        {
            match self.copy(Direction::ToDevice(bytes), run, start, end) {
                Ok(event) => self.running.push_back((run, event)),
                Err(error) => _ = self.error.get_or_insert(error),
            }
        }
    }

    /// Whether the device no longer touches a sealed buffer.
    pub fn is_idle(&mut self) -> bool {
        self.reap(poll_event);
        self.running.is_empty()
    }

    fn reap(&mut self, is_complete: impl Fn(&CopyEvent, &GpuRun) -> bool) {
        while let Some((_, event)) =
            self.running.pop_front_if(|(run, event)| is_complete(event, &self.runs[*run].1))
        {
            if let Some(Err(error)) = event.take() {
                self.error.get_or_insert(error);
            }
        }
    }

    /// How the copies that are complete went. The buffer can then be used again.
    pub fn take_result(&mut self) -> Result<()> {
        self.error.take().map_or(Ok(()), Err)
    }

    /// The buffer's only run, provided that no copy of ours is in the way of another.
    pub fn idle_run(&mut self) -> Option<&GpuRun> {
        if !self.ahead.is_empty() {
            return None;
        }
        self.seal();
        if self.is_idle() { self.only_run() } else { None }
    }

    /// Likewise, if an RDMA device may be asked to register it.
    pub fn rdma_run(&mut self) -> Option<&GpuRun> {
        self.idle_run().filter(|run| run.supports_rdma())
    }

    pub fn only_run(&self) -> Option<&GpuRun> {
        if let [(_, run)] = &self.runs[..] { Some(run) } else { None }
    }

    /// Starts to copy the start of the [only run](Self::idle_run) from or, if `outgoing`, to a same-host peer's memory. The
    /// route's guard is dropped when that is complete, whether or not anybody makes progress.
    pub fn exchange(&mut self, Route { parts, guard }: Route, outgoing: bool) {
        let run = &self.runs[0].1;
        assert!(parts.iter().map(|(_, length)| length).sum::<usize>() <= run.length);
        let (mut copier, mut ours) = (run.device.copier.lock(), run.address);
        for (theirs, length) in parts {
            let (to, from) = if outgoing { (theirs, ours) } else { (ours, theirs) };
            let direction = Direction::DeviceToDevice { from, guard: guard.clone() };
            // SAFETY: the guard keeps the peer's memory mapped, and dropping `self` waits for the copy.
            self.running.push_back((0, unsafe { copier.copy(direction, to, length) }));
            ours += length as u64;
        }
        drop(copier);
        run.device.poll_in_background();
    }
}

fn poll_event(event: &CopyEvent, run: &GpuRun) -> bool {
    if !event.is_complete()
        && let Some(mut copier) = run.device.copier.try_lock()
    {
        copier.advance();
    }
    event.is_complete()
}

impl Layout for Staged {
    /// Takes nothing while the bytes are on their way.
    fn read(&mut self, offset: usize, take: &mut dyn FnMut(&[u8]) -> usize) -> Result<usize> {
        self.prepare(offset, offset + 1)?;
        let Some(Piece { start, end, run, bytes: Fetched::Ready(host) }) = self.ahead.front_mut() else {
            return Ok(0);
        };
        Ok(take(&host.bytes(&*self.runs[*run].1.device.context)?[offset - *start..*end - *start]))
    }

    fn write(&mut self, offset: usize, fill: &mut dyn FnMut(&mut [u8]) -> usize) -> Result<usize> {
        let mut piece = self.filling.take_if(|piece| piece.end == offset).unwrap_or_else(|| {
            self.seal();
            self.reap(|event, _| event.is_complete());
            let (run, end) = self.locate(offset);
            let chunk = self.runs[run].1.device.copier.lock().hold();
            let bytes = chunk.unwrap_or_else(|| HostBuffer::Pageable(vec![0; end - offset]));
            Piece { start: offset, end: offset, run, bytes }
        });
        let (size, context) =
            (self.locate(piece.start).1 - piece.start, &*self.runs[piece.run].1.device.context);
        let count = fill(&mut piece.bytes.bytes(context)?[offset - piece.start..size]);
        piece.end += count;
        let is_full = piece.end - piece.start == size;
        self.filling = Some(piece);
        if is_full {
            self.seal();
        }
        Ok(count)
    }

    unsafe fn part(&self, offset: usize, length: usize) -> Option<Buffer> {
        // SAFETY: the caller keeps the run valid.
        Some(unsafe { Self::new([self.only_run()?.part(offset, length)], self.region.clone()) }.into())
    }

    fn finish(&mut self) -> Result<()> {
        self.seal();
        while !self.is_idle() {
            std::thread::yield_now();
        }
        self.take_result()
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        self.filling = None;
        // A forked child must not call the driver, and its copies will never complete.
        if !self.birth.is_inherited() {
            let _ = self.finish();
        }
    }
}

impl From<Staged> for Buffer {
    fn from(staged: Staged) -> Self {
        Self::with_layout(staged.length, staged)
    }
}
