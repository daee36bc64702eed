//! The paths to another host: every pair of devices by itself, and then what rucx chooses when left alone.

use anyhow::{Result, anyhow};
use rucx::{Address, Context, Endpoint, PathState, Setting, Source};

use super::findings::Findings;
use super::try_messages;
use crate::peer::{Offer, Peer, Route};

/// How many pairs are tried side by side, since those that fail mostly do so by silence.
const AT_ONCE: usize = 64;
const TIMEOUT: &str = "3s";

pub fn examine(context: &Context, peer: &mut Peer, findings: &mut Findings) -> Result<()> {
    let (ours, offers) = (Route::outward(context), peer.offers()?);
    let matches = |(route, offer): &(&Route, &Offer)| {
        route.transport == offer.route.transport && (route.device == "lo") == (offer.route.device == "lo")
    };
    let pairs: Vec<_> = ours
        .iter()
        .flat_map(|route| offers.iter().map(move |offer| (route, offer)))
        .filter(matches)
        .collect();
    for (routes, others, whose) in [
        (
            ours.iter().collect::<Vec<_>>(),
            offers.iter().map(|offer| &offer.route).collect::<Vec<_>>(),
            "the other",
        ),
        (offers.iter().map(|offer| &offer.route).collect(), ours.iter().collect(), "this"),
    ] {
        for route in
            routes.iter().filter(|route| others.iter().all(|other| other.transport != route.transport))
        {
            findings.note(
                route,
                format!("{whose} side has no {}, or its settings rule that out", route.transport),
            )?;
        }
    }

    let impatient = impatient(context)?;
    let mut working = Vec::new();
    for pairs in pairs.chunks(AT_ONCE) {
        let attempts: Vec<_> =
            pairs.iter().map(|&(route, offer)| attempt(&impatient, route, offer)).collect();
        for (&(route, offer), attempt) in pairs.iter().zip(attempts) {
            match attempt.and_then(|endpoint| Ok(endpoint.connected().wait()?)) {
                Ok(()) => working.push([route, &offer.route]),
                Err(_) if route.device == "lo" => {}
                Err(error) => findings.note(name([route, &offer.route]), reason(&error))?,
            }
        }
    }
    for &routes in &working {
        match try_messages(peer, Some(routes)) {
            Ok((speed, _)) => findings.ok(name(routes), speed)?,
            Err(error) => {
                let (cost, device) = ("it connects, and then loses the job's messages", &routes[0].device);
                let remedy = format!("give it one MTU all the way, or export RUCX_NET_DEVICES=^{device}");
                findings.broken(name(routes), error, (cost, &remedy))?
            }
        }
    }

    let (speed, chosen) = match try_messages(peer, None) {
        Ok(found) => found,
        Err(error) => {
            let remedy =
                "mend one of the paths above; `rucx info` on each host shows what its settings allow";
            return findings.broken("chosen", error, ("the two hosts cannot exchange messages", remedy));
        }
    };
    let used = chosen.paths.iter().filter(|path| !matches!(path.state, PathState::PassedOver(_)));
    findings.ok(
        "chosen",
        format!("{}: {speed}", used.map(ToString::to_string).collect::<Vec<_>>().join(" and ")),
    )?;
    if working.is_empty() {
        let cost =
            "programs that connect by a worker's address, as MPI does, cannot reach that host from this one";
        let remedy =
            "open a range of ports in its firewall, and export RUCX_TCP_PORT_RANGE=40000-40100 to match";
        findings.warn("ports", "only the listener's port can be reached", (cost, remedy))?;
    }
    Ok(())
}

/// The same context, but quick to give up, unless the user has said how long to wait.
fn impatient(context: &Context) -> Result<Context> {
    let is_chosen =
        |setting: Setting<'_>| setting.name == "CONNECT_TIMEOUT" && *setting.source != Source::Default;
    if context.config().settings().any(is_chosen) {
        return Ok(context.clone());
    }
    Ok(Context::with_config(context.config().clone().with("CONNECT_TIMEOUT", TIMEOUT)?)?)
}

fn attempt(context: &Context, route: &Route, offer: &Offer) -> Result<Endpoint> {
    let address: Address =
        offer.address.as_ref().map_err(|why| anyhow!("on the other side: {why}"))?.parse()?;
    Ok(route.confine(context)?.worker()?.connect(address)?)
}

/// Why a pair did not connect, without blaming the settings that kept the attempt to that pair.
fn reason(error: &anyhow::Error) -> String {
    let text = format!("{error:#}");
    let causes = ["cannot connect: ", "no path leads to it: "].iter().find_map(|lead| text.split_once(lead));
    let Some((_, causes)) = causes else { return text };
    let causes: Vec<_> = causes.split("; ").filter(|cause| !cause.contains("TLS")).collect();
    let causes = causes
        .join("; ")
        .replace("NET_DEVICES rules the device out", "no route leads there from this device");
    if causes.is_empty() { text } else { causes }
}

fn name([ours, theirs]: [&Route; 2]) -> String {
    if ours.is_network() { format!("{ours} -> {}", theirs.device) } else { ours.to_string() }
}
