//! `rucx doctor`: finds faults by trying things, with a second process here or with another host.

mod findings;
mod hardware;
mod host;
mod paths;

use std::time::Duration;

use anyhow::Result;
use clap::Args;

use crate::measure::{Kind, Measurement, Test};
use crate::peer::{Peer, Place, Route};
use crate::units;
use findings::Findings;

/// How long a transfer is timed for.
const GLANCE: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    place: Place,
}

pub fn main(Options { place }: Options) -> Result<()> {
    let mut findings = Findings::default();
    match &place.host {
        _ if place.listen => place.serve(&crate::context()?, &[]),
        Some(host) => {
            let context = crate::context()?;
            let mut peer = Peer::dial(&context, host, place.port, Vec::new())?;
            let outcome = paths::examine(&context, &mut peer, &mut findings);
            peer.end(outcome.and_then(|()| findings.verdict()))
        }
        None => host::examine(&mut findings).and_then(|()| findings.verdict()),
    }
}

/// Sends small and large messages, and returns their speed in words, and what the large ones found.
fn try_messages(peer: &mut Peer, routes: Option<[&Route; 2]>) -> Result<(String, Measurement)> {
    const LARGE: usize = 1 << 20;
    let small = peer.measure(&Test::new(Kind::TagLat, 8, GLANCE), routes, &mut |_| ())?;
    let large = peer.measure(&Test::new(Kind::TagBw, LARGE, GLANCE), routes, &mut |_| ())?;
    let (latency, bandwidth) = (small.median.unwrap_or_default(), large.rate() * LARGE as f64);
    Ok((format!("{}, {}", units::time(latency), units::bandwidth(bandwidth)), large))
}
