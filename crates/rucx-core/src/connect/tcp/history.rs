//! What a context has lately learnt by dialling, so that one dead path does not delay every connection.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

use super::Route;

/// Long enough for a job's start, and short enough that one lost packet does not keep it off its best network.
const MEMORY: Duration = Duration::from_secs(10);
const MOST_ENTRIES: usize = 4096;

#[derive(Default)]
pub(super) struct History {
    failed_at: HashMap<(Option<IpAddr>, bool, IpAddr), Instant>,
    /// The contexts whose ports have let us in.
    reached: HashSet<u64>,
}

fn key(route: &Route) -> (Option<IpAddr>, bool, IpAddr) {
    (route.from.map(|from| from.ip()), route.binds_device, route.to.ip())
}

impl History {
    pub fn note_failure(&mut self, route: &Route) {
        if self.failed_at.len() >= MOST_ENTRIES {
            self.failed_at.clear();
        }
        self.failed_at.insert(key(route), Instant::now());
    }

    pub fn note_success(&mut self, route: &Route) {
        self.failed_at.remove(&key(route));
    }

    pub fn has_failed(&self, route: &Route) -> bool {
        self.failed_at.get(&key(route)).is_some_and(|time| time.elapsed() < MEMORY)
    }

    pub fn note_reached(&mut self, context: u64) {
        if self.reached.len() >= MOST_ENTRIES {
            self.reached.clear();
        }
        self.reached.insert(context);
    }

    pub fn has_reached(&self, context: u64) -> bool {
        self.reached.contains(&context)
    }
}
