//! The paths to another host: every pair of devices by itself, and then what rucx chooses when left alone.

use anyhow::{Result, anyhow};
use rucx::{Address, Context, Endpoint, PathState, Setting, Source};

use super::findings::Findings;
use super::measure_speed;
use crate::peer::{Peer, Route, RouteAddress};

/// How many pairs are tried side by side, since those that fail mostly time out.
const CONCURRENT_ATTEMPTS: usize = 64;
const TIMEOUT: &str = "3s";

pub fn examine(context: &Context, peer: &mut Peer, findings: &mut Findings) -> Result<()> {
    let (ours, theirs) = (Route::to_other_processes(context), peer.addresses()?);
    let mut pairs = Vec::new();
    for route in &ours {
        let same_transport = theirs.iter().filter(|remote| remote.route.transport == route.transport);
        if same_transport.clone().next().is_none() {
            findings.note(route, lacks("the other", route))?;
        }
        // Loopback leads only to loopback.
        let plausible =
            same_transport.filter(|remote| (route.device == "lo") == (remote.route.device == "lo"));
        pairs.extend(plausible.map(|remote| (route, remote)));
    }
    for RouteAddress { route, .. } in &theirs {
        if ours.iter().all(|own| own.transport != route.transport) {
            findings.note(route, lacks("this", route))?;
        }
    }

    let context = with_short_timeout(context)?;
    let mut working = Vec::new();
    for pairs in pairs.chunks(CONCURRENT_ATTEMPTS) {
        let attempts: Vec<_> =
            pairs.iter().map(|&(route, remote)| attempt(&context, route, remote)).collect();
        for (&(route, remote), attempt) in pairs.iter().zip(attempts) {
            match attempt.and_then(|endpoint| Ok(endpoint.connected().wait().map(|()| endpoint.paths())?)) {
                Ok(paths) if paths.iter().any(|path| path.drops_large_packets) => findings.broken(
                    name([route, &remote.route]),
                    "it passes small packets and drops large ones",
                    ("jobs take another network, or are slow on this one", "give it one MTU all the way"),
                )?,
                Ok(_) => working.push([route, &remote.route]),
                // That is to be expected, unless the other side is on this host.
                Err(_) if route.device == "lo" => {}
                Err(error) => findings.note(name([route, &remote.route]), reason(&error))?,
            }
        }
    }
    for &routes in &working {
        let (cost, device) = ("it connects, and then loses the job's messages", &routes[0].device);
        let remedy = format!("give it one MTU all the way, or export RUCX_NET_DEVICES=^{device}");
        findings.check_speed(name(routes), measure_speed(peer, Some(routes)), (cost, &remedy))?;
    }

    let mut paths = Vec::new();
    let chosen = measure_speed(peer, None).map(|speed| {
        paths = speed.paths.clone();
        let used = paths.iter().filter(|path| !matches!(path.state, PathState::PassedOver(_)));
        format!("{}: {speed}", used.map(ToString::to_string).collect::<Vec<_>>().join(" and "))
    });
    let remedy = "mend one of the paths above; `rucx info` on each host shows what its settings allow";
    let works = findings.check("chosen", chosen, ("the two hosts cannot exchange messages", remedy))?;
    for mut path in paths {
        let reason = path.reason();
        let verdict = match std::mem::replace(&mut path.state, PathState::Main) {
            PathState::PassedOver(_) => "not used",
            PathState::Rail => "a rail",
            _ => "the main path",
        };
        findings.note(path, format!("{verdict}: {reason}"))?;
    }
    // That went through the listener, whereas the pairs connected by address.
    if works && working.is_empty() {
        let cost =
            "programs that connect by a worker's address, as MPI does, cannot reach that host from this one";
        let remedy =
            "open a range of ports in its firewall, and export RUCX_TCP_PORT_RANGE=40000-40100 to match";
        findings.warn("ports", "only the listener's port can be reached", (cost, remedy))?;
    }
    Ok(())
}

fn lacks(side: &str, route: &Route) -> String {
    format!("{side} side has no {}, or its settings rule that out", route.transport)
}

/// The same context with a short `CONNECT_TIMEOUT`, unless the user has set one.
fn with_short_timeout(context: &Context) -> Result<Context> {
    let is_chosen =
        |setting: Setting<'_>| setting.name == "CONNECT_TIMEOUT" && *setting.source != Source::Default;
    if context.config().settings().any(is_chosen) {
        return Ok(context.clone());
    }
    Ok(Context::with_config(context.config().clone().with("CONNECT_TIMEOUT", TIMEOUT)?)?)
}

fn attempt(context: &Context, route: &Route, remote: &RouteAddress) -> Result<Endpoint> {
    let address: Address =
        remote.address.as_ref().map_err(|why| anyhow!("on the other side: {why}"))?.parse()?;
    Ok(route.restrict(context)?.worker()?.connect(address)?)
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
