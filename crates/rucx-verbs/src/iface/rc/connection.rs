//! One end of an `rc` link: its credits, its unread messages, and what it has to tell its peer.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use zerocopy::FromZeros;

use super::transfer::Transfers;
use crate::iface::backend::State;
use crate::queue::{
    Operation, Payload, QueuePair, RemoteAddress, RemoteParams, SendQueue, SendResources, Work,
};
use crate::{Closed, Message, Port, PortAddress, Result};

/// Unread messages of one link.
pub(super) const CREDITS: u32 = 256;

/// What a send is for. It travels as the immediate data: a byte for the kind, and three for the number.
#[derive(Clone, Copy)]
pub(super) enum Control {
    /// It carries a message, and returns credits.
    Message {
        credits: u32,
    },
    Credit(u32),
    /// Connect a queue pair to this one, for our transfers.
    Request(u32),
    /// This queue pair is connected to the one that you named last.
    Grant(u32),
    /// Nothing more will come.
    Fin,
}

impl Control {
    #[inline]
    pub fn from_immediate(immediate: u32) -> Self {
        let number = immediate & 0xff_ffff;
        match immediate >> 24 {
            0 => Self::Message { credits: number },
            1 => Self::Credit(number),
            2 => Self::Request(number),
            3 => Self::Grant(number),
            _ => Self::Fin,
        }
    }

    #[inline]
    fn with(self, payload: Payload) -> Work {
        let immediate = match self {
            Self::Message { credits } => credits,
            Self::Credit(credits) => 1 << 24 | credits,
            Self::Request(queue) => 2 << 24 | queue,
            Self::Grant(queue) => 3 << 24 | queue,
            Self::Fin => 4 << 24,
        };
        Work::new(Operation::Send { immediate }, payload)
    }
}

#[derive(Clone, PartialEq)]
pub(super) enum Phase {
    Unconnected,
    Open,
    /// The link was dropped.
    Finished,
    Ended(Closed),
}

pub(super) struct Connection {
    pub phase: Phase,
    /// Gone once the connection has ended.
    pub sends: Option<SendQueue>,
    pub inbox: VecDeque<Message>,
    pub transfers: Transfers,
    pub credits: u32,
    /// When to make sure that the peer is there; none while there are signs that it is.
    pub next_probe: Option<Instant>,
    /// Credits for messages that were read, not yet returned.
    owed: u32,
    controls: VecDeque<Control>,
    /// What the peer's transfers arrive on.
    target: Option<QueuePair>,
    remote: RemoteParams,
}

impl Connection {
    pub fn new(pair: QueuePair, longest_transfer: usize) -> Self {
        Self {
            phase: Phase::Unconnected,
            sends: Some(SendQueue::new(pair)),
            inbox: VecDeque::new(),
            transfers: Transfers::new(longest_transfer),
            credits: 0,
            next_probe: None,
            owed: 0,
            controls: VecDeque::new(),
            target: None,
            remote: RemoteParams { port: PortAddress::new_zeroed(), seed: 0, timeout: Duration::ZERO },
        }
    }

    /// The first end to connect gets its credits only from the second, and so cannot send too early.
    pub fn connect(&mut self, port: &Port, remote: RemoteParams, queue: u32, second: bool) -> Result<()> {
        let Some(sends) = &self.sends else { return Ok(()) };
        sends.pair.connect(port, &remote, queue)?;
        (self.remote, self.phase) = (remote, Phase::Open);
        if second {
            self.credits = CREDITS;
            self.controls.push_back(Control::Credit(CREDITS));
        }
        Ok(())
    }

    /// Stages a message, for which there is a credit and room.
    #[inline]
    pub fn stage(&mut self, length: usize, fill: &mut dyn FnMut(&mut [u8]), resources: &mut SendResources) {
        if let Some(sends) = &mut self.sends
            && let Some(mut buffer) = resources.buffers.pop()
        {
            buffer.resize(length);
            fill(&mut buffer);
            self.credits -= 1;
            let control = Control::Message { credits: std::mem::take(&mut self.owed) };
            sends.stage(control.with(Payload::Buffer(buffer)), resources);
        }
    }

    /// Posts what is staged and whatever else is due, and tells whether some of that had to wait.
    #[inline]
    pub fn post(&mut self, resources: &mut SendResources) -> Result<bool> {
        let Some(sends) = &mut self.sends else { return Ok(false) };
        while sends.is_ready(resources)
            && let Some(control) = self.controls.pop_front()
        {
            sends.stage(control.with(Payload::None), resources);
        }
        sends.post(resources)?;
        Ok(self.transfers.post(resources)? || !self.controls.is_empty())
    }

    /// Counts a message as read, and tells whether there is now something to post.
    #[inline]
    pub fn handle_read(&mut self) -> bool {
        self.owed += 1;
        let due = self.owed == CREDITS / 4;
        if due {
            self.controls.push_back(Control::Credit(std::mem::take(&mut self.owed)));
        }
        due
    }

    /// Makes sure that a completion will tell when all that was sent has arrived.
    pub fn request_ack(&mut self) {
        if self.controls.is_empty() && self.sends.as_ref().is_some_and(SendQueue::ends_unsignalled) {
            self.controls.push_back(Control::Credit(std::mem::take(&mut self.owed)));
        }
    }

    pub fn request(&mut self, pair: QueuePair) {
        self.controls.push_back(Control::Request(pair.number()));
        self.transfers.give_queue(SendQueue::new(pair));
    }

    pub fn handle_request(&mut self, port: &Port, pair: QueuePair, queue: u32) -> Result<()> {
        if self.phase == Phase::Open {
            pair.connect(port, &self.remote, queue)?;
            self.controls.retain(|control| !matches!(control, Control::Grant(_)));
            self.controls.push_back(Control::Grant(pair.number()));
            self.target = Some(pair);
        }
        Ok(())
    }

    pub fn handle_grant(&mut self, port: &Port, queue: u32) -> Result<()> {
        self.transfers.connect(|pair| pair.connect(port, &self.remote, queue))
    }

    /// Stages a write of no bytes if the peer has been quiet for long, and tells whether it did.
    /// The peer's device answers, whatever its program is doing.
    pub fn probe(&mut self, now: Instant, resources: &mut SendResources) -> bool {
        let (Phase::Open, Some(sends)) = (&self.phase, &mut self.sends) else { return false };
        let due =
            now >= *self.next_probe.get_or_insert(now + self.remote.timeout / 4) && sends.is_ready(resources);
        if due {
            self.next_probe = None;
            self.inbox.shrink_to_fit();
            self.transfers.shrink();
            sends.shrink();
            sends.stage(Work::new(Operation::Write(RemoteAddress::default()), Payload::None), resources);
        }
        due
    }

    pub fn state(&self) -> State {
        let unfinished = self.controls.len() + self.sends.as_ref().map_or(0, SendQueue::len);
        match (&self.phase, unfinished) {
            (Phase::Ended(cause), _) => State::Ended(cause.clone()),
            (_, 0) => State::Drained,
            (Phase::Finished, 1) => State::Delivered,
            _ => State::Sending,
        }
    }

    pub fn finish(&mut self) {
        if self.phase == Phase::Open {
            self.phase = Phase::Finished;
            self.controls.clear();
            self.controls.push_back(Control::Fin);
        }
    }

    /// Gives up the queue pair for messages, unless that has been done before.
    pub fn end(&mut self, cause: Closed) -> Option<SendQueue> {
        self.sends.take().inspect(|_| (self.phase, self.target) = (Phase::Ended(cause), None))
    }
}
