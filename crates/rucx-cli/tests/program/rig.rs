//! Starting the program, and judging how it ended.

use std::process::Command;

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
