//! Starting the program, and judging how it ended.

use std::io::{self, BufRead, Read};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_rucx");

/// A command that has none of the caller's settings, and may use only the loopback interface.
pub fn bare(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("UCX_NET_DEVICES", "lo");
    command
}

pub fn rucx(arguments: &str) -> Command {
    let mut command = bare(PROGRAM);
    command.args(arguments.split_whitespace());
    command
}

pub trait Judge {
    /// Its exit status, standard output and standard error.
    fn ending(&mut self) -> (Option<i32>, String, String);

    fn json(&mut self) -> serde_json::Value {
        serde_json::from_str(&self.succeeds()).unwrap()
    }

    /// Its standard output.
    #[track_caller]
    fn succeeds(&mut self) -> String {
        let (status, out, errors) = self.ending();
        assert_eq!(status, Some(0), "{out}{errors}");
        out
    }

    /// It prints nothing but one line that has these words.
    #[track_caller]
    fn fails(&mut self, expected: i32, words: &str) {
        let (status, out, errors) = self.ending();
        assert_eq!((status, &*out, errors.lines().count()), (Some(expected), "", 1), "{errors}");
        assert!(errors.starts_with("rucx: ") && errors.contains(words), "{errors}");
    }
}

impl Judge for Command {
    fn ending(&mut self) -> (Option<i32>, String, String) {
        let output = self.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        (output.status.code(), text(output.stdout), text(output.stderr))
    }
}

/// A process that is killed when the test ends.
pub struct Running(pub Child);

impl Running {
    pub fn new(command: &mut Command) -> Self {
        Self(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
    }

    /// Starts `--listen` on a free port of the loopback interface, and returns it with its `host:port`.
    pub fn listening(command: &mut Command) -> (Self, String) {
        let mut server = Self::new(command.args(["--listen", "127.0.0.1", "-p", "0"]));
        let line = next_line(server.0.stderr.as_mut().unwrap());
        let address = line.strip_prefix("waiting for a client at ").expect(&line).to_owned();
        (server, address)
    }

    /// Its exit status, and the rest of its standard error.
    pub fn end(&mut self) -> (Option<i32>, String) {
        let status = eventually(|| self.0.try_wait().unwrap());
        (status.code(), io::read_to_string(self.0.stderr.take().unwrap()).unwrap())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Reads no further than the line's end.
pub fn next_line(from: impl Read) -> String {
    io::BufReader::with_capacity(1, from).lines().next().expect("the output ended").unwrap()
}

#[track_caller]
pub fn eventually<T>(mut found: impl FnMut() -> Option<T>) -> T {
    for _ in 0..6000 {
        if let Some(value) = found() {
            return value;
        }
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    panic!("it did not happen within a minute");
}

/// A folder with the double of the CUDA driver, for `LD_LIBRARY_PATH`.
pub fn cuda_double() -> TempDir {
    let folder = TempDir::new().unwrap();
    Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/gpu/double/build"))
        .arg(folder.path())
        .succeeds();
    folder
}
