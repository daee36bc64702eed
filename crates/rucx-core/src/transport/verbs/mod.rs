//! Links over RDMA devices. A message holds one frame or some body bytes, and then the kind byte.
//!
//! `rucx-verbs` makes messages reliable and ordered. This gives them to the protocol, and `remote`
//! has connections fetch offers and reach regions by themselves.

mod devices;
mod gpu;
mod pinned;
mod remote;

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use rucx_verbs::{BULK_MESSAGE, Closed, Event, Iface, MAX_MESSAGE, Message};
use slab::Slab;

pub(crate) use self::devices::{Devices, Rails};
pub(crate) use self::pinned::Pinned;
use self::remote::Jobs;
pub(crate) use self::remote::{Loans, RmaOp};
use super::poller::{Poller, Source};
use super::{BODY, LARGEST_FRAME, LaneId, Receiver, Sent, carries_data, peer_lost};
use crate::codec::Fields;
use crate::{Error, ErrorKind, Result};

/// A message that means nothing, by which a new link is tried.
pub(crate) const PROBE: u8 = 0xff;
/// A link's last message: how many that carry data its sender has had. The device's own acknowledgements are
/// asked for only now and then, and cannot be once the link has ended.
const RECEIPT: u8 = 0xfe;
/// How many events one rail may deliver in one progress call.
const TURN: usize = 64;
const _: () = assert!(LARGEST_FRAME < MAX_MESSAGE);

/// What the handshake for an RDMA link yields.
pub(crate) struct NewLink {
    pub pipe: rucx_verbs::Link,
    pub devices: Arc<Devices>,
    /// The peer's context, and the place of the peer's port in that context's list.
    pub context: u64,
    pub port: u8,
    /// The silence after which the peer counts as dead.
    pub timeout: Duration,
}

struct Link {
    end: NewLink,
    lane: LaneId,
    /// The link of the endpoint's first rail, if this is its main one.
    partner: Option<usize>,
    /// The messages that carry data: how many have been sent, how many of those are known to have arrived, and
    /// how many have come.
    sent: u64,
    delivered: Cell<u64>,
    received: u64,
}

impl Link {
    /// If the link has no room for this, the peer is left in doubt, and its close says so.
    fn send_receipt(&self) {
        self.end.pipe.batch().send(9, |room| {
            room[..8].copy_from_slice(&self.received.to_le_bytes());
            room[8] = RECEIPT;
        });
    }
}

#[derive(Default)]
pub(super) struct Verbs {
    // Links go first: until then, devices may use the buffers of jobs.
    links: Slab<Link>,
    jobs: Jobs,
    /// Each with the last message that it delivered, whose buffer it needs back.
    rails: Vec<(Iface, Option<Message>)>,
}

impl Verbs {
    pub fn adopt(&mut self, end: NewLink, lane: LaneId, poller: &Poller) -> Result<usize> {
        let rail = end.pipe.iface();
        let is_known = |(known, _): &(Iface, _)| {
            Arc::ptr_eq(known.port(), rail.port()) && known.service() == rail.service()
        };
        if !self.rails.iter().any(is_known) {
            rail.descriptor().map(|descriptor| poller.add(descriptor, Source::Waker, false)).transpose()?;
            // The worker may have armed already.
            rail.arm();
            self.rails.push((rail.clone(), None));
        }
        let index = self.links.vacant_key();
        if lane.index == 1 {
            let main = self.links.iter_mut().find(|(_, link)| link.lane == LaneId { index: 0, ..lane });
            main.into_iter().for_each(|(_, main)| main.partner = Some(index));
        }
        end.pipe.enable_events(index as u64);
        Ok(self.links.insert(Link {
            end,
            lane,
            partner: None,
            sent: 0,
            delivered: Cell::new(0),
            received: 0,
        }))
    }

    /// What was sent is still delivered, for as long as the rail is tended.
    pub fn close(&mut self, index: usize) {
        self.links.remove(index).send_receipt();
        self.jobs.give_up(index);
    }

    /// Closes every link, and returns the rails.
    pub fn into_rails(self) -> Vec<Iface> {
        self.links.into_iter().for_each(|(_, link)| link.send_receipt());
        self.rails.into_iter().map(|(rail, _)| rail).collect()
    }

    #[inline(always)]
    pub fn is_used(&self) -> bool {
        !self.rails.is_empty()
    }

    #[inline(never)]
    pub fn send(&mut self, index: usize, kind: u8, length: usize, fill: impl FnOnce(&mut [u8])) -> Sent {
        let taken = self.links[index].end.pipe.batch().send(length + 1, |room| {
            fill(&mut room[..length]);
            room[length] = kind;
        });
        self.links[index].sent += u64::from(taken && carries_data(kind));
        if taken { Sent::Gone } else { Sent::Blocked }
    }

    pub fn send_body(&mut self, index: usize, bytes: &[u8]) -> usize {
        let Link { end, sent, .. } = &mut self.links[index];
        let mut batch = end.pipe.batch();
        let send = |piece: &&[u8]| {
            batch.send(piece.len() + 1, |room| {
                room[..piece.len()].copy_from_slice(piece);
                room[piece.len()] = BODY;
            })
        };
        bytes.chunks(BULK_MESSAGE - 1).take_while(send).inspect(|_| *sent += 1).map(<[u8]>::len).sum()
    }

    /// Whether the peer's side has all that was sent. If not, the link will be writable once it has.
    pub fn is_delivered(&self, index: usize) -> bool {
        let link = &self.links[index];
        let is_delivered = link.end.pipe.is_delivered();
        if is_delivered {
            link.delivered.set(link.sent);
        }
        is_delivered
    }

    pub fn has_delivered_data(&self, index: usize) -> bool {
        self.links[index].delivered.get() == self.links[index].sent || self.is_delivered(index)
    }

    pub fn has_hung_up(&self, index: usize) -> bool {
        self.links[index].end.pipe.has_ended()
    }

    #[inline(never)]
    pub fn poll(&mut self, receiver: &mut impl Receiver) -> bool {
        let mut moved = false;
        for (rail, read) in &mut self.rails {
            for _ in 0..TURN {
                let Some((index, event)) = rail.poll(read.take()) else { break };
                let Link { lane, ref end, ref delivered, ref mut received, .. } = self.links[index as usize];
                moved = true;
                match event {
                    Event::Message(message) => match read.insert(message).split_last() {
                        Some((&kind @ ..BODY, bytes)) => {
                            *received += u64::from(carries_data(kind));
                            receiver.frame(lane, kind, bytes);
                        }
                        Some((&BODY, bytes)) => {
                            *received += 1;
                            receiver.body(lane, bytes);
                        }
                        Some((&RECEIPT, bytes)) => {
                            delivered.set(Fields(bytes).u64().unwrap_or(0).max(delivered.get()));
                        }
                        _ => {}
                    },
                    Event::Writable => receiver.writable(lane),
                    Event::Transferred { token, outcome } => {
                        self.jobs.finish(token, index as usize, outcome, receiver)
                    }
                    Event::Closed(cause) => {
                        receiver.closed(lane, explain(cause, end));
                        self.jobs.give_up(index as usize);
                    }
                }
            }
        }
        self.jobs.report_stopped(receiver) | moved
    }

    pub fn has_work(&self) -> bool {
        self.jobs.has_stopped() || self.rails.iter().any(|(rail, _)| rail.has_events())
    }

    pub fn prepare_to_sleep(&self) {
        self.rails.iter().for_each(|(rail, _)| _ = rail.arm());
    }

    pub fn stay_awake(&self) {
        self.rails.iter().for_each(|(rail, _)| rail.disarm());
    }
}

#[cold]
fn explain(cause: Closed, NewLink { pipe, timeout, .. }: &NewLink) -> Error {
    let port = pipe.iface().port().name();
    match cause {
        Closed::ByPeer | Closed::PeerExited => peer_lost(),
        Closed::TimedOut => Error::new(
            ErrorKind::TimedOut,
            format!(
                "silent on {port} for up to {timeout:?}: its host is down or the link is cut (see PEER_TIMEOUT)"
            ),
        ),
        Closed::Failed(error) => Error::from(error).about(port),
    }
}
