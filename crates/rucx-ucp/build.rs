//! Links the library so that it can stand in for UCX's.

fn main() {
    cc::Build::new().file("src/log.c").compile("log");
    // Under this name, a preloaded copy satisfies every program that was linked against UCX.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libucp.so.0");
    // Open MPI unloads its plug-ins, and a service thread must not lose its code when it does.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    // The deprecated functions call ours, also in a process that has loaded UCX's first.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-Bsymbolic-functions");
    println!("cargo::rerun-if-changed=src/log.c");
}
