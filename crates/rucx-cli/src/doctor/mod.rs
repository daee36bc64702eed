//! `rucx doctor`: finds faults by trying things, with a second process here or with another host.

mod findings;
mod hardware;
mod host;
mod paths;

use std::time::Duration;

use anyhow::Result;
use clap::Args;

use crate::measure::{Kind, Measurement, Test};
use crate::peer::{Peer, PeerOptions, Route};
use crate::units;
use findings::Findings;

/// How long a transfer is timed for.
const TEST_TIME: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    peer_options: PeerOptions,
}

pub fn main(Options { peer_options }: Options) -> Result<()> {
    let mut findings = Findings::default();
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

/// Measures one route between two processes of this host, and returns its speed in words.
fn measure_locally(peer: &mut Peer, route: &Route) -> Result<String> {
    Ok(measure_speed(peer, Some([route, route]))?.0)
}

/// Sends small and large messages, and returns their speed in words, and what the large ones found.
fn measure_speed(peer: &mut Peer, routes: Option<[&Route; 2]>) -> Result<(String, Measurement)> {
    const LARGE: usize = 1 << 20;
    let small = peer.measure(&Test::new(Kind::TagLat, 8, TEST_TIME), routes, &mut |_| ())?;
    let large = peer.measure(&Test::new(Kind::TagBw, LARGE, TEST_TIME), routes, &mut |_| ())?;
    let (latency, bandwidth) = (small.latency(50.0).unwrap_or_default(), large.rate() * LARGE as f64);
    Ok((format!("{}, {}", units::time(latency), units::bandwidth(bandwidth)), large))
}
