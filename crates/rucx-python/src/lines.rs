//! Who waits for what. Only the first in a line may take, so callers are served in order and woken one by one.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use foldhash::HashMap;
use pyo3::prelude::*;
use rucx_core::{EndpointId, ListenerId};

use crate::inbox::Channel;
use crate::release::Deferred;

/// An asyncio future, to be completed when its operation should be polled again.
pub type Waker = Deferred<Py<PyAny>>;

/// Names an operation of one worker. It is given at the first poll, so every line is sorted by it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Serial(pub u64);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Topic {
    Connected(EndpointId),
    Messages(EndpointId, Channel),
    Stream(EndpointId),
    Clients(ListenerId),
    /// The end of transfers that an operation has to itself.
    Own(Serial),
}

#[derive(Default)]
pub struct Lines {
    lines: HashMap<Topic, VecDeque<(Serial, Option<Waker>)>>,
    pub woken: Vec<Waker>,
    /// Counts the wake-ups, for blocked threads, which have no wakers.
    pub changes: u64,
}

impl Lines {
    pub fn is_turn_of(&self, serial: Serial, topic: Topic) -> bool {
        self.lines.get(&topic).and_then(VecDeque::front).is_none_or(|(first, _)| *first == serial)
    }

    pub fn join(&mut self, serial: Serial, topic: Topic) {
        self.lines.entry(topic).or_default().push_back((serial, None));
    }

    pub fn set_waker(&mut self, serial: Serial, topic: Topic, waker: Waker) {
        if let Some(line) = self.lines.get_mut(&topic)
            && let Ok(place) = line.binary_search_by_key(&serial.0, |(serial, _)| serial.0)
        {
            line[place].1 = Some(waker);
        }
    }

    pub fn leave(&mut self, serial: Serial, topic: Topic) {
        let Entry::Occupied(mut line) = self.lines.entry(topic) else { return };
        let Ok(place) = line.get().binary_search_by_key(&serial.0, |(serial, _)| serial.0) else { return };
        line.get_mut().remove(place);
        if line.get().is_empty() {
            line.remove();
        } else if place == 0 {
            self.wake(topic);
        }
    }

    pub fn wake(&mut self, topic: Topic) {
        if let Some((_, waker)) = self.lines.get_mut(&topic).and_then(VecDeque::front_mut) {
            self.woken.extend(waker.take());
            self.changes += 1;
        }
    }

    /// Wakes every line of an endpoint that has ended.
    pub fn wake_all(&mut self, endpoint: EndpointId) {
        let concerned = |topic: &&Topic| matches!(topic, Topic::Connected(id) | Topic::Messages(id, _) | Topic::Stream(id) if *id == endpoint);
        for topic in self.lines.keys().filter(concerned).copied().collect::<Vec<_>>() {
            self.wake(topic);
        }
    }
}
