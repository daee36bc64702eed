//! Finds the `libucp.so` that belongs to this program.

use std::ffi::OsString;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};
use std::{env, process};

use anyhow::{Context, Result, bail, ensure};

/// Names another library than the program's own.
pub const VARIABLE: &str = "RUCX_LIBRARY";

/// The library, if the program was installed without it, and otherwise nothing. See `build.rs`.
static EMBEDDED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libucp.so"));

/// The absolute path of a library that can be preloaded.
pub fn find() -> Result<PathBuf> {
    let path = location()?;
    if named().is_none() && !EMBEDDED.is_empty() {
        unpack(&path)?;
    } else if named().is_none() && !path.exists() {
        let [built, installed] = locations_near_program()?;
        bail!(
            "cannot find the library at {} or {}; build it with `cargo build --release`, or set {VARIABLE} \
             to its path",
            built.display(),
            installed.display()
        );
    }
    // The dynamic linker skips what it cannot preload, and the command would run on UCX.
    check(&path).with_context(|| format!("cannot preload {}", path.display()))?;
    Ok(path)
}

/// Where [`find`] has the library or would put it. This needs no library, and unpacks none.
pub fn location() -> Result<PathBuf> {
    Ok(match named() {
        Some(path) => path::absolute(path)?,
        None if EMBEDDED.is_empty() => {
            let [built, installed] = locations_near_program()?;
            if built.exists() { built } else { installed }
        }
        None => cache_folder()?.join("libucp.so.0"),
    })
}

fn named() -> Option<OsString> {
    env::var_os(VARIABLE).filter(|path| !path.is_empty())
}

/// Where Cargo builds the library, and where the packages install it.
fn locations_near_program() -> Result<[PathBuf; 2]> {
    let program = env::current_exe().context("cannot find this program's own file")?;
    let folder = program.parent().unwrap_or(&program);
    Ok([folder.join("libucp.so"), folder.with_file_name("lib/rucx/libucp.so.0")])
}

pub(super) fn user_cache() -> Option<PathBuf> {
    let chosen = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    chosen.or_else(|| Some(env::home_dir()?.join(".cache")))
}

/// The embedded library has a folder of its own in the user's cache, so that running jobs keep theirs.
fn cache_folder() -> Result<PathBuf> {
    let cache =
        user_cache().context("there is no home folder to unpack the library in; set XDG_CACHE_HOME")?;
    let mut hasher = DefaultHasher::new();
    hasher.write(EMBEDDED);
    Ok(cache.join(format!("rucx/{}-{:016x}", env!("CARGO_PKG_VERSION"), hasher.finish())))
}

fn unpack(path: &Path) -> Result<()> {
    let is_there = || fs::read(path).is_ok_and(|bytes| bytes == EMBEDDED);
    if is_there() {
        return Ok(());
    }
    // Many ranks may do this at once, and none may preload half a file.
    let folder = path.parent().expect("it is in the cache");
    let temporary = folder.join(format!("draft-{}", process::id()));
    let written = fs::create_dir_all(folder)
        .and_then(|()| fs::write(&temporary, EMBEDDED))
        .and_then(|()| fs::rename(&temporary, path));
    // Another rank may have been faster.
    if written.is_ok() || is_there() {
        return Ok(());
    }
    let _ = fs::remove_file(temporary);
    let advice = "set XDG_CACHE_HOME to a writable folder";
    written.with_context(|| format!("cannot unpack the library in {} ({advice})", folder.display()))
}

fn check(path: &Path) -> Result<()> {
    let has_separator = path.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte));
    ensure!(!has_separator, "LD_PRELOAD cannot hold a path with a space or a colon; move the library");
    let mut magic = Vec::new();
    File::open(path)?.take(4).read_to_end(&mut magic)?;
    ensure!(magic == b"\x7fELF", "it is not a shared library");
    Ok(())
}
