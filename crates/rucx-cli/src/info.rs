//! `rucx info`: the version, the devices and the settings, for people or as JSON.

use anyhow::Result;
use clap::Args;
use rucx::{Endpoint, Envelope, Setting};
use serde_json::{Map, Value, json};

use crate::devices::{self, Device, Transport};
use crate::run::library;
use crate::{print_line, units};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The version of UCX whose interface the library has.
const UCP_VERSION: &str = "1.23.0";

#[derive(Args)]
pub struct Options {
    /// List the transports and devices, and why any cannot be used (the default)
    #[arg(short, long)]
    devices: bool,

    /// List every setting, with its value, source and meaning
    #[arg(short, long)]
    config: bool,

    /// Show the version, and the library that `rucx run` preloads
    #[arg(short, long)]
    version: bool,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(options: Options) -> Result<()> {
    let (mut paragraphs, mut object) = (Vec::new(), Map::new());
    if options.version {
        let library = library::find().map(|path| path.display().to_string());
        let shown = library.as_ref().map_or_else(|error| format!("{error:#}"), Clone::clone);
        paragraphs
            .push(format!("# rucx version: {VERSION}\n# UCP interface: {UCP_VERSION}\n# Library: {shown}"));
        object
            .insert("version".into(), json!({"rucx": VERSION, "ucp": UCP_VERSION, "library": library.ok()}));
    }
    if options.devices || !(options.version || options.config) {
        let transports = devices::transports(&crate::context()?)?;
        paragraphs.extend(transports.iter().map(describe_transport));
        paragraphs.push(format!(
            "limits: messages of any size, {} of it inline; active-message headers of {}",
            units::size(Endpoint::TRY_LIMIT),
            units::size(Envelope::MAX_HEADER)
        ));
        object.insert("transports".into(), json!(transports));
        object
            .insert("limits".into(), json!({"inline": Endpoint::TRY_LIMIT, "header": Envelope::MAX_HEADER}));
    }
    if options.config {
        let config = crate::settings()?;
        paragraphs.extend(config.settings().map(describe_setting));
        let ignored = |Setting { name, value, source, .. }| {
            format!("# No effect on rucx ({source}): UCX_{name}={value}")
        };
        paragraphs.extend(config.ignored().map(ignored));
        paragraphs.extend(config.warnings().iter().map(|warning| format!("# Warning: {warning}")));
        object.insert("settings".into(), config.settings().map(setting_as_json).collect());
        object.insert("ignored".into(), config.ignored().map(setting_as_json).collect());
        object.insert("warnings".into(), json!(config.warnings()));
    }
    print_line(if options.json { serde_json::to_string_pretty(&object)? } else { paragraphs.join("\n\n") })
}

fn describe_transport(transport: &Transport) -> String {
    let mut lines = vec![format!("{}: {}", transport.name, transport.capabilities)];
    lines.extend(transport.unusable.iter().map(|why| format!("  not usable: {why}")));
    for Device { name, unusable, megabits_per_second, mtu, details } in &transport.devices {
        let facts = [megabits_per_second.map(units::link_speed), mtu.map(|mtu| format!("MTU {mtu}"))];
        let facts: Vec<_> = facts.iter().flatten().chain(details).map(String::as_str).collect();
        lines.push(match unusable {
            Some(why) => format!("  {name:<12} not usable: {why}"),
            None if facts.is_empty() => format!("  {name:<12} usable"),
            None => format!("  {name:<12} usable: {}", facts.join(", ")),
        });
    }
    lines.join("\n")
}

/// As in a `ucx.conf` file. The secret's mask must not become a secret there.
fn describe_setting(Setting { name, value, default, source, help, takes, .. }: Setting<'_>) -> String {
    let default = if value == default || default.is_empty() {
        String::new()
    } else {
        format!("; the default is {default}")
    };
    let remark = if name == "SECRET" { "# " } else { "" };
    // Without quotes the file would have a comment there.
    let quote = if value.contains([';', '#']) && !value.contains('"') { "\"" } else { "" };
    format!(
        "# {help}\n# Takes: {takes}\n# Source: {source}{default}\n{remark}RUCX_{name}={quote}{value}{quote}"
    )
}

fn setting_as_json(Setting { name, value, default, source, help, takes, .. }: Setting<'_>) -> Value {
    json!({"name": name, "value": value, "default": default, "source": source.to_string(), "help": help, "takes": takes})
}
