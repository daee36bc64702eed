//! Fences, which order accesses, and flushes, which wait until they have taken effect.
//!
//! The target is asked to confirm only while some accesses are unconfirmed, so a flush after direct ones is free.

use std::sync::atomic::{Ordering, fence};

use super::{Coverage, Initiator, send_request};
use crate::buffer::{EndpointId, Started, Token};
use crate::proto::outbox::Item;
use crate::proto::state::State;
use crate::proto::wire::Control;
use crate::proto::{Endpoint, EndpointIo, Protocol, WorkerState};
use crate::transport::Transports;
use crate::{Error, Result};

/// One endpoint's flush.
#[derive(Clone, Copy)]
pub(in crate::proto) struct Flush {
    waiter: Waiter,
    pub coverage: Coverage,
}

#[derive(Clone, Copy)]
enum Waiter {
    Program(Token),
    /// A [`WorkerFlush`], by its index.
    Worker(usize),
}

/// A flush of the whole worker.
pub(in crate::proto) struct WorkerFlush {
    token: Token,
    /// How many endpoints it still waits for.
    left: usize,
    error: Option<Error>,
}

impl Flush {
    pub fn complete(self, result: Result<()>, WorkerState { rma, common, .. }: &mut WorkerState) {
        let index = match self.waiter {
            Waiter::Program(token) => return common.events.ended(token, result),
            Waiter::Worker(index) => index,
        };
        let whole = &mut rma.flushes[index];
        whole.left -= 1;
        whole.error = whole.error.take().or(result.err());
        if whole.left == 0 {
            let whole = rma.flushes.remove(index);
            common.events.ended(whole.token, whole.error.map_or(Ok(()), Err));
        }
    }
}

impl Initiator {
    /// Completes the flushes that wait for nothing more. What was sent before them must have been written.
    pub fn complete_flushes(&mut self, worker: &mut WorkerState) {
        let copying = self.on_device.copying.front();
        let confirmed = copying.map_or(self.confirmed, |oldest| self.confirmed.min(oldest - 1));
        while let Some(flush) = self.flushes.pop_front_if(|flush| flush.coverage.serial <= confirmed) {
            flush.complete(self.failures.report(flush.coverage), worker);
        }
    }
}

impl Protocol {
    /// Frames keep their order by themselves, with two exceptions: the target reads a long get's bytes as it sends
    /// them, and a device copies later than it is asked to. Whatever follows the fence queues behind those.
    pub fn fence(&mut self) {
        fence(Ordering::SeqCst);
        self.worker.rma.fences += 1;
        while let Some(id) = self.worker.rma.unfenced.pop() {
            let Some(endpoint) = self.endpoints.get_mut(id) else { continue };
            endpoint.initiator.is_unfenced = false;
            if endpoint.state.is_failed() || endpoint.initiator.is_quiet() {
                continue;
            }
            let serial = endpoint.initiator.on_device.latest;
            if !endpoint.initiator.is_confirmed(serial) {
                endpoint.enqueue(None, Item::Confirm { serial, guards_notice: false }, &mut self.worker);
            }
            endpoint.enqueue(None, Item::Fence, &mut self.worker);
        }
    }

    /// How many accesses the endpoint has numbered.
    pub fn access_count(&self, id: EndpointId) -> u64 {
        self.endpoints.get(id).map_or(0, |endpoint| endpoint.initiator.issued)
    }

    /// With `after`, only the failures of accesses with higher numbers are reported.
    #[inline]
    pub fn flush(
        &mut self,
        transports: &Transports,
        id: EndpointId,
        after: Option<u64>,
        token: Token,
    ) -> Result<Started> {
        // This completes the stores to mapped memory.
        fence(Ordering::SeqCst);
        self.endpoint(id)?;
        let endpoint = &mut self.endpoints[id];
        if endpoint.role.watched {
            ask_if_hung_up(endpoint, transports);
        }
        let mut coverage = endpoint.initiator.failures.cover(endpoint.initiator.issued);
        coverage.after = after.unwrap_or(coverage.after);
        if let Some(result) = result_now(endpoint, coverage, transports) {
            return result.map(|()| Started::DONE);
        }
        self.worker.common.headroom.admit(endpoint.outbox.queue.len() + endpoint.initiator.flushes.len())?;
        let flush = Flush { waiter: Waiter::Program(token), coverage };
        endpoint.enqueue(Some(token), Item::Flush(flush), &mut self.worker);
        Ok(Started::Pending)
    }

    pub fn flush_all(&mut self, transports: &Transports, token: Token) -> Result<Started> {
        fence(Ordering::SeqCst);
        let Self { endpoints, worker, .. } = self;
        worker.common.headroom.admit(worker.rma.flushes.len())?;
        let (mut whole, index) =
            (WorkerFlush { token, left: 0, error: None }, worker.rma.flushes.vacant_key());
        let mut unflushed = std::mem::take(&mut worker.rma.unflushed);
        unflushed.retain(|&id| {
            let Some(endpoint) = endpoints.get_mut(id) else { return false };
            if endpoint.role.watched && !endpoint.lanes.main.has_delivered_data(transports) {
                ask_if_hung_up(endpoint, transports);
            }
            let coverage = endpoint.initiator.failures.cover(endpoint.initiator.issued);
            let result = match &endpoint.state {
                State::Failed(failure) if failure.teardown.is_some_and(|end| end.fails_worker_flush) => {
                    Some(Err(failure.error.clone()))
                }
                // The failure of an endpoint is its own business, unless something was lost with it.
                State::Failed(_) => Some(endpoint.initiator.failures.report(coverage)),
                _ => result_now(endpoint, coverage, transports),
            };
            let Some(result) = result else {
                whole.left += 1;
                endpoint.enqueue(
                    None,
                    Item::Flush(Flush { waiter: Waiter::Worker(index), coverage }),
                    worker,
                );
                return true;
            };
            whole.error = whole.error.take().or(result.err());
            endpoint.initiator.is_unflushed = false;
            false
        });
        worker.rma.unflushed = unflushed;
        if whole.left == 0 {
            return whole.error.map_or(Ok(Started::DONE), Err);
        }
        worker.rma.flushes.insert(whole);
        Ok(Started::Pending)
    }
}

/// A peer may have died since the last progress call, and writing to its link succeeds all the same. So a flush
/// that needs no answer looks at the link. If that has ended, the flush asks for one after all: it then fails with
/// the endpoint, or in failover mode succeeds over the next link.
#[inline]
fn ask_if_hung_up(Endpoint { state, lanes, initiator, .. }: &mut Endpoint, transports: &Transports) {
    if !matches!(state, State::Connecting | State::Failed(_))
        && initiator.are_confirmed()
        && lanes.main.link.is_none_or(|link| transports.has_hung_up(link))
    {
        initiator.last_as_frames = initiator.issue();
    }
}

/// The result of a flush that has nothing to wait for.
#[inline]
fn result_now(endpoint: &mut Endpoint, coverage: Coverage, transports: &Transports) -> Option<Result<()>> {
    let Endpoint { state, role, lanes, outbox, initiator, .. } = endpoint;
    let is_over = match state {
        State::Failed(failure) if role.watched || failure.teardown.is_some_and(|end| end.lost_operations) => {
            return Some(Err(failure.error.clone()));
        }
        State::Failed(_) => true,
        // Programs flush such an endpoint to learn whether it connects.
        State::Connecting if role.watched || role.through_listener() => false,
        _ => {
            let is_written =
                outbox.is_caught_up() && lanes.main.sending.is_none() && lanes.main.is_flushed(transports);
            is_written && initiator.is_quiet() && initiator.flushes.is_empty()
        }
    };
    is_over.then(|| initiator.failures.report(coverage))
}

/// Acts on a flush whose turn has come. Returns false if it has to stay in the queue.
pub fn send_flush(io: &mut EndpointIo<'_>, flush: Flush) -> bool {
    let has_asked = request_confirmation(io, flush.coverage.serial);
    if has_asked {
        let token = if let Waiter::Program(token) = flush.waiter { Some(token) } else { None };
        io.endpoint.initiator.flushes.push_back(token, flush);
    }
    has_asked
}

/// Asks the target to confirm the accesses up to `serial`, if that is needed. Returns false if it could not.
pub fn request_confirmation(io: &mut EndpointIo<'_>, serial: u64) -> bool {
    let Initiator { asked, confirmed, .. } = io.endpoint.initiator;
    if serial <= asked.max(confirmed) {
        return true;
    }
    let sent = send_request(io, Control::Flush { serial });
    if sent {
        io.endpoint.initiator.asked = serial;
    }
    sent
}
