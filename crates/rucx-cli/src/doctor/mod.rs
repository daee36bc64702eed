//! `rucx doctor`: finds faults by trying things, with a second process here or with another host.

mod findings;
mod hardware;
mod host;
mod paths;

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use rucx::{Path, PathState};

use crate::measure::{Kind, Test};
use crate::peer::{Peer, PeerOptions, Route};
use crate::units;
use findings::Findings;

/// How long a transfer is timed for.
const TEST_TIME: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    peer_options: PeerOptions,

    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

pub fn main(Options { peer_options, json }: Options) -> Result<()> {
    let mut findings = Findings::new(json);
    match &peer_options.host {
        _ if peer_options.listen => peer_options.serve(&crate::context()?, &[]),
        Some(host) => {
            let context = crate::context()?;
            let mut peer = Peer::dial(&context, host, peer_options.port, Vec::new())?;
            let outcome = paths::examine(&context, &mut peer, &mut findings);
            peer.end(outcome.and_then(|()| findings.verdict()))
        }
        None => host::examine(&mut findings).and_then(|()| findings.verdict()),
    }
}

/// What small and large messages have shown of a path.
struct Speed {
    /// In seconds, at the median.
    latency: f64,
    bandwidth: f64,
    /// What became of each path, for the large ones.
    paths: Vec<Path>,
}

impl Speed {
    /// The limits are some twenty times what a slow machine takes. Between hosts, distance alone can explain any latency.
    fn is_far_too_slow(&self) -> bool {
        let Some(main) = self.paths.iter().find(|path| path.state == PathState::Main) else { return false };
        let is_local = main.local.zip(main.remote).is_some_and(|(local, remote)| local.ip() == remote.ip());
        match main.transport {
            "shm" => self.latency > 20e-6 || self.bandwidth < 100e6,
            "tcp" if is_local => self.latency > 500e-6 || self.bandwidth < 50e6,
            "tcp" => self.bandwidth < 5e6,
            _ => self.latency > 5e-3 || self.bandwidth < 5e6,
        }
    }
}

impl fmt::Display for Speed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", units::time(self.latency), units::bandwidth(self.bandwidth))?;
        if self.paths.iter().any(|path| path.is_encrypted) { f.write_str(", encrypted") } else { Ok(()) }
    }
}

/// Measures one route between two processes of this host.
fn measure_locally(peer: &mut Peer, route: &Route) -> Result<Speed> {
    measure_speed(peer, Some([route, route]))
}

fn measure_speed(peer: &mut Peer, routes: Option<[&Route; 2]>) -> Result<Speed> {
    const LARGE: usize = 1 << 20;
    let small = peer.measure(&Test::new(Kind::TagLat, 8, TEST_TIME), routes, &mut |_| ())?;
    let large = peer.measure(&Test::new(Kind::TagBw, LARGE, TEST_TIME), routes, &mut |_| ())?;
    Ok(Speed {
        latency: small.latency(50.0).unwrap_or_default(),
        bandwidth: large.rate() * LARGE as f64,
        paths: large.paths,
    })
}
