//! A small `tracing` subscriber for programs that have none: one line an event, in one write, so that
//! the lines of several processes do not mix. A line that cannot be written is dropped.

mod write;

use std::fmt::{self, Write as _};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};
use std::{env, process};

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Metadata, Subscriber, span};

use crate::sys::fork;
use crate::{Config, Error, ErrorKind, Result};

/// Where lines go. It is opened only once our subscriber is known to be the program's.
static OUTPUT: OnceLock<Output> = OnceLock::new();

impl Config {
    /// Sends the log of the whole process where `LOG_LEVEL` and `LOG_FILE` say. It does nothing if the
    /// program has a global `tracing` subscriber already, as it has after the first call.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidSetting`] if `LOG_FILE` cannot be opened. The log then goes to standard error,
    /// so the caller may carry on.
    pub fn init_logging(&self) -> Result<()> {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let logger = Logger { level: self.log_level, host: host.clone() };
        // This locks tracing's list of subscribers.
        if fork::postpone(|| tracing::subscriber::set_global_default(logger)).is_ok() {
            let output = Output::open(&self.log_file, &host)?;
            fork::get_or_init(&OUTPUT, || output);
        }
        Ok(())
    }

    /// Writes diagnostics to standard error. As with the log, a failure raises no signal and drops the text.
    #[doc(hidden)]
    pub fn write_to_stderr(text: &str) {
        Output::Stderr.write(text.as_bytes());
    }
}

enum Output {
    Stderr,
    Stdout(io::Stdout),
    File(File),
}

impl Output {
    fn open(target: &str, host: &str) -> Result<Self> {
        match target.to_ascii_lowercase().as_str() {
            "stderr" => return Ok(Self::Stderr),
            "stdout" => return Ok(Self::Stdout(fork::postpone(io::stdout))),
            _ => {}
        }
        let path = expand(target.strip_prefix("file:").unwrap_or(target), host);
        File::options().create(true).append(true).open(&path).map(Self::File).map_err(|error| {
            let text = format!("cannot open LOG_FILE {path:?}: {error}; logging to standard error");
            Error::new(ErrorKind::InvalidSetting, text)
        })
    }

    fn write(&self, line: &[u8]) {
        match self {
            Self::Stderr => write::without_signals(io::stderr().as_fd(), line),
            Self::Stdout(stdout) => write::without_signals(stdout.as_fd(), line),
            Self::File(file) => write::without_signals(file.as_fd(), line),
        }
    }
}

/// Fills in the `%` fields of a file's name. One that is unknown, or has no value here, stays as it is.
fn expand(template: &str, host: &str) -> String {
    let mut pieces = template.split('%');
    let mut path = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let value = match piece.chars().next() {
            Some('h') => Some(host.to_owned()),
            Some('p') => Some(process::id().to_string()),
            Some('c') => first_processor().map(|number| format!("{number:02}")),
            Some('t') => Some(now().as_secs().to_string()),
            Some('u') => env::var("USER").ok(),
            Some('i') => fs::metadata("/proc/self").ok().map(|process| process.uid().to_string()),
            Some('e') => env::current_exe().ok().and_then(|path| Some(path.file_name()?.to_str()?.into())),
            _ => None,
        };
        path += &value.map_or_else(|| format!("%{piece}"), |value| value + &piece[1..]);
    }
    path
}

/// The first processor that this thread may run on.
fn first_processor() -> Option<usize> {
    let allowed = rustix::thread::sched_getaffinity(None).ok()?;
    (0..rustix::thread::CpuSet::MAX_CPU).find(|&number| allowed.is_set(number))
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

struct Logger {
    level: LevelFilter,
    host: String,
}

impl Logger {
    fn line(&self, event: &Event<'_>) -> String {
        let (mut message, mut fields) = (String::new(), String::new());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(fields, " {name}={value:?}"),
            };
        });
        let (host, pid, level, time) = (&self.host, process::id(), event.metadata().level(), now());
        let mut line = format!("rucx {host}:{pid} {}.{:06} {level} ", time.as_secs(), time.subsec_micros());
        // Some of the text comes from peers, who must not be able to forge lines or steer a terminal.
        for character in message.chars().chain(fields.chars()) {
            if character.is_control() {
                line.extend(character.escape_default());
            } else {
                line.push(character);
            }
        }
        line + "\n"
    }
}

impl Subscriber for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        !metadata.is_span() && *metadata.level() <= self.level
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.level)
    }

    fn event(&self, event: &Event<'_>) {
        OUTPUT.get().unwrap_or(&Output::Stderr).write(self.line(event).as_bytes());
    }

    // No span is ever enabled.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
