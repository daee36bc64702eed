//! The facts about this machine that a section of `ucx.conf` can depend on, under UCX's names for them.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};

/// This machine's value for the condition called `label`, or `None` if there is no such condition.
pub(super) fn fact(label: &str) -> Option<String> {
    match label.to_ascii_lowercase().as_str() {
        "cpu vendor" => Some(vendor_and_model(&first_processor()).0.to_owned()),
        "cpu model" => Some(vendor_and_model(&first_processor()).1.to_owned()),
        "product name" => {
            let name = fs::read_to_string("/sys/devices/virtual/dmi/id/product_name");
            Some(name.as_deref().map_or("unknown", str::trim).to_owned())
        }
        _ => None,
    }
}

fn first_processor() -> Vec<String> {
    let Ok(file) = File::open("/proc/cpuinfo") else { return Vec::new() };
    BufReader::new(file).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect()
}

pub(super) fn vendor_and_model(processor: &[String]) -> (&'static str, &'static str) {
    let field = |wanted| {
        let mut fields = processor.iter().filter_map(|line| line.split_once(':'));
        fields.find(|(name, _)| name.trim() == wanted).map_or("", |(_, value)| value.trim())
    };
    let (family, model) = (field("cpu family").parse().unwrap_or(0), field("model").parse().unwrap_or(0));
    match (field("vendor_id"), field("CPU implementer"), field("CPU part")) {
        ("GenuineIntel", ..) => ("Intel", intel_model(family, model)),
        ("AuthenticAMD", ..) => ("AMD", amd_model(family, model)),
        ("CentaurHauls" | "Shanghai", ..) => ("Zhaoxin", "unknown"),
        (_, "0x41", "0xd4f") => ("Nvidia", "Grace"),
        (_, "0x4e", "0x010") => ("Nvidia", "Vera"),
        (_, "0x46", "0x001") => ("Fujitsu ARM", "FUJITSU-A64FX"),
        (_, "0x46", "0x003") => ("Fujitsu ARM", "FUJITSU-MONAKA"),
        _ if cfg!(target_arch = "aarch64") => ("Generic ARM", "ARM 64-bit"),
        _ if cfg!(target_arch = "powerpc64") => ("Generic PPC", "unknown"),
        _ if cfg!(target_arch = "riscv64") => ("Generic RV64G", "RV64G"),
        _ => ("unknown", "unknown"),
    }
}

fn intel_model(family: u32, model: u32) -> &'static str {
    match (family, model) {
        (6, 0x1a | 0x1e | 0x1f | 0x2e) => "Nehalem",
        (6, 0x25 | 0x2c | 0x2f) => "Westmere",
        (6, 0x2a | 0x2d) => "SandyBridge",
        (6, 0x3a | 0x3e) => "IvyBridge",
        (6, 0x3c | 0x3f | 0x45 | 0x46) => "Haswell",
        (6, 0x3d | 0x47 | 0x4f | 0x56) => "Broadwell",
        (6, 0x4e | 0x55 | 0x5e) => "Skylake",
        (6, 0x6a | 0x6c | 0x7e) => "Icelake",
        (6, 0xcf) => "Emerald Rapids",
        _ => "unknown",
    }
}

fn amd_model(family: u32, model: u32) -> &'static str {
    match (family, model) {
        (0x17, 0x01 | 0x29) => "Naples",
        (0x17, 0x31) => "Rome",
        (0x19, 0x00 | 0x01) => "Milan",
        (0x19, 0x11 | 0x90) => "Genoa",
        (0x1a, _) => "Turin",
        _ => "unknown",
    }
}
