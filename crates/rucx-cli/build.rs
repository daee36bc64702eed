//! `rucx run` needs `libucp.so`. A build of the whole workspace leaves that beside the program. One of the program
//! alone, as by `cargo install`, would not, so then this builds the library for the program to embed.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

fn main() {
    let variable = |name| env::var(name).expect("Cargo sets this variable");
    let out = PathBuf::from(variable("OUT_DIR"));
    let workspace = PathBuf::from(variable("CARGO_MANIFEST_DIR")).join("../..");
    let embedded = out.join("libucp.so");
    println!("cargo::rerun-if-changed=build.rs");

    // A package from a registry comes without the library's source.
    if rucx_build::BUILDS_LIBRARY || !workspace.join("crates/rucx-ucp").exists() {
        return fs::write(embedded, []).expect("OUT_DIR is writable");
    }
    for source in ["crates", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={}", workspace.join(source).display());
    }
    let (target, profile) = (variable("TARGET"), variable("PROFILE"));
    let status = Command::new(variable("CARGO"))
        .current_dir(workspace)
        .args(["build", "--locked", "--package", "rucx-ucp", "--target", &target, "--target-dir"])
        .arg(&out)
        .args((profile == "release").then_some("--release"))
        .status();
    assert!(status.is_ok_and(|status| status.success()), "libucp.so did not build");
    fs::copy(out.join(target).join(profile).join("libucp.so"), embedded).expect("the library was built");
}
