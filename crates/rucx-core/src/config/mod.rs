//! Settings: what they are, where each value came from, and how a program changes them.
//!
//! `table` defines them all. A value is parsed when it is set, so a [`Config`] is always valid.

mod devices;
mod file;
mod lenient;
mod list;
mod load;
mod machine;
mod names;
mod syntax;
mod system;
mod table;
#[cfg(test)]
mod tests;
mod transports;

use std::fmt;
use std::path::PathBuf;

pub(crate) use devices::DeviceFilter;
pub(crate) use syntax::FOREVER;
pub use table::Config;
use table::{Definition, TABLE};
pub(crate) use transports::Transports;

use crate::{Error, ErrorKind, Result};

/// What is shown in the secret's place.
const MASK: &str = "<hidden>";

/// One setting of a [`Config`], for display.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Setting<'a> {
    /// Its name, in capitals and without `RUCX_` or `UCX_`.
    pub name: &'a str,
    /// Its value, spelt as it was given. The secret is masked.
    pub value: &'a str,
    /// The value that it has when nobody sets it.
    pub default: &'a str,
    /// Where the value came from.
    pub source: &'a Source,
    /// What it does.
    pub help: &'a str,
    /// The values that it takes.
    pub takes: &'a str,
}

/// Where the value of a [`Setting`] came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// Nobody set it.
    Default,
    /// A line of a file.
    File {
        /// The file.
        path: PathBuf,
        /// The line's number, from 1.
        line: usize,
    },
    /// The environment variable of this name.
    Variable(String),
    /// A call of [`Config::set`] or [`Config::with`].
    Program,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::File { path, line } => write!(f, "{}:{line}", path.display()),
            Self::Variable(name) => write!(f, "environment variable {name}"),
            Self::Program => f.write_str("set by the program"),
        }
    }
}

/// The sizes from which messages go by rendezvous. `None` leaves the choice to the link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Thresholds {
    /// To peers on this host.
    pub(crate) intra: Option<usize>,
    /// To peers on other hosts.
    pub(crate) inter: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encryption {
    /// Over TCP, if there is a secret or the peer wants it.
    Auto,
    /// Nothing leaves the host in the clear.
    Required,
    Off,
}

/// A value that somebody gave, fit to be shown.
#[derive(Clone)]
struct Given {
    value: String,
    source: Source,
    /// It was empty, which asks for the default.
    is_default: bool,
}

impl Config {
    /// Changes a setting. The name may have any letter case, and `RUCX_` or `UCX_` in front.
    /// An empty value restores the default.
    ///
    /// A setting of UCX that means nothing here is accepted, and listed by [`ignored`](Self::ignored).
    ///
    /// # Errors
    /// [`ErrorKind::InvalidSetting`] for an unknown name or a bad value; nothing has changed then.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let name = known(name)?;
        if name == "TLS" {
            check_transports(syntax::tidy(&name, value), &Source::Program)?;
        }
        self.assign(name, value, Source::Program)
    }

    /// [`set`](Self::set), but takes all that UCX does, and leaves [`check_transports`](Self::check_transports)
    /// to `ucp_init`.
    #[doc(hidden)]
    pub fn set_for_ucp(&mut self, name: &str, value: &str) -> Result<()> {
        self.assign_as_ucx(known(name)?, value, Source::Program)
    }

    /// Fails if `TLS` lists the transports to use, and none of its items is one.
    #[doc(hidden)]
    pub fn check_transports(&self) -> Result<()> {
        self.given.get("TLS").map_or(Ok(()), |given| check_transports(&given.value, &given.source))
    }

    /// A sentence for the transports that `TLS` asks for and for the devices that `NET_DEVICES` does, if some are absent.
    pub(crate) fn missing(&self, transports: &[&str], devices: &[String]) -> Vec<String> {
        let transports = transports::absent(self.get("TLS").unwrap_or_default(), transports);
        let devices = self.net_devices.unmatched(devices).map(str::to_owned).collect();
        let describe = |(setting, kind, names): (&str, &str, Vec<String>)| {
            let names: Vec<_> = names.iter().map(|name| format!("{name:?}")).collect();
            (!names.is_empty())
                .then(|| format!("{setting} lists {}, and no such {kind} can be used", names.join(", ")))
        };
        [("TLS", "transport", transports), ("NET_DEVICES", "device", devices)]
            .into_iter()
            .filter_map(describe)
            .collect()
    }

    /// [`set`](Self::set), for chaining.
    ///
    /// ```
    /// let config = rucx::Config::default().with("TLS", "shm,tcp")?.with("PEER_TIMEOUT", "5s")?;
    /// assert_eq!(config.get("TLS"), Some("shm,tcp"));
    /// # Ok::<(), rucx::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`set`](Self::set).
    pub fn with(mut self, name: &str, value: &str) -> Result<Self> {
        self.set(name, value)?;
        Ok(self)
    }

    /// The value of one of the [`settings`](Self::settings) or the [`ignored`](Self::ignored) ones.
    /// The secret is masked.
    pub fn get(&self, name: &str) -> Option<&str> {
        let name = names::canonical(name);
        self.settings().chain(self.ignored()).find(|setting| setting.name == name).map(|found| found.value)
    }

    /// Whether TCP is encrypted, and bound to a secret.
    #[doc(hidden)]
    pub fn encrypts_under_secret(&self) -> bool {
        self.secret.is_some() && self.encryption != Encryption::Off
    }

    /// Every setting that rucx has.
    pub fn settings(&self) -> impl Iterator<Item = Setting<'_>> {
        TABLE.iter().map(|&Definition { name, default, help, takes, .. }| {
            let (value, source) = match self.given.get(name) {
                Some(given) => (given.value.as_str(), &given.source),
                None => (default, &Source::Default),
            };
            Setting { name, value, default, source, help, takes }
        })
    }

    /// The settings of UCX that were given and have no effect here, by name.
    pub fn ignored(&self) -> impl Iterator<Item = Setting<'_>> {
        self.given.iter().filter(|(name, _)| Definition::of(name).is_none()).map(|(name, given)| Setting {
            name,
            value: &given.value,
            default: "",
            source: &given.source,
            help: "A setting of UCX that has no effect on rucx.",
            takes: syntax::TEXT.takes,
        })
    }

    /// What looked like a mistake but did not stop the loading, such as a misspelt `RUCX_` variable.
    /// Making a context logs these, and leaves them out of its own copy of the settings.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Whether somebody has chosen a value for a setting, even one that equals its default.
    pub(crate) fn is_set(&self, name: &str) -> bool {
        self.given.get(name).is_some_and(|given| !given.is_default)
    }

    /// Whether buffers may be in a GPU's memory.
    pub(crate) fn allows_device_memory(&self) -> bool {
        self.transports.device_copy
    }

    /// Whether peers on this host may copy between their GPUs' memory and ours.
    pub(crate) fn shares_device_memory(&self) -> bool {
        self.transports.device_ipc
    }

    /// Logs the warnings and forgets them, so that a context made from this one's settings does not repeat them.
    pub(crate) fn log_warnings(&mut self) {
        self.warnings.drain(..).for_each(|warning| tracing::warn!("{warning}"));
    }

    /// Gives `value` to the known setting with the canonical `name`.
    fn assign(&mut self, name: String, value: &str, source: Source) -> Result<()> {
        let is_secret = name == "SECRET";
        let mut value = value.trim_matches(|mark: char| mark.is_whitespace() && !is_secret);
        let mut is_default = false;
        if let Some(definition) = Definition::of(&name) {
            value = syntax::tidy(&name, value);
            is_default = value.is_empty();
            if is_default {
                value = definition.default;
            }
            if value.contains(syntax::NOT_TEXT) {
                let text = format!("the value of {name} ({source}) is not UTF-8 text");
                return Err(Error::new(ErrorKind::InvalidSetting, text));
            }
            if (definition.assign)(self, value).is_none() {
                return Err(refusal(definition, value, &source, syntax::cause(&name, value)));
            }
        }
        if name == "TLS" {
            let mistakes = transports::mistakes(value).into_iter();
            self.warnings.extend(mistakes.map(|mistake| format!("{name} ({source}): {mistake}")));
        }
        let shown = if is_secret && !value.is_empty() { MASK } else { value };
        self.given.insert(name, Given { value: shown.to_owned(), source, is_default });
        Ok(())
    }

    /// Like [`assign`](Self::assign), but a value that only UCX would go on with gets a warning.
    fn assign_as_ucx(&mut self, name: String, value: &str, source: Source) -> Result<()> {
        let Err(error) = self.assign(name.clone(), value, source.clone()) else { return Ok(()) };
        let reading = lenient::as_ucx_reads(&name, syntax::tidy(&name, value));
        let Some(reading) = reading.filter(|_| !value.contains(syntax::NOT_TEXT)) else { return Err(error) };
        if !reading.is_empty() && self.assign(name.clone(), &reading, source.clone()).is_ok() {
            self.warnings.push(format!("{error}; using {reading}, as UCX does"));
            return Ok(());
        }
        self.warnings.push(format!("{error}; using the default"));
        self.assign(name, "", source)
    }
}

/// The canonical form of a setting's name.
fn known(name: &str) -> Result<String> {
    let name = names::canonical(name);
    if !names::is_known(&name) {
        let nearest = names::nearest(&name, names::ours().chain(names::of_ucx()));
        let text = format!("there is no setting {name:?}; the nearest is {nearest}");
        return Err(Error::new(ErrorKind::InvalidSetting, text));
    }
    Ok(name)
}

fn check_transports(value: &str, source: &Source) -> Result<()> {
    if value.is_empty() || !transports::names_none(value) {
        return Ok(());
    }
    let definition = Definition::of("TLS").expect("the table has TLS");
    Err(refusal(definition, value, source, transports::mistakes(value).into_iter().next()))
}

fn refusal(definition: &Definition, value: &str, source: &Source, cause: Option<String>) -> Error {
    let Definition { name, takes, .. } = definition;
    let cause = cause.map(|cause| format!("{cause}; ")).unwrap_or_default();
    Error::new(
        ErrorKind::InvalidSetting,
        format!("{name} ({source}) cannot be {value:?}: {cause}it takes {takes}"),
    )
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Config");
        for setting in self.settings().chain(self.ignored()) {
            fields.field(setting.name, &setting.value);
        }
        fields.finish()
    }
}
