//! Has the C compiler compare our structures and constants with rdma-core's header.

use std::fmt::Write as _;
use std::io::Write as _;
use std::process::{Command, Stdio};

use super::types::{CONSTANTS, STRUCTURES};

pub(super) struct Structure {
    pub name: &'static str,
    /// How much of the C type we declare: the `whole`, a `prefix`, a `suffix`, or a send's `target`.
    pub extent: &'static str,
    pub size: usize,
    /// Each field's name, offset and size.
    pub fields: &'static [(&'static str, usize, usize)],
}

fn assertions() -> String {
    let mut source = String::from("#include <infiniband/verbs.h>\n");
    let mut expect = |expression: String, value: i64| {
        writeln!(source, "_Static_assert(({expression}) == {value}, \"{expression}\");").unwrap();
    };
    for &Structure { name, extent, size, fields } in STRUCTURES {
        let c_type = match extent {
            "target" => format!("__typeof__(((struct ibv_send_wr *)0)->wr.{name})"),
            _ => format!("struct {name}"),
        };
        if matches!(extent, "whole" | "target") {
            expect(format!("sizeof({c_type})"), size as i64);
        }
        for &(field, offset, length) in fields.iter().filter(|field| !field.0.starts_with('_')) {
            expect(format!("sizeof((({c_type} *)0)->{field})"), length as i64);
            match extent {
                "suffix" => {
                    expect(format!("sizeof({c_type}) - offsetof({c_type}, {field})"), (size - offset) as i64)
                }
                _ => expect(format!("offsetof({c_type}, {field})"), offset as i64),
            }
        }
    }
    CONSTANTS.iter().for_each(|&(name, value)| expect(name.into(), value));
    source
}

#[test]
#[ignore = "needs the headers of rdma-core 49 or later; set CPATH if they are not the system's"]
fn bindings_match_the_header() {
    let mut compiler =
        Command::new("cc").args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    compiler.stdin.take().unwrap().write_all(assertions().as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success());
}
