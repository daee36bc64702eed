//! Writes the manual pages and the shell completions, for the packages.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use crate::Arguments;

/// Writes them where they belong under `share`.
pub fn write(share: &Path) -> Result<()> {
    let write = || {
        let pages = share.join("man/man1");
        fs::create_dir_all(&pages)?;
        clap_mangen::generate_to(Arguments::command(), pages)?;
        for (shell, folder, name) in [
            (Shell::Bash, "bash-completion/completions", "rucx"),
            (Shell::Zsh, "zsh/vendor-completions", "_rucx"),
            (Shell::Fish, "fish/vendor_completions.d", "rucx.fish"),
        ] {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "rucx", &mut script);
            fs::create_dir_all(share.join(folder))?;
            fs::write(share.join(folder).join(name), script)?;
        }
        std::io::Result::Ok(())
    };
    write().with_context(|| format!("cannot write under {}", share.display()))
}
