//! Which pairs of ports have lately been silent, so that each new peer does not wait for them again.

use std::time::{Duration, Instant};

use rucx_verbs::PortAddress;

/// For how long a silence is held against a pair, and how many are remembered.
const MEMORY: Duration = Duration::from_secs(60);
const MAX_SILENCES: usize = 256;

struct Silence {
    /// The index of our port, and the peer's port.
    pair: (u8, PortAddress),
    at: Instant,
    /// Our port has reached some peer since.
    is_excused: bool,
}

#[derive(Default)]
pub(super) struct Health(Vec<Silence>);

impl Health {
    pub fn note(&mut self, pair: (u8, PortAddress), has_worked: bool) {
        self.0.retain(|silence| silence.pair != pair && silence.at.elapsed() < MEMORY);
        if has_worked {
            self.0.iter_mut().for_each(|silence| silence.is_excused |= silence.pair.0 == pair.0);
        } else {
            self.0.drain(..self.0.len().saturating_sub(MAX_SILENCES - 1));
            self.0.push(Silence { pair, at: Instant::now(), is_excused: false });
        }
    }

    /// One silence may be the fault of either port, so ours counts as dead only after a second.
    pub fn has_failed(&self, pair: (u8, PortAddress)) -> bool {
        let ours =
            || self.0.iter().filter(|silence| silence.pair.0 == pair.0 && silence.at.elapsed() < MEMORY);
        ours().any(|silence| silence.pair == pair)
            || ours().filter(|silence| !silence.is_excused).count() >= 2
    }
}

#[test]
fn a_port_is_blamed_for_two_silent_peers_until_it_reaches_a_third() {
    let peer = |number: u8| -> PortAddress { zerocopy::transmute!([number; 24]) };
    let mut health = Health::default();
    let failed = |health: &Health| {
        [(0, 1), (0, 3), (1, 1)].map(|(ours, theirs)| health.has_failed((ours, peer(theirs))))
    };
    health.note((0, peer(1)), false);
    assert_eq!(failed(&health), [true, false, false]);
    health.note((0, peer(2)), false);
    assert_eq!(failed(&health), [true, true, false]);
    health.note((0, peer(4)), true);
    assert_eq!(failed(&health), [true, false, false]);
    health.note((0, peer(1)), true);
    assert_eq!(failed(&health), [false; 3]);
}
