//! What a worker's lock guards, and how the engine's events change it. Nothing here runs Python code.

use std::collections::VecDeque;
use std::task;

use foldhash::{HashMap, HashSet};
use pyo3::{Py, PyAny};
use rucx_core::completion::{Binding, Completions, Notification};
use rucx_core::{EndpointId, Engine, Error, ErrorKind, Event, ListenerId, Selector, Token};

use crate::burst::Burst;
use crate::errors::{Result, failure};
use crate::frames;
use crate::inbox::{Channel, Inbox};
use crate::memory::Memory;
use crate::release::Deferred;

/// What callers wait for. Only the first in a queue may take, so they are served in order and woken one by one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum WaitQueue {
    Connected(EndpointId),
    Messages(EndpointId, Channel),
    /// Receives and probes that have yet to pick a tag. Their masks differ, so all are woken, and any may take.
    Matches(EndpointId),
    Stream(EndpointId),
    Ended(EndpointId),
    Clients(ListenerId),
    Stopped(ListenerId),
    /// The peers that have connected to the worker's address.
    Opened,
}

pub enum Waker {
    /// An asyncio future, to be completed when its operation should be polled again.
    Future(Deferred<Py<PyAny>>),
    Thread(task::Waker),
    /// Whoever is then first in this queue: a fetch outlives a receive that is cancelled.
    Queue(WaitQueue),
}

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
    /// It was made from a worker's address, so the engine does not take the peer's close for its end.
    pub is_by_address: bool,
    /// Why nothing more will come.
    pub end: Option<Error>,
    /// Why a channel has ended at a message that was lost.
    pub gaps: HashMap<Channel, Error>,
}

pub struct State {
    // The engine is dropped first: until then it may touch the memory in `completions`.
    pub engine: Engine,
    pub completions: Completions<WaitQueue, Memory, Waker>,
    /// The pending operations that are worth releasing the GIL for.
    pub bulk: HashSet<Token>,
    /// The futures for the event loop's next turn.
    pub woken: Vec<Deferred<Py<PyAny>>>,
    pub peers: HashMap<EndpointId, Peer>,
    /// Each listener's clients that have not been handed out.
    pub clients: HashMap<ListenerId, VecDeque<EndpointId>>,
    /// The peers that have connected to the worker's address, and have not been handed out.
    pub opened: VecDeque<EndpointId>,
    pub burst: Burst,
    /// An event loop may be asleep on the descriptor.
    pub armed: bool,
}

impl AsMut<Engine> for State {
    fn as_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}

impl Binding for State {
    fn arm(&mut self) -> bool {
        self.armed = self.woken.is_empty() && self.engine.arm();
        self.armed
    }
}

impl State {
    pub fn new(mut engine: Engine) -> Self {
        engine.watch_arrivals();
        let (completions, bulk, woken, peers, clients, opened, burst, armed) = Default::default();
        Self { engine, completions, bulk, woken, peers, clients, opened, burst, armed }
    }

    pub fn peer(&mut self, id: EndpointId) -> Result<&mut Peer> {
        self.peers.get_mut(&id).ok_or_else(|| failure(ErrorKind::Closed, "the connection is closed"))
    }

    /// Returns whether anything happened.
    pub fn progress(&mut self) -> bool {
        let moved = self.engine.progress();
        self.take_opened();
        while let Some(event) = self.engine.next_event() {
            self.handle_event(event);
        }
        self.notify();
        moved
    }

    /// Gives each peer that has connected by address its inbox, before any of its messages is handled.
    fn take_opened(&mut self) {
        while let Some(id) = self.engine.next_opened() {
            if self.engine.user_data(id).is_some() && !self.engine.is_owned(id) {
                self.peers
                    .insert(id, Peer { is_by_address: true, stage: Stage::Connected, ..Peer::default() });
                self.opened.push_back(id);
                self.completions.wake_first(WaitQueue::Opened);
            }
        }
    }

    /// Wakes the threads whose operations are due, and collects the futures.
    pub fn notify(&mut self) {
        while let Some(notification) = self.completions.next_notification() {
            match notification {
                Notification::Wake(_, Waker::Future(future)) => self.woken.push(future),
                Notification::Wake(_, Waker::Thread(thread)) => thread.wake(),
                Notification::Wake(_, Waker::Queue(queue)) => self.completions.wake_first(queue),
                Notification::Release(memory) => drop(memory),
            }
        }
    }

    fn handle_event(&mut self, event: Event) {
        match event {
            Event::Done(token, result) => self.complete(token, result),
            Event::Arrived => self.claim_messages(),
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
            Event::Readable(id) => {
                self.completions.wake_first(WaitQueue::Stream(id));
                if self.peers.get(&id).is_some_and(|peer| peer.is_by_address)
                    && let Err(error) = self.engine.check_arrivals(id)
                {
                    self.claim_messages();
                    self.handle_end(id, error);
                }
            }
            Event::Heard(id) => self.advance_to(id, Stage::Heard),
            Event::Connected(id) => self.advance_to(id, Stage::Connected),
            Event::Failed(id, error) => self.handle_end(id, error),
            // Clients are accepted at once, as a kernel does for a socket. One that fails here is told so.
            Event::Request => {
                if let Some((listener, request)) = self.engine.take_request()
                    && let Some(clients) = self.clients.get_mut(&listener)
                    && let Ok(id) = self.engine.accept(*request, Default::default())
                {
                    clients.push_back(id);
                    self.peers.insert(id, Peer::default());
                    self.completions.wake_first(WaitQueue::Clients(listener));
                }
            }
            Event::Alarm => {}
        }
    }

    fn handle_end(&mut self, id: EndpointId, error: Error) {
        let Some(peer) = self.peers.get_mut(&id) else { return };
        peer.end.get_or_insert(error);
        let has_left_nothing =
            peer.inbox.is_empty() && self.engine.stream_available(id).is_ok_and(|count| count == 0);
        self.wake_waiters_of(id);
        // A program that only offers regions never accepts its peers, and they must not pile up.
        if has_left_nothing && let Some(position) = self.opened.iter().position(|&own| own == id) {
            self.opened.remove(position);
            self.peers.remove(&id);
            self.engine.return_endpoint(id);
        }
    }

    /// Sorting all messages by sender costs less than asking for each waiting task in turn.
    fn claim_messages(&mut self) {
        // The engine reports an arrival only on request, and then only once.
        self.engine.watch_arrivals();
        while let Some(message) = self.engine.claim(Selector { tag: 0, mask: 0, from: None }) {
            self.deliver(message.from, Channel::Tag(message.tag), message.payload);
        }
    }

    fn advance_to(&mut self, id: EndpointId, stage: Stage) {
        if let Some(peer) = self.peers.get_mut(&id).filter(|peer| peer.stage < stage) {
            peer.stage = stage;
            self.completions.wake_first(WaitQueue::Connected(id));
        }
    }

    fn wake_waiters_of(&mut self, ended: EndpointId) {
        use WaitQueue::{Connected, Ended, Matches, Messages, Stream};
        self.completions.wake_all(Matches(ended));
        for queue in self.completions.queues().collect::<Vec<_>>() {
            if matches!(queue, Connected(id) | Messages(id, _) | Stream(id) | Ended(id) if id == ended) {
                self.completions.wake_first(queue);
            }
        }
    }

    /// Drops what has come from an endpoint, and fails whoever waits for more. Returns whether it was open.
    pub fn forget(&mut self, id: EndpointId) -> bool {
        let Some(peer) = self.peers.remove(&id) else { return false };
        self.abandon_messages(peer.inbox.into_messages());
        self.wake_waiters_of(id);
        true
    }

    pub fn abort(&mut self, id: EndpointId) {
        // Short sends may still be gathered for one write.
        self.progress();
        self.forget(id);
        self.engine.abort(id);
    }
}
