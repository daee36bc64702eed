//! Settings and logging in a real environment. Both belong to the whole process, so each test starts
//! this program again and plays its part there.

use std::path::PathBuf;
use std::process::{Command, Output};
use std::{env, fs, io, process, thread};

use rucx::{Config, ErrorKind, Source};
use rustix::process::{Resource, Rlimit, setrlimit};

/// Runs the calling test again in an empty directory, which is also its home.
struct Child {
    command: Command,
    directory: PathBuf,
}

impl Child {
    /// In the child, runs `part` and exits.
    fn playing(part: impl FnOnce()) -> Self {
        if env::var_os("RUCX_TEST_CHILD").is_some() {
            part();
            process::exit(0);
        }
        let test = thread::current().name().unwrap().to_owned();
        let directory = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("{test}-{}", process::id()));
        fs::create_dir_all(&directory).unwrap();
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", &test]).current_dir(&directory);
        command.env_clear().env("RUCX_TEST_CHILD", "1").env("HOME", &directory);
        Self { command, directory }
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        let path = self.directory.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    /// Returns the child's process id and what it wrote to standard error.
    fn run(&mut self, variables: &[(&str, &str)]) -> (u32, String) {
        self.command.envs(variables.iter().copied()).stdout(process::Stdio::piped());
        let child = self.command.stderr(process::Stdio::piped()).spawn().unwrap();
        let pid = child.id();
        let Output { status, stdout, stderr } = child.wait_with_output().unwrap();
        let stdout = String::from_utf8_lossy(&stdout);
        assert!(status.success() && stdout.contains("running 1 test"), "{stdout}");
        (pid, String::from_utf8(stderr).unwrap())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.directory);
    }
}

fn start_logging() {
    Config::from_env().unwrap().init_logging().unwrap();
}

#[test]
fn files_are_read_in_the_order_of_ucx_and_the_environment_last() {
    let mut child = Child::playing(|| {
        let config = Config::load(Some("APP"), Some("named".as_ref())).unwrap();
        let names = ["NUM_EPS", "RNDV_THRESH", "PEER_TIMEOUT", "MAX_UNEXPECTED", "MAX_RNDV_RAILS"];
        assert_eq!(names.map(|name| config.get(name).unwrap()), ["1", "2", "3", "4", "5"]);
        let source = config.settings().find(|setting| setting.name == "MAX_UNEXPECTED").unwrap().source;
        assert!(matches!(source, Source::File { path, line: 1 } if path.ends_with("named")));
        assert_eq!(Config::load(None, Some("missing".as_ref())).unwrap().warnings(), [""; 0]);
    });
    child.write("home/ucx.conf", "UCX_NUM_EPS=1\nUCX_RNDV_THRESH=1");
    child.write("site/ucx.conf", "UCX_RNDV_THRESH=2\nUCX_PEER_TIMEOUT=2");
    child.write("ucx.conf", "UCX_PEER_TIMEOUT=3\nUCX_MAX_UNEXPECTED=3");
    child.write("named", "UCX_MAX_UNEXPECTED=4\nUCX_MAX_RNDV_RAILS=4");
    child.run(&[("HOME", "home"), ("UCX_CONFIG_DIR", "site"), ("APP_UCX_MAX_RNDV_RAILS", "5")]);
}

#[test]
fn a_file_that_cannot_be_read_gets_one_warning() {
    let mut child = Child::playing(|| {
        let config = Config::load(None, Some(".".as_ref())).unwrap();
        assert!(matches!(config.warnings(), [warning] if warning.contains("Is a directory")));
    });
    child.run(&[]);
}

#[test]
fn a_file_in_utf16_is_read_with_its_secret() {
    let mut child = Child::playing(|| {
        let config = Config::from_env().unwrap();
        assert_eq!((config.get("SECRET"), config.warnings()), (Some("<hidden>"), &[][..]));
    });
    let text = "\u{feff}RUCX_SECRET=sesame\r\n".encode_utf16();
    child.write("ucx.conf", text.flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    child.run(&[]);
}

#[test]
fn a_log_at_the_limit_on_file_size_drops_lines_and_the_process_goes_on() {
    let mut child = Child::playing(|| {
        setrlimit(Resource::Fsize, Rlimit { current: Some(1000), maximum: Some(1000) }).unwrap();
        start_logging();
        (0..100).for_each(|line| tracing::warn!("line {line}"));
    });
    let log = child.directory.join("log");
    for target in ["log", "stderr", "stdout"] {
        let file = fs::File::create(&log).unwrap();
        child.command.env("RUCX_LOG_FILE", target).stdout(file.try_clone().unwrap()).stderr(file);
        let status = child.command.status().unwrap();
        assert_eq!((status.code(), log.metadata().unwrap().len()), (Some(0), 1000), "{target}");
    }
}

#[test]
fn counters_at_the_limit_on_file_size_are_dropped_and_the_process_goes_on() {
    let mut child = Child::playing(|| {
        let worker = rucx::Context::new().unwrap().worker().unwrap();
        setrlimit(Resource::Fsize, Rlimit { current: Some(10), maximum: Some(10) }).unwrap();
        drop(worker);
    });
    let log = child.directory.join("log");
    child.command.envs([("RUCX_STATS", "y"), ("RUCX_TLS", "self")]).stderr(fs::File::create(&log).unwrap());
    assert_eq!(child.command.output().unwrap().status.code(), Some(0));
    assert_eq!(fs::read_to_string(log).unwrap(), "rucx: work");
}

#[test]
fn an_event_at_the_level_or_above_is_one_line() {
    let mut child = Child::playing(|| {
        start_logging();
        tracing::debug!("hidden");
        tracing::info!(port = 7, "two\nlines");
    });
    let (pid, log) = child.run(&[("UCX_LOG_LEVEL", "INFO")]);
    assert!(log.starts_with("rucx ") && log.contains(&format!(":{pid} ")), "{log}");
    assert!(log.ends_with(" INFO two\\nlines port=7\n") && log.lines().count() == 1, "{log}");
}

#[test]
fn the_log_file_is_named_after_the_process_and_only_the_first_is_opened() {
    let mut child = Child::playing(|| {
        start_logging();
        Config::default().with("LOG_FILE", "second").unwrap().init_logging().unwrap();
        tracing::warn!("kept");
    });
    let (pid, stderr) = child.run(&[("UCX_LOG_FILE", "%h-%p-100%.log")]);
    let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let log = fs::read_to_string(child.directory.join(format!("{}-{pid}-100%.log", host.trim()))).unwrap();
    assert!(log.ends_with(" WARN kept\n") && stderr.is_empty() && !child.directory.join("second").exists());
}

#[test]
fn a_log_file_that_cannot_be_opened_is_an_error_and_loses_no_event() {
    let mut child = Child::playing(|| {
        let error = Config::from_env().unwrap().init_logging().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidSetting);
        tracing::warn!("{error}");
    });
    assert!(
        child.run(&[("RUCX_LOG_FILE", "missing/log")]).1.contains("cannot open LOG_FILE \"missing/log\"")
    );
}

#[test]
fn logging_to_a_closed_stream_does_no_harm() {
    let mut child = Child::playing(|| {
        start_logging();
        tracing::error!("nobody reads this");
    });
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    assert!(child.command.stderr(writer).output().unwrap().status.success());
}
