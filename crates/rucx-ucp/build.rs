//! Links the library so that it can stand in for UCX's.

fn main() {
    // Under this name, a preloaded copy satisfies every program that was linked against UCX.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libucp.so.0");
    // Open MPI unloads its plug-ins, and a service thread must not lose its code when it does.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
