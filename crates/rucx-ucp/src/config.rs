//! Settings. A `ucp_config_t` is a [`Config`].

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rucx_core::{Config, Result};

use crate::abi::*;
use crate::boundary::{CFile, Out, Text, apply, export, required};
use crate::reserve;

#[apply(export)]
fn ucp_config_read(prefix: Text, file: Text, config: Out<Box<Config>>) -> Result<ucs_status_t> {
    reserve::check_creation("a configuration")?;
    let file = file.bytes().filter(|name| !name.is_empty()).map(|name| Path::new(OsStr::from_bytes(name)));
    config.write(Box::new(Config::load_for_ucp(prefix.string().as_deref(), file)?));
    Ok(UCS_OK)
}

#[apply(export)]
fn ucp_config_modify(config: &mut Config, name: Text, value: Text) -> Result<ucs_status_t> {
    let (name, value) = (required(name.string(), "name")?, required(value.string(), "value")?);
    config.set_for_ucp(&name, &value)?;
    Ok(UCS_OK)
}

#[apply(export)]
fn ucp_config_print(
    config: &Config,
    stream: CFile,
    title: Text,
    flags: ucs_config_print_flags_t,
) -> Result<()> {
    if flags & UCS_CONFIG_PRINT_HEADER != 0 {
        stream.print(&format!("#\n# {}\n#\n\n", title.string().unwrap_or_default()));
    }
    if flags & UCS_CONFIG_PRINT_CONFIG == 0 {
        return Ok(());
    }
    for setting in config.settings().chain(config.ignored()) {
        if flags & UCS_CONFIG_PRINT_DOC != 0 {
            stream.print(&format!("#\n# {}\n# It takes {}.\n#\n", setting.help, setting.takes));
        }
        let is_default = flags & UCS_CONFIG_PRINT_COMMENT_DEFAULT != 0 && setting.value == setting.default;
        let comment = if is_default { "# " } else { "" };
        stream.print(&format!("{comment}UCX_{}={}\n", setting.name, setting.value));
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_config_release(config: Option<Box<Config>>) {
    drop(config);
}
