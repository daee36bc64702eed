//! What keeps callbacks from nesting until the stack overflows, and keeps them in order all the same.
//!
//! A callback runs inside another in two ways. That one starts or cancels an operation, which ends at once; too
//! deep, the end is left to progress. Or it makes a blocking call, which makes progress; too deep, that defers
//! the events that need a callback to the progress call beneath it on the stack.

use std::cell::Cell;
use std::collections::VecDeque;

use rucx_core::{Engine, Event, Guard, Outcome, Result};

use crate::progress::{Borrowed, complete};
use crate::request::Request;
use crate::worker::State;

/// Far more than MPI libraries nest, which count on a callback before the call returns.
const MAX_DEPTH: u32 = 16;

thread_local! {
    /// How many callbacks are running inside the calls that started or cancelled their operations. A chain may
    /// pass through any number of workers, so it is the thread that counts.
    static DEPTH: Cell<u32> = const { Cell::new(0) };
}

#[derive(Default)]
pub struct Nesting {
    /// A callback has been left to progress, and may not have run yet.
    has_postponed: bool,
    /// How many blocking calls are making progress, one inside another.
    pub blocking_calls: u32,
    /// These are older than the engine's events. A progress call leaves none behind.
    deferred: VecDeque<Event>,
}

impl Nesting {
    /// Whether a blocking call that began now could run no callbacks.
    pub fn is_too_deep(&self) -> bool {
        self.blocking_calls >= MAX_DEPTH
    }

    pub fn has_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

    pub fn defer(&mut self, engine: &mut Engine, event: Event) {
        engine.hold(footprint(&event));
        self.deferred.push_back(event);
        self.has_postponed = true;
    }

    #[cold]
    pub fn take_deferred(&mut self, engine: &mut Engine) -> Option<Event> {
        self.deferred.pop_front().inspect(|event| engine.unhold(footprint(event)))
    }

    /// Notes that every event has been dealt with.
    pub fn mark_drained(&mut self) {
        self.has_postponed = false;
    }
}

/// What keeping `event` counts towards `MAX_UNEXPECTED`.
fn footprint(event: &Event) -> usize {
    /// What the engine keeps for a message whose data is still with the sender.
    const DESCRIPTOR_BYTES: usize = 256;
    let Event::Active(message) = event else { return 0 };
    message.block.footprint() + if message.remote.is_some() { DESCRIPTOR_BYTES } else { 0 }
}

/// Ends a request inside the call that started it, unless its callback would be too deep or would overtake one
/// that was.
#[inline(always)]
pub fn complete_or_postpone<'a>(
    guard: &'a Guard<'_, State>,
    mut state: Borrowed<'a>,
    request: Request,
    result: Result<Outcome>,
) {
    if !request.callback.get().is_some() {
        return drop(complete(guard, state, request, result));
    }
    DEPTH.with(|depth| {
        let State { engine, nesting, .. } = &mut *state;
        let is_behind = nesting.has_postponed && (engine.has_events() || nesting.has_deferred());
        nesting.has_postponed = is_behind || depth.get() >= MAX_DEPTH;
        if nesting.has_postponed {
            return engine.postpone(request.token(), result);
        }
        let _nested = DepthGuard::new(depth);
        drop(complete(guard, state, request, result));
    })
}

/// Likewise, for a cancel. Outside such a callback it always ends the request, since callers then free it at once.
pub fn complete_cancelled<'a>(
    guard: &'a Guard<'_, State>,
    state: Borrowed<'a>,
    request: Request,
    result: Result<Outcome>,
) {
    if DEPTH.get() > 0 {
        return complete_or_postpone(guard, state, request, result);
    }
    DEPTH.with(|depth| {
        let _nested = DepthGuard::new(depth);
        drop(complete(guard, state, request, result));
    })
}

/// Counts one callback for as long as it lives.
struct DepthGuard<'a>(&'a Cell<u32>);

impl<'a> DepthGuard<'a> {
    fn new(depth: &'a Cell<u32>) -> Self {
        depth.set(depth.get() + 1);
        Self(depth)
    }
}

impl Drop for DepthGuard<'_> {
    fn drop(&mut self) {
        self.0.set(self.0.get() - 1);
    }
}
