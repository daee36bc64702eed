//! The model's tagged and active messages, and MPI's rules of order.
//!
//! A tag's lowest byte is what selectors look at. The rest, like an active message's header, names the send.

use super::World;
use super::operations::{LARGEST, Operation, What, noise};
use crate::ErrorKind;
use crate::{ActiveMessage, Delivery, EndpointId, Outcome, Payload, Place, Selector};

/// A message that the caller has, and has yet to receive or to discard.
pub(super) struct Held {
    receive: usize,
    tag: u64,
    payload: Payload,
    reply: Option<EndpointId>,
}

/// A name for an operation that no damage to another's name is likely to give.
fn seal(index: usize) -> u64 {
    (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) << 32 | (index as u64) << 8
}

impl World {
    pub(super) fn next_tag(&mut self) -> u64 {
        seal(self.operations.len()) | self.dice.below(4) as u64
    }

    fn any_selector(&mut self, end: usize) -> Selector {
        // A forged message must not take the receive of an honest one.
        let from = (self.hazards.forgery || self.dice.one_in(4)).then_some(self.ends[end].id);
        Selector { tag: self.dice.below(4) as u64, mask: self.dice.pick(&[0xff, 0xff, 1, 2, 0]), from }
    }

    fn any_delivery(&mut self) -> Delivery {
        self.dice.pick(&[
            Delivery::Auto,
            Delivery::Auto,
            Delivery::Eager,
            Delivery::Rendezvous,
            Delivery::Synchronous,
        ])
    }

    pub(super) fn send_tag(&mut self, end: usize) {
        let (tag, length, delivery) = (self.next_tag(), self.any_length(), self.any_delivery());
        let index = self.record(end, What::Send { tag }, length, self.place(end));
        let id = self.ends[end].id;
        if self.dice.one_in(6) && self.engine(end).try_send_tag(id, tag, noise(index, length)).is_ok() {
            return self.finish(index, Ok(Outcome::default()));
        }
        self.start(index, |engine, id, data, token| engine.send_tag(id, tag, data, delivery, token));
    }

    pub(super) fn send_active(&mut self, end: usize) {
        let (length, delivery, reply) = (self.any_length(), self.any_delivery(), self.dice.one_in(2));
        let index = self.record(end, What::Active, length, self.place(end));
        let header = [&seal(index).to_le_bytes(), noise(index + 1, self.dice.pick(&[0, 40, 8184]))].concat();
        self.start(index, |engine, id, data, token| {
            engine.send_active(id, index as u16, &header, reply, data, delivery, token)
        });
    }

    pub(super) fn receive(&mut self, end: usize) {
        let length = if self.dice.one_in(8) { self.any_length() } else { self.largest };
        let selector = self.any_selector(end);
        let index = self.record(end, What::Receive(selector), length, Some(Place::Receive(selector)));
        self.start(index, |engine, _, buffer, token| engine.receive_tag(selector, buffer, token));
    }

    pub(super) fn claim(&mut self, end: usize) {
        let selector = self.any_selector(end);
        match self.dice.below(3) {
            0 => _ = self.claim_by(end, selector),
            1 => {
                let found = self.engine(end).probe(selector);
                let message =
                    found.filter(|_| !self.is_forged(end)).map(|found| self.message_named(found.tag));
                assert!(
                    message.is_none_or(
                        |message| message.is_some_and(|message| self.wants(end, selector, message))
                    )
                );
            }
            _ => {
                let Ok(Some(crate::WholeMessage { tag, block, .. })) = self.engine(end).take_whole(selector)
                else {
                    return;
                };
                let index = self.record(end, What::Claim(selector), block.len().min(LARGEST), None);
                self.start(index, |engine, _, buffer, token| {
                    engine.fetch(Payload::Here(block), tag, buffer, token)
                });
            }
        }
    }

    fn claim_by(&mut self, end: usize, selector: Selector) -> bool {
        let Some(message) = self.engine(end).claim(selector) else { return false };
        let receive = self.record(end, What::Claim(selector), message.len().min(LARGEST), None);
        self.note_match(receive, message.tag, message.len());
        self.held.push(Held { receive, tag: message.tag, payload: message.payload, reply: None });
        true
    }

    pub(super) fn handle_active(&mut self, worker: usize, message: ActiveMessage) {
        let name = message.block.header().first_chunk().map_or(0, |name| u64::from_le_bytes(*name));
        let (sent, reply) = (self.message_named(name), message.reply);
        // A forged frame may go either way on the first connection, whose ends have their workers' numbers.
        let end = sent.map_or(worker, |sent| self.operations[sent].end ^ 1);
        let end = if self.is_forged(end) { worker } else { end };
        let receive = self.record(end, What::Fetch, message.length().min(LARGEST), None);
        if !self.is_forged(end) {
            let (sent, header) =
                (sent.expect("an active message that was sent"), &message.block.header()[8..]);
            assert!(message.id == sent as u16 && header == noise(sent + 1, header.len()));
            assert!(reply.is_none_or(|id| id == self.ends[end].id) && self.ends[end].worker == worker);
            let is_active = |other: &&Operation| other.end == end ^ 1 && matches!(other.what, What::Active);
            for other in self.operations.iter().filter(is_active) {
                let in_order = other.cancelled || other.partner.is_some() == (other.index < sent);
                assert!(in_order, "active message {sent} came out of order with {other:?}");
            }
        }
        self.note_match(receive, name, message.length());
        self.held.push(Held { receive, tag: name, payload: message.into_payload(), reply });
    }

    pub(super) fn use_held(&mut self) {
        if self.held.is_empty() {
            return;
        }
        let Held { receive, tag, payload, reply } = self.held.swap_remove(self.dice.below(self.held.len()));
        let Operation { end, what, .. } = self.operations[receive];
        if self.dice.one_in(5) {
            self.give_up(receive);
            self.engine(end).discard(payload, matches!(what, What::Fetch).then_some(7));
        } else {
            self.start(receive, |engine, _, buffer, token| engine.fetch(payload, tag, buffer, token));
        }
        reply.into_iter().for_each(|id| self.engine(end).return_endpoint(id));
    }

    /// Receives every message that has come. Returns whether there was one.
    pub(super) fn drain_messages(&mut self) -> bool {
        for end in [2, 3, 0, 1] {
            // The first end's worker has two, and a forged message could pass for anything.
            let from = (end == 2).then_some(self.ends[end].id).filter(|_| self.hazards.forgery);
            while self.claim_by(end, Selector { tag: 0, mask: 0, from }) {}
        }
        let any = !self.held.is_empty();
        while !self.held.is_empty() {
            self.use_held();
        }
        any
    }

    fn message_named(&self, tag: u64) -> Option<usize> {
        let index = (tag as u32 >> 8) as usize;
        (tag & !0xff == seal(index) && index < self.operations.len()).then_some(index)
    }

    /// Whether a receive at `end` with this selector matches a message.
    fn wants(&self, end: usize, selector: Selector, message: usize) -> bool {
        let message = &self.operations[message];
        let to = &self.ends[message.end ^ 1];
        message.tag().is_some_and(|tag| (tag ^ selector.tag) & selector.mask == 0)
            && to.worker == self.ends[end].worker
            && selector.from.is_none_or(|from| from == to.id)
    }

    fn note_match(&mut self, receive: usize, tag: u64, length: usize) {
        let Operation { end, what, partner, .. } = self.operations[receive];
        if self.is_forged(end) || partner.is_some() {
            return;
        }
        let message = self.message_named(tag).unwrap_or_else(|| panic!("nobody sent tag {tag:x}"));
        if let What::Receive(selector) | What::Claim(selector) = what {
            assert!(self.wants(end, selector, message) && self.operations[message].tag() == Some(tag));
        }
        self.operations[receive].partner = Some(message);
        let sent = &mut self.operations[message];
        assert!(sent.partner.replace(receive).is_none(), "{sent:?} was received twice");
        assert_eq!(length, if matches!(sent.what, What::Put { .. }) { 0 } else { sent.length });
    }

    pub(super) fn check_receive(&mut self, index: usize, result: Result<Outcome, ErrorKind>) {
        if let Ok(Outcome { tag, length }) | Err(ErrorKind::Truncated { tag, length }) = result {
            self.note_match(index, tag, length);
            assert_eq!(result.is_ok(), length <= self.operations[index].length);
        }
        let receive = &self.operations[index];
        match (result, receive.partner) {
            (Ok(Outcome { length, .. }), Some(message)) => {
                assert!(
                    receive.memory[..length] == *noise(message, length),
                    "{receive:?} has the wrong bytes"
                );
                if matches!(self.operations[message].what, What::Put { .. }) {
                    self.check_landed(message);
                }
            }
            (Ok(_) | Err(ErrorKind::Truncated { .. }), _) => {}
            (Err(_), Some(message)) => assert!(self.is_doubtful(message), "{receive:?} failed for no reason"),
            (Err(_), None) => {
                let bound = matches!(receive.what, What::Receive(Selector { from: Some(_), .. }));
                let ended = self.ends[receive.end].closed || self.ends[receive.end ^ 1].closed;
                let explained = (bound && (ended || self.connections[receive.end / 2].faulty))
                    || self.is_forged(receive.end)
                    || self.may_have_lost_its_match(receive);
                assert!(explained, "{receive:?} failed for no reason");
            }
        }
    }

    /// Whether a message may have been announced and then come to nothing.
    fn is_doubtful(&self, message: usize) -> bool {
        let message = &self.operations[message];
        message.cancelled || !self.is_welcome(message.end)
    }

    fn may_have_lost_its_match(&self, receive: &Operation) -> bool {
        let What::Receive(selector) = receive.what else { return false };
        (0..self.operations.len())
            .any(|message| self.wants(receive.end, selector, message) && self.is_doubtful(message))
    }

    fn has_closed_well(&self, end: usize) -> bool {
        self.operations
            .iter()
            .any(|close| close.end == end && matches!(close.what, What::Close) && close.succeeded())
    }

    pub(super) fn check_messages(&self) {
        let is_message = |sent: &&Operation| sent.tag().is_some() || matches!(sent.what, What::Active);
        for message in self.operations.iter().filter(is_message) {
            let receive = message.partner.map(|receive| &self.operations[receive]);
            assert!(!(message.cancelled && receive.is_some_and(Operation::succeeded)), "{message:?} arrived");
            let void = matches!(message.what, What::Put { .. }) && self.ends[message.end].is_unmapped();
            let is_due = message.succeeded() && self.is_welcome(message.end) && !void;
            assert!(!is_due || receive.is_some(), "{message:?} was lost");
            let is_promised = self.has_closed_well(message.end) && !self.is_forged(message.end);
            let is_excused = message.cancelled || void || !message.was_started || message.is_rejected();
            assert!(
                !is_promised || is_excused || message.succeeded(),
                "{message:?} failed, and its close did not"
            );
        }
        for receive in self.operations.iter().filter(|receive| !self.may_have_lost_its_match(receive)) {
            let (What::Receive(selector) | What::Claim(selector)) = receive.what else { continue };
            if receive.partner.is_none() && !receive.is_pending() {
                continue;
            }
            // A message that this receive matches may go to a younger one only if this has a better one.
            for message in
                self.operations.iter().filter(|message| self.wants(receive.end, selector, message.index))
            {
                let passed_over = message.partner.is_some_and(|other| other > receive.index);
                let has_better = receive
                    .partner
                    .is_some_and(|own| self.operations[own].end != message.end || own < message.index);
                assert!(!passed_over || has_better, "{receive:?} should have had {message:?}");
            }
        }
    }
}
