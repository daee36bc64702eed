//! The checks of this host: its settings, its limits, and what two processes can do on it.

use std::fs;

use anyhow::Result;
use rucx::{Config, Context};
use rustix::process::{Resource, getrlimit};

use super::findings::Findings;
use super::{TEST_TIME, hardware, measure_locally};
use crate::measure::{Kind, Test};
use crate::peer::{Peer, Route};
use crate::run::library;

/// Fewer descriptors than a login usually has.
const FEW_DESCRIPTORS: u64 = 1024;

pub fn examine(findings: &mut Findings) -> Result<()> {
    check_descriptors(findings)?;
    let advice = ("`rucx run` does not work", "install a package of rucx, which has it");
    match library::find() {
        Ok(path) => findings.ok("library", path.display())?,
        Err(error) => findings.warn("library", error, advice)?,
    }
    let Some(context) = check_settings(findings)? else { return Ok(()) };
    let mut peer = match Peer::start(&context, Default::default()) {
        Ok(peer) => peer,
        Err(error) => {
            let remedy = "raise the limit that it names, such as `ulimit -n` or `ulimit -u`";
            return findings.broken("second process", error, ("no path can be tried", remedy));
        }
    };
    check_shared_memory(findings, &context, &mut peer)?;
    check_tcp(findings, &context, &mut peer)?;
    hardware::check_rdma(findings, &context, &mut peer)?;
    hardware::check_gpus(findings)?;
    peer.end(Ok(()))
}

fn check_descriptors(findings: &mut Findings) -> Result<()> {
    // The library raises the soft limit as it needs to.
    let Some(count) = getrlimit(Resource::Nofile).maximum else {
        return findings.ok("descriptors", "no limit");
    };
    let text = format!("a process may have {count}");
    if count >= FEW_DESCRIPTORS {
        return findings.ok("descriptors", text);
    }
    let cost = "each peer takes at least one, so a large job fails to connect";
    let remedy =
        "add `* - nofile 65536` to /etc/security/limits.conf; for a container, `--ulimit nofile=65536`";
    findings.warn("descriptors", text, (cost, remedy))
}

/// Returns a context, unless a setting has a bad value.
fn check_settings(findings: &mut Findings) -> Result<Option<Context>> {
    let config = match crate::settings() {
        Ok(config) => config,
        Err(error) => {
            let advice = ("no program can start rucx", "correct the value, or unset it");
            return findings.broken("settings", error, advice).map(|()| None);
        }
    };
    for warning in config.warnings() {
        let advice = ("it does not do what was meant", "see `rucx info -c` for the names");
        findings.warn("settings", warning, advice)?;
    }
    // The warnings have been shown, so the log begins only after the context, which would repeat them.
    let context = Context::with_config(config.clone())?;
    if let Err(error) = config.init_logging() {
        findings.warn("settings", error, ("the log is not where it was meant to be", "correct LOG_FILE"))?;
    }

    let filters = config.settings().filter(|setting| ["TLS", "NET_DEVICES"].contains(&setting.name));
    let (filters, remedies): (Vec<_>, Vec<_>) = filters
        .filter(|setting| setting.value != setting.default)
        .map(|setting| (format!("{}={} ({})", setting.name, setting.value, setting.source), setting.name))
        .map(|(filter, name)| (filter, format!("RUCX_{name}=all")))
        .unzip();
    let (filters, remedy) = (filters.join(" and "), format!("export {}", remedies.join(" ")));
    let leaves_host = |context: &Context| {
        Route::all(context).iter().any(|route| route.is_network() && route.device != "lo")
    };
    if Route::to_other_processes(&context).is_empty() {
        let text = format!("with {filters}, no path leads to another process");
        findings.broken("settings", text, ("nothing can connect", &remedy))?;
    } else if let missing @ [_, ..] = &context.missing()[..] {
        let lacks_network = !leaves_host(&context) && leaves_host(&Context::with_config(Config::default())?);
        let consequence = if lacks_network { "no path leaves this host; " } else { "" };
        let text = format!("with {filters}, {consequence}{}", missing.join("; "));
        findings.warn("settings", text, ("jobs take a slower path than was meant, or none", &remedy))?;
    } else if leaves_host(&context) {
        findings.ok("settings", if filters.is_empty() { "every path is allowed" } else { &filters })?;
    } else if leaves_host(&Context::with_config(Config::default())?) {
        let text = format!("with {filters}, no path leaves this host");
        findings.warn("settings", text, ("a job on several hosts cannot connect", &remedy))?;
    } else {
        findings.note("network", "no device leads to another host")?;
    }
    Ok(Some(context))
}

fn check_shared_memory(findings: &mut Findings, context: &Context, peer: &mut Peer) -> Result<()> {
    let routes = Route::all(context);
    let Some(shm) = routes.iter().find(|route| route.transport == "shm") else {
        return findings.note("shared memory", "TLS rules it out");
    };
    let cost = "this host's processes use TCP if they may, with many times the latency";
    let remedy = "raise `ulimit -n` if it is low; let a sandbox allow memfd_create and Unix sockets";
    if !findings.check_speed("shared memory", measure_locally(peer, shm), (cost, remedy))? {
        return Ok(());
    }

    let subject = "cross-memory access";
    if !Route::has(context, "cma") {
        return findings.note(subject, "TLS rules it out");
    }
    // Only cross-memory access can get from another process's heap without its help.
    let test = Test { registers: true, ..Test::new(Kind::UcpGet, 1 << 20, TEST_TIME / 4) };
    let cost = "large messages are copied twice, and puts and gets wait for the target's progress";
    match peer.measure(&test, Some([shm, shm]), &mut |_| ()) {
        Ok(found) if found.counters.direct.messages_received > 0 => findings.ok(subject, "allowed"),
        Ok(_) => {
            let (cause, remedy) = why_access_is_refused();
            findings.warn(subject, cause, (cost, remedy))
        }
        Err(error) => findings.broken(subject, error, ("gets fail on this host", "export RUCX_TLS=^cma")),
    }
}

fn why_access_is_refused() -> (&'static str, &'static str) {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let status = read("/proc/self/status");
    match read("/proc/sys/kernel/yama/ptrace_scope").trim() {
        "2" => ("refused, since Yama's ptrace_scope is 2", "sudo sysctl kernel.yama.ptrace_scope=1"),
        "3" => (
            "refused, since Yama's ptrace_scope is 3",
            "put kernel.yama.ptrace_scope=1 in /etc/sysctl.d, and reboot",
        ),
        _ if status.lines().any(|line| line.split_whitespace().eq(["Seccomp:", "2"])) => (
            "refused, and this process is under a seccomp filter",
            "allow process_vm_readv and process_vm_writev; for a container, `--cap-add SYS_PTRACE`",
        ),
        _ => ("refused", "allow ptrace between the job's processes in SELinux or AppArmor"),
    }
}

fn check_tcp(findings: &mut Findings, context: &Context, peer: &mut Peer) -> Result<()> {
    let Some(tcp) = Route::local_tcp(context) else {
        return findings.note("tcp", "no interface is both up and allowed; see `rucx info`");
    };
    let remedy = "do as the error says; let a firewall pass this host's own traffic, or RUCX_TCP_PORT_RANGE";
    findings
        .check_speed(&tcp, measure_locally(peer, &tcp), ("peers that need TCP cannot connect", remedy))
        .map(drop)
}
