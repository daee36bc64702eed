//! Bringing offered messages into the worker's own memory, so that their senders need not wait for receives.
//!
//! A link offers a message wherever that is faster, and may time its copies to find out. Whether the send waits
//! for its receive must not depend on that: two ranks that both send and then receive would hang now and then.
//! So the receiver takes in a [buffered](SendMode::Buffered) offer that finds no receive, and all that a closing
//! peer has on offer. Only a lack of room keeps these waiting.

use std::time::Duration;

use super::endpoint::Endpoint;
use super::hub::Hub;
use super::parcel::RendezvousState;
use super::wire::SendMode;
use super::{Protocol, rendezvous};

/// Sends shorter than this do not wait for their receives. UCX's limit depends on the transport and on the
/// processor, and was never above 580 KB.
const BUFFERED_BELOW: usize = 1 << 20;
/// Likewise from a GPU, whose messages a buffer on the host slows much more. Every link sends shorter ones than
/// this unasked at times.
const BUFFERED_BELOW_ON_GPU: usize = 32 << 10;
/// How long an offer waits for its receive, which saves a copy that takes about as long.
const DELAY: Duration = Duration::from_micros(20);
/// Likewise, while the worker is copying other messages of the same sender, and so is likely to get to it.
const DELAY_WHILE_BUSY: Duration = Duration::from_millis(2);

/// The mode of a send that the caller has left to the library.
pub(super) fn mode_by_size(length: usize, is_on_gpu: bool) -> SendMode {
    let below = if is_on_gpu { BUFFERED_BELOW_ON_GPU } else { BUFFERED_BELOW };
    if length < below { SendMode::Buffered } else { SendMode::Standard }
}

/// Whether a message is too long to be sent unasked on this much credit, however the threshold is set.
pub(super) fn overdraws(length: usize, balance: usize) -> bool {
    length > balance.saturating_add(BUFFERED_BELOW)
}

/// The part of the pump that sees to an endpoint's offers.
pub(super) fn tend(endpoint: &mut Endpoint, hub: &mut Hub) {
    if endpoint.life.is_closing() {
        while take_oldest(endpoint, hub).is_some() {}
    } else if endpoint.inbox.offers.timer.is_none()
        && let Some(id) = oldest_that_fits(endpoint, hub)
    {
        endpoint.inbox.offers.timer = Some((id, None));
        hub.buffering.push(endpoint.id);
    }
}

/// The oldest offer that is to be taken in, if there is room for it.
fn oldest_that_fits(endpoint: &mut Endpoint, hub: &mut Hub) -> Option<u64> {
    let (id, parcel) = endpoint.inbox.offers.oldest_to_buffer()?;
    let RendezvousState::Offered(_, offer) = hub.parcels.entries[parcel].whereabouts else { return None };
    // Had it come unasked, any room at all would have done for it.
    let slack = if offer.length < BUFFERED_BELOW { offer.length } else { 0 };
    hub.budget.admits_message(offer.length, slack, endpoint.id).then_some(id)
}

/// Returns the length of the message.
fn take_oldest(endpoint: &mut Endpoint, hub: &mut Hub) -> Option<usize> {
    let id = oldest_that_fits(endpoint, hub)?;
    let parcel = endpoint.inbox.offers.parcel_of(id)?;
    let RendezvousState::Offered(_, offer) = hub.parcels.entries[parcel].whereabouts else { return None };
    // Without memory for it, the message waits for its receive.
    rendezvous::adopt(endpoint, parcel, offer, hub).ok().map(|()| offer.length)
}

impl Protocol {
    /// Whether [`Protocol::buffer_offers`] has anything to do, soon if not now.
    #[inline(always)]
    pub fn has_offers_to_buffer(&self) -> bool {
        !self.hub.buffering.is_empty()
    }

    /// Takes in the offers that have waited long enough. `now` counts from any start.
    pub fn buffer_offers(&mut self, now: Duration) {
        let mut listed = std::mem::take(&mut self.hub.buffering);
        listed.retain(|&id| {
            let Some(endpoint) = self.endpoints.get_mut(id) else { return false };
            let Some((timed, since)) = endpoint.inbox.offers.timer.take() else { return false };
            let Some(oldest) = oldest_that_fits(endpoint, &mut self.hub) else { return false };
            // A receiver that works its way through the offers starts the time anew with each.
            let since = since.filter(|_| timed == oldest).unwrap_or(now);
            if now.saturating_sub(since) < delay(endpoint) {
                endpoint.inbox.offers.timer = Some((oldest, Some(since)));
                return true;
            }
            // A little at a time, since the receives may be about to come. The pump lists the endpoint again.
            let mut taken = 0;
            while taken < BUFFERED_BELOW
                && let Some(length) = take_oldest(endpoint, &mut self.hub)
            {
                taken += length + super::credit::OVERHEAD;
            }
            false
        });
        self.hub.buffering = listed;
    }
}

fn delay(endpoint: &Endpoint) -> Duration {
    match (endpoint.inbox.is_idle(), endpoint.outbox.sources.is_empty()) {
        (false, _) => DELAY_WHILE_BUSY,
        // Each side waits for the other to take its message.
        (true, false) => Duration::ZERO,
        (true, true) => DELAY,
    }
}
