//! The checks of RDMA devices and GPUs. Their absence is no fault.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use rucx::Context;
use rucx_cuda::{Driver, Kind, Memory};
use rucx_verbs::Error;
use rustix::process::{Resource, getrlimit};

use super::findings::Findings;
use super::measure_locally;
use crate::peer::{Peer, Route};
use crate::units;

const RULED_OUT: &str = "TLS or NET_DEVICES rules it out";
const WITHOUT_RDMA: &str = "its traffic takes another device, or TCP";
const UNLOCK: &str = "ulimit -l unlimited; if that is refused, add `* - memlock unlimited` to /etc/security/limits.conf, \
                      or start the container with `--ulimit memlock=-1`";

pub fn check_rdma(findings: &mut Findings, context: &Context, peer: &mut Peer) -> Result<()> {
    let (survey, routes) = (context.config().survey_rdma(), Route::all(context));
    let found = survey.as_ref().ok().filter(|survey| survey.ports.len() + survey.skipped.len() > 0);
    let Some(found) = found else {
        // Only the kernel can tell a host with no device from one that lacks the user-space driver.
        if fs::read_dir("/sys/class/infiniband").map_or(0, Iterator::count) == 0 {
            return findings.note("RDMA", "this host has no device");
        }
        let why = survey.map_or_else(|error| error.to_string(), |_| "libibverbs finds none".to_owned());
        let text = format!("the kernel has a device, but {why}");
        let remedy = "install ibverbs-providers, `modprobe ib_uverbs`, and give a container /dev/infiniband";
        return findings.warn("RDMA", text, ("all traffic takes TCP", remedy));
    };

    match getrlimit(Resource::Memlock).current.map(|bytes| units::size(bytes as usize)) {
        None => findings.ok("locked memory", "no limit")?,
        Some(size) => {
            let cost = "what cannot be registered is copied, and a large job may fail to make its queues";
            findings.warn("locked memory", format!("a process may have {size}"), (cost, UNLOCK))?
        }
    }
    for (name, error) in &found.skipped {
        let check = format!("see `ibv_devinfo -d {}` and `dmesg`", name.split(':').next().unwrap_or(name));
        match error {
            _ if !context.config().allows_rdma(name) => findings.note(name, RULED_OUT)?,
            // Many hosts have a port that is meant to be idle.
            Error::Unusable(_) => findings.warn(name, error, (WITHOUT_RDMA, &check))?,
            Error::LockedMemory { .. } => findings.broken(name, error, (WITHOUT_RDMA, UNLOCK))?,
            _ => findings.broken(name, error, (WITHOUT_RDMA, &check))?,
        }
    }
    for port in &found.ports {
        let own: Vec<_> = routes.iter().filter(|route| route.device == port.name()).collect();
        if own.is_empty() {
            findings.note(port.name(), RULED_OUT)?;
        }
        for route in own {
            let speed = measure_locally(peer, route).map(|speed| format!("{speed} in loopback"));
            let remedy = format!("do as the error says, or export RUCX_NET_DEVICES=^{}", route.device);
            findings.check(route, speed, ("connecting through it fails", &remedy))?;
        }
    }
    Ok(())
}

pub fn check_gpus(findings: &mut Findings) -> Result<()> {
    let cost = "buffers in GPU memory cannot be used";
    let (driver, gpus) = match Driver::load().and_then(|driver| Ok((driver, driver.gpus()?))) {
        Ok((driver, gpus)) if !gpus.is_empty() => (driver, gpus),
        Err(error) if Path::new("/dev/nvidiactl").exists() => {
            let remedy = "see `nvidia-smi` and CUDA_VISIBLE_DEVICES; for a container, `--gpus all`";
            return findings.warn("GPU", error, (cost, remedy));
        }
        _ => return findings.note("GPU", "this host has no CUDA driver, or no GPU"),
    };
    for gpu in gpus {
        let name = copy_round_trip(driver, gpu.ordinal).map(|()| gpu.name);
        let remedy = "see `nvidia-smi` for its state and its other users";
        findings.check(format!("gpu{}", gpu.ordinal), name, (cost, remedy))?;
    }
    Ok(())
}

fn copy_round_trip(driver: &'static Driver, ordinal: u32) -> Result<()> {
    let (there, mut back) = (std::array::from_fn::<_, 256, _>(|index| index as u8), [0; 256]);
    let memory = Memory::new(&rucx_cuda::Context::primary(driver, ordinal)?, Kind::Device, there.len())?;
    memory.write(0, &there)?;
    memory.read(0, &mut back)?;
    ensure!(there == back, "a copy to it came back damaged");
    Ok(())
}
