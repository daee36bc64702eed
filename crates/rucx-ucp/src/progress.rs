//! Progress: takes the engine's events one by one, and turns them into statuses and callbacks.

use std::cell::RefMut;
use std::ffi::c_uint;
use std::thread;
use std::time::{Duration, Instant};

use rucx_core::{Event, Guard, Left, Outcome, Result};

use crate::abi::*;
use crate::boundary::{catch, entry_point, required};
use crate::fast_path::try_inline;
use crate::operation::translate;
use crate::request::{self, Owner, Request};
use crate::worker::{Core, State, Worker};
use crate::{am, endpoint, listener};

/// Handlers that send to their own worker make events for ever, and a call must return after this many such.
const EVENTS_PER_CALL: c_uint = 1024;
/// A call leaves events for the next one only while there are fewer than this.
const BACKLOG: usize = 256;
/// How long a blocking call spins on an idle worker before it considers others.
const SPIN: Duration = Duration::from_millis(1);

/// The worker's state. A function that may run a callback takes it, and borrows it anew afterwards.
pub type Borrowed<'a> = RefMut<'a, State>;

#[inline(always)]
fn progress(core: &Core, left: Left) -> c_uint {
    core.with(
        #[inline(always)]
        |guard| {
            let mut state = guard.borrow();
            if state.engine.finish_progress(left) { dispatch(core, guard, state) } else { 0 }
        },
    )
}

#[inline(never)]
fn dispatch<'a>(core: &Core, guard: &'a Guard<'_, State>, mut state: Borrowed<'a>) -> c_uint {
    // The whole backlog is handled, or a flood would pile up.
    let most = EVENTS_PER_CALL.saturating_add(state.engine.backlog() as c_uint);
    for count in 0.. {
        let State { engine, nesting, .. } = &mut *state;
        let event = if nesting.has_deferred() {
            nesting.take_deferred(engine)
        } else if count >= most {
            break;
        } else if let Some((token, outcome)) = engine.next_success() {
            state = complete(guard, state, Request::of(token), Ok(outcome));
            continue;
        } else {
            engine.next_event()
        };
        state = match event {
            None => {
                nesting.mark_drained();
                // Something moved, even if it made no event.
                return count.max(1);
            }
            Some(Event::Done(token, result)) => complete_outlined(guard, state, Request::of(token), result),
            Some(Event::Active(message)) => {
                // MPICH counts messages in a deprecated handler, and hangs if the count passes the one
                // that it awaits within one call.
                let is_last = state.am.is_deprecated(message.id) && state.engine.backlog() < BACKLOG;
                let state = am::deliver(core, guard, state, message);
                if is_last && !state.nesting.has_deferred() {
                    return count + 1;
                }
                state
            }
            Some(Event::Failed(id, error)) => endpoint::fail(guard, state, id, error),
            Some(Event::Request) => match state.engine.take_request() {
                Some((id, request)) => listener::on_connection_request(core, guard, state, id, request),
                None => state,
            },
            Some(
                Event::Arrived | Event::Readable(_) | Event::Heard(_) | Event::Connected(_) | Event::Alarm,
            ) => state,
        };
    }
    most
}

/// Runs the caller's code, which may call the library.
#[inline(always)]
pub fn call_back<'a, R>(
    guard: &'a Guard<'_, State>,
    state: Borrowed<'a>,
    callback: impl FnOnce() -> R,
) -> (Borrowed<'a>, R) {
    drop(state);
    let result = callback();
    (guard.borrow(), result)
}

/// Ends a pending request.
#[inline(always)]
pub fn complete<'a>(
    guard: &'a Guard<'_, State>,
    mut state: Borrowed<'a>,
    request: Request,
    result: Result<Outcome>,
) -> Borrowed<'a> {
    // Read first: once its status is published, a request in the caller's memory may be gone.
    let (kind, callback, owner) = (request.kind.get(), request.callback.get(), request.owner.get());
    kind.finalize(&mut state, result.as_ref().ok());
    let (status, info) = translate(kind, result);
    request.publish(status, info);
    if callback.is_some() {
        (state, ()) = call_back(guard, state, || callback.call(kind, request, status, info));
    }
    if owner == Owner::Operation {
        state.requests.recycle(request);
    }
    state
}

#[inline(never)]
fn complete_outlined<'a>(
    guard: &'a Guard<'_, State>,
    state: Borrowed<'a>,
    request: Request,
    result: Result<Outcome>,
) -> Borrowed<'a> {
    complete(guard, state, request, result)
}

/// One round of progress for a blocking call, which a callback may have made. Returns whether anything moved.
fn progress_blocked(core: &Core) -> bool {
    core.with(|guard| {
        let mut state = guard.borrow();
        let moved = state.engine.progress();
        if state.nesting.is_too_deep() {
            defer_callbacks(guard, state);
            return moved;
        }
        if !moved && !state.nesting.has_deferred() {
            return false;
        }
        state.nesting.blocking_calls += 1;
        // Without its scratch buffer, the fast path for active messages cannot overtake those that are deferred.
        let scratch = state.am.scratch.take();
        dispatch(core, guard, state);
        let mut state = guard.borrow();
        state.am.scratch = scratch;
        state.nesting.blocking_calls -= 1;
        true
    })
}

#[cold]
fn defer_callbacks<'a>(guard: &'a Guard<'_, State>, mut state: Borrowed<'a>) {
    while let Some(event) = state.engine.next_event() {
        match event {
            Event::Done(token, result) if !Request::of(token).callback.get().is_some() => {
                state = complete_outlined(guard, state, Request::of(token), result);
            }
            event => {
                let State { engine, nesting, .. } = &mut *state;
                nesting.defer(engine, event);
            }
        }
    }
}

/// Makes progress until the operation that returned `result` has ended. It sleeps briefly rather than arms the worker,
/// since arming would swallow a signal that is meant for the caller.
pub fn wait(core: &Core, result: ucs_status_ptr_t) -> ucs_status_t {
    let request = match request::split(result) {
        Ok(request) => request,
        Err(status) => return status,
    };
    let mut idle_since = None;
    while request.status() == UCS_INPROGRESS {
        if progress_blocked(core) {
            idle_since = None;
            continue;
        }
        let idle = idle_since.get_or_insert_with(Instant::now).elapsed();
        if idle > SPIN {
            // The peer may be another worker of this thread's, which nobody else makes progress on.
            core.assist_others();
            thread::sleep((idle / 32).min(SPIN));
        }
    }
    let status = request.status();
    request.release(false);
    status
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_progress(worker: Option<&Worker>) -> c_uint {
    let fast = catch(
        "ucp_worker_progress",
        #[inline(always)]
        || {
            try_inline(
                &worker?.core,
                #[inline(always)]
                |state| {
                    Some(state.engine.progress_fast(
                        #[inline(always)]
                        |token, outcome| Request::of(token).try_complete_inline(outcome),
                    ))
                },
            )
        },
    );
    let Ok(fast) = fast else { return 0 };
    match fast.unwrap_or((false, Left::Everything)) {
        (moved, Left::Nothing) => moved.into(),
        (moved, Left::ShortAms) => progress_am::<true>(worker, moved.into()),
        (moved, Left::ActiveMessages) => progress_am::<false>(worker, moved.into()),
        (moved, Left::Events) => progress_events(worker, moved.into()),
        (moved, left) => progress_general(worker, moved.into(), left),
    }
}

#[inline(never)]
extern "C" fn progress_am<const SHORT: bool>(worker: Option<&Worker>, so_far: c_uint) -> c_uint {
    match entry_point("ucp_worker_progress", || {
        Ok(am::try_deliver_inline::<SHORT>(&required(worker, "worker")?.core))
    }) {
        0 => progress_general(worker, so_far, Left::Everything),
        count => so_far + count,
    }
}

/// Mostly there is one event, for a receive with a callback.
#[inline(never)]
extern "C" fn progress_events(worker: Option<&Worker>, so_far: c_uint) -> c_uint {
    entry_point(
        "ucp_worker_progress",
        #[inline(always)]
        || {
            let core = &required(worker, "worker")?.core;
            Ok(so_far
                + core.with(
                    #[inline(always)]
                    |guard| dispatch_one_first(core, guard),
                ))
        },
    )
}

#[inline(always)]
fn dispatch_one_first(core: &Core, guard: &Guard<'_, State>) -> c_uint {
    let mut state = guard.borrow();
    if !state.nesting.has_deferred()
        && let Some((token, outcome)) = state.engine.next_success()
    {
        state = complete(guard, state, Request::of(token), Ok(outcome));
        if !state.engine.has_events() && !state.nesting.has_deferred() {
            state.nesting.mark_drained();
            return 1;
        }
    }
    dispatch(core, guard, state)
}

#[inline(never)]
extern "C" fn progress_general(worker: Option<&Worker>, so_far: c_uint, left: Left) -> c_uint {
    entry_point(
        "ucp_worker_progress",
        #[inline(always)]
        || Ok(so_far + progress(&required(worker, "worker")?.core, left)),
    )
}
