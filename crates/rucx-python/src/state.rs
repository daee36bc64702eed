//! What a worker's lock guards, and how the engine's events change it. Nothing here runs Python code.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use pyo3::Python;
use rucx_core::{EndpointId, Engine, Event, ListenerId, Payload, Selector, Token};
use rucx_core::{Error, ErrorKind};

use crate::errors::{Result, failure};
use crate::frames;
use crate::inbox::{Channel, Inbox};
use crate::lines::{Lines, Topic};
use crate::memory::{Kind, Memory};
use crate::transfers::Transfers;

/// How long a cancel waits for a transport to finish a copy into the caller's buffer.
const COPY_LIMIT: Duration = Duration::from_secs(5);

/// How far connecting has come.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub enum Stage {
    #[default]
    Dialling,
    /// The listener's process has answered, though its program may be busy.
    Heard,
    Connected,
}

/// An endpoint that this side has not closed.
#[derive(Default)]
pub struct Peer {
    pub inbox: Inbox,
    pub assembly: Option<frames::Assembly>,
    /// Bytes of the stream that a cancelled read had taken.
    pub unread: VecDeque<u8>,
    pub stage: Stage,
    /// Why nothing more will come.
    pub end: Option<Error>,
    /// Why a channel has ended at a message that was lost.
    pub gaps: HashMap<Channel, Error>,
}

pub struct State {
    // The engine is dropped first: until then it may touch the memory of `transfers`.
    pub engine: Engine,
    pub transfers: Transfers,
    pub lines: Lines,
    pub peers: Peers,
    /// Each listener's clients that have not been handed out.
    pub clients: HashMap<ListenerId, VecDeque<EndpointId>>,
    pub serials: u64,
    /// Somebody may be asleep on the descriptor.
    pub armed: bool,
    /// That is a blocked thread, of which only one may be.
    pub has_sleeper: bool,
}

#[derive(Default)]
pub struct Peers(pub HashMap<EndpointId, Peer>);

impl Peers {
    pub fn get(&mut self, id: EndpointId) -> Result<&mut Peer> {
        self.0.get_mut(&id).ok_or_else(|| failure(ErrorKind::Closed, "the connection is closed"))
    }
}

impl State {
    pub fn new(engine: Engine) -> Self {
        Self {
            engine,
            transfers: Transfers::default(),
            lines: Lines::default(),
            peers: Peers::default(),
            clients: HashMap::default(),
            serials: 0,
            armed: false,
            has_sleeper: false,
        }
    }

    /// Returns whether anything happened.
    pub fn progress(&mut self) -> bool {
        let moved = self.engine.progress();
        if moved {
            self.collect();
        }
        moved
    }

    /// Returns whether the descriptor will become readable once there is work.
    pub fn arm(&mut self) -> bool {
        self.armed = self.engine.arm();
        if !self.armed {
            self.collect();
        }
        self.armed
    }

    fn collect(&mut self) {
        while let Some(event) = self.engine.next_event() {
            self.note(event);
        }
        // Sorting all messages by sender costs less than asking for each waiting task in turn.
        while let Some(message) = self.engine.claim(Selector { tag: 0, mask: 0, from: None }) {
            self.deliver(message.from, Channel::Tag(message.tag), message.payload);
        }
    }

    fn note(&mut self, event: Event) {
        match event {
            Event::Done(token, result) => {
                if let Some(topic) = self.transfers.finish(token, result) {
                    self.lines.wake(topic);
                }
            }
            Event::Active(message) => {
                let (id, sender) = (message.id, message.reply);
                match sender.filter(|_| id == frames::ACTIVE_ID) {
                    Some(sender) => self.deliver(sender, Channel::Frames, message.into_payload()),
                    None => self.engine.discard(message.into_payload(), None),
                }
                if let Some(sender) = sender {
                    self.engine.return_endpoint(sender);
                }
            }
            Event::Readable(id) => self.lines.wake(Topic::Stream(id)),
            Event::Heard(id) => self.reach(id, Stage::Heard),
            Event::Connected(id) => self.reach(id, Stage::Connected),
            Event::Failed(id, error) => {
                if let Some(peer) = self.peers.0.get_mut(&id) {
                    peer.end = Some(error);
                    self.lines.wake_all(id);
                }
            }
            // Clients are accepted at once, as a kernel does for a socket. One that fails here is told so.
            Event::Request(listener, request) => {
                if let Some(clients) = self.clients.get_mut(&listener)
                    && let Ok(id) = self.engine.accept(*request, Default::default())
                {
                    clients.push_back(id);
                    self.peers.0.insert(id, Peer::default());
                    self.lines.wake(Topic::Clients(listener));
                }
            }
            Event::Arrived | Event::Alarm => {}
        }
    }

    fn reach(&mut self, id: EndpointId, stage: Stage) {
        if let Some(peer) = self.peers.0.get_mut(&id).filter(|peer| peer.stage < stage) {
            peer.stage = stage;
            self.lines.wake(Topic::Connected(id));
        }
    }

    fn deliver(&mut self, from: EndpointId, channel: Channel, payload: Payload) {
        match self.peers.0.get_mut(&from) {
            Some(peer) => {
                peer.inbox.push(channel, payload, &mut self.engine);
                self.lines.wake(Topic::Messages(from, channel));
            }
            None => self.engine.abandon(payload),
        }
    }

    /// Drops what has come from an endpoint, and fails whoever waits for more. Returns whether it was open.
    pub fn forget(&mut self, id: EndpointId) -> bool {
        let Some(peer) = self.peers.0.remove(&id) else { return false };
        peer.inbox.clear(&mut self.engine, &mut self.transfers);
        self.lines.wake_all(id);
        true
    }

    pub fn abort(&mut self, id: EndpointId) {
        // Short sends may still be gathered for one write.
        self.progress();
        self.forget(id);
        self.engine.abort(id);
    }

    /// Gives a caller's buffer back from a receive of `length` bytes, which goes on in memory of our own.
    pub fn rehome(&mut self, py: Python<'_>, id: EndpointId, token: Token, length: usize) -> Result<()> {
        let spare = Memory::new(py, Kind::Bytes, length)?;
        self.progress_until(|state| state.transfers.rehome(&mut state.engine, id, token, &spare))
    }

    /// Waits out a copy that needs nobody's help, and so is short.
    pub fn progress_until(&mut self, mut over: impl FnMut(&mut Self) -> Result<bool>) -> Result<()> {
        let limit = Instant::now() + COPY_LIMIT;
        while !over(self)? {
            self.progress();
            if Instant::now() > limit {
                return Err(failure(ErrorKind::TimedOut, "a copy has stopped half way"));
            }
        }
        Ok(())
    }
}
