//! Each transport and each device of this host, whether rucx can use it or not.

use std::fs;

use anyhow::Result;
use rucx::Context;
use rucx_core::Interface;
use rucx_cuda::Driver;
use rucx_verbs::{Atomics, Discovery, Service};
use serde::Serialize;

use crate::peer::Route;
use crate::units;

/// The fields' names are those of the JSON.
#[derive(Serialize)]
pub struct Transport {
    pub name: &'static str,
    pub capabilities: &'static str,
    /// Why none of its devices can be used, where the cause is common to them.
    pub unusable: Option<String>,
    pub devices: Vec<Device>,
}

#[derive(Default, Serialize)]
pub struct Device {
    pub name: String,
    pub unusable: Option<String>,
    pub megabits_per_second: Option<u64>,
    pub mtu: Option<usize>,
    /// For people: addresses, the kind of fabric, a GPU's model.
    pub details: Vec<String>,
}

impl Transport {
    fn new(name: &'static str, capabilities: &'static str, found: Result<Vec<Device>, String>) -> Self {
        let unusable = found.as_ref().err().cloned();
        Self { name, capabilities, unusable, devices: found.unwrap_or_default() }
    }
}

pub fn transports(context: &Context) -> Result<Vec<Transport>> {
    let memory = || Ok(vec![Device { name: "memory".to_owned(), ..Device::default() }]);
    let mut cuda = Transport::new("cuda", "buffers in GPU memory, over any transport", gpus());
    let rdma = context.config().survey_rdma();
    let mut transports = Vec::from(
        [
            ("self", "every operation, from a worker to itself", memory()),
            (
                "shm",
                "every operation, on one host; allocated regions are reached by loads and stores",
                memory(),
            ),
            ("cma", "large messages, puts and gets in one copy, beside shm", memory()),
            ("tcp", "every operation; puts, gets and atomics need the target's progress", Ok(interfaces()?)),
            ("rc", "every operation, over RDMA; the device does puts and gets", ports(&rdma, Service::Rc)),
            ("ud", "every operation, over RDMA datagrams, for very many peers", ports(&rdma, Service::Ud)),
        ]
        .map(|(name, capabilities, found)| Transport::new(name, capabilities, found)),
    );

    let ruled_out_by = |name| {
        let setting = context.config().settings().find(|setting| setting.name == name)?;
        Some(format!("{name}={} ({}) rules it out", setting.value, setting.source))
    };
    let allowed = Route::all(context);
    // With all devices allowed, a transport that has a working one is missing only because of TLS.
    let unfiltered = Route::all(&Context::with_config(context.config().clone().with("NET_DEVICES", "all")?)?);
    for Transport { name, devices, .. } in &mut transports {
        for device in devices.iter_mut().filter(|device| device.unusable.is_none()) {
            let route = Route { transport: name.to_string(), device: device.name.clone() };
            if !allowed.contains(&route) {
                device.unusable =
                    ruled_out_by(if unfiltered.contains(&route) { "NET_DEVICES" } else { "TLS" });
            }
        }
    }
    if !Route::has(context, "cuda_copy") {
        cuda.devices.iter_mut().for_each(|gpu| gpu.unusable = ruled_out_by("TLS"));
    }
    transports.push(cuda);
    Ok(transports)
}

fn interfaces() -> Result<Vec<Device>> {
    let addresses = Interface::all()?;
    // Unlike the addresses, this file also names the interfaces that have none.
    let statistics = fs::read_to_string("/proc/net/dev").unwrap_or_default();
    let listed = statistics.lines().filter_map(|line| Some(line.split_once(':')?.0.trim()));
    let mut names: Vec<_> = addresses.iter().map(|address| &*address.name).chain(listed).collect();
    names.sort_unstable();
    names.dedup();
    let device = |name: &str| {
        let own: Vec<_> = addresses.iter().filter(|address| address.name == name).collect();
        let unusable = match own.first() {
            None => Some("it has no IP address"),
            Some(address) => (!address.is_up).then_some("it is down, or has no carrier"),
        };
        Device {
            name: name.to_owned(),
            unusable: unusable.map(str::to_owned),
            megabits_per_second: own.first().and_then(|address| address.speed()),
            mtu: fs::read_to_string(format!("/sys/class/net/{name}/mtu"))
                .ok()
                .and_then(|mtu| mtu.trim().parse().ok()),
            details: own.iter().map(|address| format!("{}/{}", address.ip, address.prefix)).collect(),
        }
    };
    Ok(names.into_iter().map(device).collect())
}

fn ports(survey: &rucx_verbs::Result<Discovery>, service: Service) -> Result<Vec<Device>, String> {
    let survey = survey.as_ref().map_err(ToString::to_string)?;
    let working = survey.ports.iter().map(|port| {
        let mut details = vec![port.fabric().to_string(), port.speed().to_string()];
        details.push(format!("GID {}", port.gid_index()));
        details.push(format!("partition {:#06x}", port.partition_key()));
        if !matches!((service, port.device().atomics()), (Service::Ud, _) | (_, Atomics::None)) {
            details.push("64-bit atomics".to_owned());
        }
        Device {
            name: port.name().to_owned(),
            unusable: port.supports(service).err().map(|error| error.to_string()),
            megabits_per_second: port.speed().megabits(),
            mtu: Some(port.mtu()),
            details,
        }
    });
    let skipped = survey.skipped.iter().map(|(name, error)| Device {
        name: name.clone(),
        unusable: Some(error.to_string()),
        ..Device::default()
    });
    let devices: Vec<_> = working.chain(skipped).collect();
    if devices.is_empty() { Err("this host has no RDMA device".to_owned()) } else { Ok(devices) }
}

fn gpus() -> Result<Vec<Device>, String> {
    let gpus = Driver::load().and_then(Driver::gpus).map_err(|error| error.to_string())?;
    let device = |gpu: rucx_cuda::Gpu| Device {
        name: format!("gpu{}", gpu.ordinal),
        details: vec![gpu.name, units::size(gpu.memory >> 20 << 20), format!("PCI {}", gpu.bus)],
        ..Device::default()
    };
    if gpus.is_empty() {
        Err("the CUDA driver sees no GPU".to_owned())
    } else {
        Ok(gpus.into_iter().map(device).collect())
    }
}
