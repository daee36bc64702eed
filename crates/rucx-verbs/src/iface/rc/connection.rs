//! One end of an `rc` link: its credits, its unread messages, and what it has to tell its peer.

use std::collections::VecDeque;
use std::time::Duration;

use super::pool::{MIN_WINDOW, Pool};
use crate::iface::backend::State;
use crate::iface::rma::SIGNAL;
use crate::iface::{Message, Storage};
use crate::memory::Buffer;
use crate::queue::{Operation, Payload, SendQueue, SendResources, Work};
use crate::{Closed, Error, Result};

/// The most unread messages of one link.
const MAX_UNREAD: u32 = 256;

/// What a send is for. It travels as the immediate data: a byte for the kind, and three for the number.
#[derive(Clone, Copy)]
pub(super) enum Control {
    /// It carries a message, and gives credits.
    Message {
        credits: u32,
    },
    Credit(u32),
    /// Our credits are no promise of a buffer, so your sends may wait for as long as this process is stopped.
    Overcommitted,
    /// Nothing more will come.
    Fin,
    /// A word about the link's channels.
    Signal(u32),
}

impl Control {
    #[inline]
    pub fn from_immediate(immediate: u32) -> Self {
        let number = immediate & 0xff_ffff;
        match immediate >> 24 {
            0 => Self::Message { credits: number },
            1 => Self::Credit(number),
            2 => Self::Overcommitted,
            _ if immediate & SIGNAL != 0 => Self::Signal(immediate),
            _ => Self::Fin,
        }
    }

    #[inline]
    fn with(self, payload: Payload) -> Work {
        let immediate = match self {
            Self::Message { credits } => credits,
            Self::Credit(credits) => 1 << 24 | credits,
            Self::Overcommitted => 2 << 24,
            Self::Fin => 3 << 24,
            Self::Signal(word) => word,
        };
        Work::new(Operation::Send { immediate }, payload)
    }
}

#[derive(Clone, PartialEq)]
pub(super) enum Phase {
    /// The peer may not have connected its queue pair yet, so nothing is sent before it has been heard.
    Unheard,
    Open,
    /// The link was dropped.
    Finished,
    Ended(Closed),
}

/// The receiving half: the messages that have come, and how many more may.
struct Inbox {
    messages: VecDeque<Message>,
    /// How many of them, at the back, still lie in their receive buffers.
    in_place: u32,
    /// The receive buffers that are promised to this link.
    window: u32,
    /// The credits that the peer has, or has spent on messages that are on their way.
    granted: u32,
    /// The messages since the last sweep, or since the window was widened.
    arrivals: u32,
}

impl Inbox {
    /// The credits that the peer could be given now.
    #[inline]
    fn due(&self) -> u32 {
        (self.window - self.in_place).min(MAX_UNREAD - self.messages.len() as u32) - self.granted
    }

    #[inline]
    fn grant(&mut self) -> u32 {
        let due = self.due();
        self.granted += due;
        due
    }
}

pub(super) struct Connection {
    pub phase: Phase,
    /// Gone once the connection has ended.
    pub sends: Option<SendQueue>,
    pub credits: u32,
    /// Whether it is in the list of those that hold receive buffers, and has been read from since the last tick.
    pub is_listed: bool,
    pub was_read: bool,
    /// For how long there has been no sign of the peer.
    pub silence: Duration,
    pub timeout: Option<Duration>,
    inbox: Inbox,
    /// The requests that wait for room in the send queue. They go ahead of later messages.
    controls: VecDeque<Work>,
    peer_is_overcommitted: bool,
}

impl Connection {
    /// The end that connects `second` starts with the smallest window, and its first send tells the other that both are ready.
    pub fn new(sends: SendQueue, second: bool, window: u32, timeout: Option<Duration>) -> Self {
        let (phase, credits, granted) =
            if second { (Phase::Open, MIN_WINDOW, 0) } else { (Phase::Unheard, 0, MIN_WINDOW) };
        let mut end = Self {
            phase,
            sends: Some(sends),
            credits,
            is_listed: false,
            was_read: false,
            silence: Duration::ZERO,
            inbox: Inbox { messages: VecDeque::new(), in_place: 0, window, granted, arrivals: 0 },
            controls: VecDeque::new(),
            peer_is_overcommitted: false,
            timeout,
        };
        end.give_credit();
        end
    }

    pub fn tell(&mut self, control: Control) {
        if matches!(self.phase, Phase::Unheard | Phase::Open) {
            self.controls.push_back(control.with(Payload::None));
        }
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
            sends.stage(
                Control::Message { credits: self.inbox.grant() }.with(Payload::Buffer(buffer)),
                resources,
            );
        }
    }

    /// Posts what is staged and whatever else is due, and tells whether some of that had to wait.
    #[inline]
    pub fn post(&mut self, resources: &mut SendResources) -> Result<bool> {
        let Some(sends) = self.sends.as_mut().filter(|_| self.phase != Phase::Unheard) else {
            return Ok(false);
        };
        while sends.is_ready(resources)
            && let Some(work) = self.controls.pop_front()
        {
            sends.stage(work, resources);
        }
        sends.post(resources).map(|()| !self.controls.is_empty())
    }

    /// Takes what has arrived, and tells whether there is now something to post.
    #[inline]
    pub fn handle_receive(
        &mut self,
        buffer: Buffer,
        control: Control,
        pool: &mut Pool,
    ) -> Result<bool, Closed> {
        let is_first = self.phase == Phase::Unheard;
        if is_first {
            self.phase = Phase::Open;
            self.give_credit();
        }
        let inbox = &mut self.inbox;
        let is_kept = matches!(control, Control::Message { .. }) && self.phase == Phase::Open;
        if is_kept && inbox.granted > 0 {
            inbox.messages.push_back(Message(Storage::InPlace(buffer)));
            (inbox.granted, inbox.in_place, inbox.arrivals) =
                (inbox.granted - 1, inbox.in_place + 1, inbox.arrivals + 1);
            if inbox.arrivals >= 2 * inbox.window {
                (inbox.window, inbox.arrivals) = (pool.widen(inbox.window, 2 * inbox.window), 0);
            }
        } else {
            pool.release(buffer);
            if is_kept {
                return Err(Error::Unusable("the peer sent more than it had credit for".into()).into());
            }
        }
        match control {
            Control::Message { credits } | Control::Credit(credits) => {
                self.credits = self.credits.saturating_add(credits)
            }
            Control::Overcommitted => self.peer_is_overcommitted = true,
            Control::Fin => return Err(Closed::ByPeer),
            Control::Signal(_) => {}
        }
        Ok(is_first)
    }

    /// Takes the next message.
    #[inline]
    pub fn read(&mut self) -> Option<Message> {
        let message = self.inbox.messages.pop_front()?;
        self.inbox.in_place -= u32::from(matches!(message.0, Storage::InPlace(_)));
        self.was_read = true;
        Some(message)
    }

    /// Sends credits by themselves once they are worth a send, and tells whether it did.
    #[inline]
    pub fn give_credit(&mut self) -> bool {
        let is_due = self.inbox.due() >= self.inbox.window / 2 && self.phase == Phase::Open;
        if is_due {
            let credits = self.inbox.grant();
            self.tell(Control::Credit(credits));
        }
        is_due
    }

    pub fn holds_buffers(&self) -> bool {
        self.inbox.in_place > 0
    }

    /// Copies the unread messages out of their receive buffers.
    pub fn spill(&mut self, pool: &mut Pool) {
        let count = std::mem::take(&mut self.inbox.in_place) as usize;
        for message in self.inbox.messages.iter_mut().rev().take(count) {
            let copy = Storage::Copied(message.to_vec());
            if let Storage::InPlace(buffer) = std::mem::replace(&mut message.0, copy) {
                pool.release(buffer);
            }
        }
    }

    /// Makes sure that a completion will tell when all that was posted has arrived.
    pub fn request_ack(&mut self) {
        if self.controls.is_empty() && self.sends.as_ref().is_some_and(SendQueue::ends_unsignalled) {
            self.controls.push_back(Work::probe());
        }
    }

    /// Lets `elapsed` pass. Fails if a completion is overdue, and otherwise tells whether there is something to post.
    pub fn sweep(&mut self, elapsed: Duration) -> Result<bool, Closed> {
        let Some(sends) = &mut self.sends else { return Ok(false) };
        if std::mem::take(&mut self.inbox.arrivals) == 0 && self.inbox.messages.is_empty() {
            self.inbox.messages.shrink_to(MIN_WINDOW as usize);
            sends.shrink();
        }
        let Some(timeout) = self.timeout else { return Ok(false) };
        if sends.stall(elapsed, self.peer_is_overcommitted) >= timeout {
            return Err(Closed::TimedOut);
        }
        self.silence += elapsed;
        let is_due = self.silence >= timeout / 4 && self.controls.is_empty() && self.phase == Phase::Open;
        if is_due {
            self.silence = Duration::ZERO;
            self.controls.push_back(Work::probe());
        }
        Ok(is_due)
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
        if matches!(self.phase, Phase::Unheard | Phase::Open) {
            self.controls.clear();
            self.tell(Control::Fin);
            self.phase = Phase::Finished;
        }
    }

    /// Gives up the queue pair, unless that has been done before.
    pub fn end(&mut self, cause: Closed) -> Option<SendQueue> {
        self.sends.take().inspect(|_| self.phase = Phase::Ended(cause))
    }

    /// Gives back all that it has of the pool.
    pub fn release(self, pool: &mut Pool) {
        pool.dismiss(self.inbox.window);
        for message in self.inbox.messages {
            if let Storage::InPlace(buffer) = message.0 {
                pool.release(buffer);
            }
        }
    }
}
