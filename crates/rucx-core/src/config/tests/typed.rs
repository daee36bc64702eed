//! Settings as people type them, and files as editors save them.

use super::*;

/// The settings with this value from a file, from the environment and from the program.
fn from_everywhere(name: &str, value: &str) -> [Result<Config>; 3] {
    let line = format!("UCX_{name}={value}");
    [loaded(&line, &[]), loaded("", &[&line]), Config::default().with(name, value)]
}

fn allowed(config: &Config) -> String {
    let devices = ["lo", "eth0", "eth1", "docker0", "virbr0", "mlx5_0:1"];
    devices.into_iter().filter(|device| config.net_devices.allows(device)).collect::<Vec<_>>().join(" ")
}

/// Ways to type a list of `a` and `b`, with `^` where it is negated.
const SPELLINGS: &[&str] = &[
    "^a,b",
    "^a b",
    "^a\tb",
    "^a\u{a0}b",
    "^a;b",
    "^a; b",
    "^a,b;",
    "^a, b,",
    "^a , b",
    "^ a b",
    "^a ^b",
    "^a,,b",
    r#""^a","b""#,
    r#"^"a","b""#,
    r#""^a" "b""#,
    r#""^a";"b""#,
    r#""^a, b""#,
    r#"^"a,b""#,
    r#""^a,b";"#,
    "'^a', 'b'",
    "“^a,b”",
    "‘^a b’",
    "„^a,b“",
    "«^a,b»",
    "“^a”,“b”",
    "“^a,b\"",
    "^[a, b]",
    r#"["^a", "b"]"#,
];

fn spellings(a: &str, b: &str, caret: &str) -> impl Iterator<Item = String> {
    SPELLINGS.iter().map(move |spelling| {
        let spelt = |mark| match mark {
            'a' => a.to_owned(),
            'b' => b.to_owned(),
            '^' => caret.to_owned(),
            _ => mark.to_string(),
        };
        spelling.chars().map(spelt).collect()
    })
}

#[test]
fn a_list_of_devices_is_read_as_it_was_meant() {
    for (caret, expected) in [("", "docker0 virbr0"), ("^", "lo eth0 eth1 mlx5_0:1")] {
        for text in spellings("docker0", "virbr0", caret) {
            for config in from_everywhere("NET_DEVICES", &text) {
                assert_eq!(allowed(&config.unwrap()), expected, "{text}");
            }
        }
    }
}

#[test]
fn a_list_of_transports_is_read_as_it_was_meant() {
    for caret in ["", "^"] {
        let expected = with("TLS", &format!("{caret}shm,tcp")).transports;
        for text in spellings("shm", "tcp", caret) {
            for config in from_everywhere("TLS", &text).map(Result::unwrap) {
                assert_eq!((config.transports, config.warnings), (expected, vec![]), "{text}");
            }
        }
    }
}

#[test]
fn a_caret_within_a_list_makes_an_exception() {
    for (text, expected) in [
        ("eth*,^eth1", "eth0"),
        ("all ^docker0 ^virbr0", "lo eth0 eth1 mlx5_0:1"),
        ("lo,^docker0,eth0", "lo eth0"),
    ] {
        assert_eq!(allowed(&with("NET_DEVICES", text)), expected);
    }
    assert_eq!(with("TLS", "all,^tcp").transports, with("TLS", "^tcp").transports);
    assert_eq!(with("TLS", "shm,^cma").transports, with("TLS", "mm").transports);
}

#[test]
fn a_list_that_cannot_be_read_is_refused_with_the_cause() {
    for (text, cause) in [
        ("!docker0", "it has '!'"),
        ("ˆdocker0", "it has 'ˆ'"),
        ("^docker0|virbr0", "it has '|'"),
        ("^mlx5_0/1", "it has '/'"),
        ("^veth7@if5", "it has '@'"),
        ("^mlx5_{0,1}", "it has '{'"),
        ("^$DEVICE", "it has '$'"),
        ("^lo\u{200b}", r"it has '\u{200b}'"),
        ("^lo,\\", r"it has '\\'"),
        ("^mlx5_[0,1]", "not closed"),
        ("^docker0:virbr0", "no port's number"),
        ("^mlx5_0: 1", "no port's number"),
        ("^docker0.", "punctuation"),
        ("^10.0.0.1", "an address"),
        ("^lo#why", "'#' has no place"),
        ("lo UCX_TLS=tcp", "'=' has no place"),
        ("^docker0; keep eth0", "names or a comment"),
        ("all,^docker0,virbr0", "excludes \"virbr0\" too"),
        (",", "names no device"),
    ] {
        for error in from_everywhere("NET_DEVICES", text).map(|config| config.expect_err(text).to_string()) {
            assert!(error.starts_with("NET_DEVICES (") && error.contains(cause), "{error}");
        }
    }
    assert!(refusal("TLS", "tcp UCX_NET_DEVICES=lo").contains("'=' has no place"));
}

#[test]
fn a_single_value_may_have_quotes_and_a_final_semicolon() {
    for text in ["5s;", "5s,", "\"5s\"", "'5s';", "“5s”", "‘ 5s ’"] {
        for config in from_everywhere("PEER_TIMEOUT", text) {
            assert_eq!(config.unwrap().peer_timeout, Duration::from_secs(5), "{text}");
        }
    }
    for config in from_everywhere("SOCKET_DIR", "“/run/a b”") {
        assert_eq!(config.unwrap().socket_dir, Some("/run/a b".into()));
    }
    assert_eq!(with("TCP_PORT_RANGE", "4000–4100").tcp_ports, Some(4000..=4100));
}

#[test]
fn only_a_file_takes_the_quotes_off_the_secret() {
    let secrets = from_everywhere("SECRET", "“a;”").map(|config| config.unwrap().secret.unwrap());
    assert_eq!(secrets, ["a;", "“a;”", "“a;”"]);
}

#[test]
fn a_name_may_follow_export_and_any_blanks() {
    for line in
        ["export\tUCX_NUM_EPS=7", "export \t UCX_NUM_EPS=7", "Export UCX_NUM_EPS=7", "\"UCX_NUM_EPS\": 7"]
    {
        let config = loaded(line, &[]).unwrap();
        assert_eq!((config.expected_endpoints, config.warnings), (Some(7), vec![]), "{line}");
    }
    for line in ["$UCX_NUM_EPS=7", "\u{200b}UCX_NUM_EPS=7"] {
        assert!(loaded(line, &[]).unwrap().warnings[0].ends_with("the nearest is RUCX_NUM_EPS"), "{line}");
    }
}

fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(order).collect()
}

#[test]
fn a_byte_order_mark_gives_the_encoding() {
    let text = "\u{feff}RUCX_SECRET=café🔑\r\n# é\r\nUCX_NUM_EPS=7\r\n";
    for bytes in [text.into(), utf16(text, u16::to_le_bytes), utf16(text, u16::to_be_bytes)] {
        let config = loaded(bytes, &[]).unwrap();
        assert_eq!((config.secret.as_deref(), config.expected_endpoints), (Some("café🔑"), Some(7)));
        assert_eq!(config.warnings, [""; 0]);
    }
}

#[test]
fn bytes_that_are_not_text_are_harmless_in_a_comment() {
    let bytes = b"# caf\xe9\0\n[r\xe9seau]\nRUCX_SECRET=a ; \xff\xe9\nUCX_NUM_EPS='7'#\xe9\nUCX_STATS=y";
    let config = loaded(bytes, &[]).unwrap();
    assert_eq!(
        (config.secret.as_deref(), config.expected_endpoints, config.stats),
        (Some("a"), Some(7), true)
    );
    assert_eq!(config.warnings, [""; 0]);
}

#[test]
fn bytes_that_are_not_text_are_an_error_in_an_assignment() {
    let lines: [&[u8]; 9] = [
        b"RUCX_SECRET=hunter\xe9",
        b"UCX_SECRET='hunter\xe9' # why",
        b"RUCX_SECRET=hunter\0",
        b"\xa0RUCX_SECRET=hunter",
        b"UCX_NUM_EPS=7\xa0",
        b"UCX_TLS=tcp,\x93shm\x94",
        b"Product name=\xe9*",
        &utf16("RUCX_SECRET=hunter", u16::to_le_bytes),
        &utf16("RUCX_SECRET=hunter", u16::to_be_bytes),
    ];
    for line in lines {
        let error = loaded([b"\n", line].concat(), &[]).unwrap_err().to_string();
        assert!(
            error.contains("ucx.conf:2") && error.contains("is not UTF-8") && !error.contains("hunter"),
            "{error}"
        );
    }
}

/// Each file, and each value that it gave in the first release.
#[test]
fn the_files_of_the_first_version_keep_their_meaning() {
    type Values<'a> = &'a [(&'a str, &'a str)];
    let files: [(&[u8], Values<'_>); 4] = [
        (
            include_bytes!("first-version.conf"),
            &[
                ("TLS", "\\rc_x, ud:aux,sm,self,tpc"),
                ("NET_DEVICES", "^docker*, ^br-[0-9a-f]*,mlx5_[8-11]:1,eth[!0],ib[[:digit:]],eth0.100,"),
                ("RNDV_THRESH", "8 KB"),
                ("MAX_UNEXPECTED", "-1"),
                ("CONNECT_TIMEOUT", "1e6us"),
                ("PEER_TIMEOUT", "1m"),
                ("TCP_PORT_RANGE", "40000 - 40100"),
                ("MAX_RNDV_RAILS", "2"),
                ("SOCKET_DIR", "/run/a#b;"),
                ("NUM_EPS", "auto"),
                ("IB_GID_INDEX", "0x3"),
                ("IB_PKEY", "0x8001"),
                ("LOG_LEVEL", "DIAG"),
                ("LOG_FILE", "/tmp/it's ; %h:%p.log"),
                ("ZCOPY_THRESH", "16k"),
            ],
        ),
        (
            b"\xef\xbb\xbfUCX_TLS=tcp\r\n\xef\xbb\xbfUCX_STATS=y\rUCX_SL=1",
            &[("TLS", "tcp"), ("STATS", "y"), ("IB_SL", "1")],
        ),
        (b"R\xe9glages: \xe9t\xe9\n# \xe9\nUCX_NUM_EPS=7 # \xe9\nUCX_DIR=\xe9", &[("NUM_EPS", "7")]),
        (b"UCX_NUM_EPS=\xe9\nUCX_NUM_EPS=7\n[a]\nCPU model=Abacus\nUCX_\xe9=\xe9", &[("NUM_EPS", "7")]),
    ];
    for (bytes, values) in files {
        let config = loaded(bytes, &[]).unwrap();
        for &(name, value) in values {
            assert_eq!(config.get(name), Some(value), "{name}");
        }
    }
    let config = loaded(files[0].0, &[]).unwrap();
    assert_eq!(allowed(&config), "lo eth0 virbr0 mlx5_0:1");
    assert_eq!(allowed(&loaded("UCX_NET_DEVICES=lo,#eth0,eth1", &[]).unwrap()), "lo eth1");
    assert_eq!(config.transports, with("TLS", "rc,shm,self").transports);
    for (typed, secret) in [
        ("a;b#c,", "a;b#c,"),
        ("abc;", "abc;"),
        ("\" a'b \" ; why", " a'b "),
        ("'\"a\"'", "\"a\""),
        ("\"a”b\"", "a”b"),
        ("\"a", "\"a"),
        ("a b==", "a b=="),
    ] {
        assert_eq!(loaded(format!("RUCX_SECRET={typed}"), &[]).unwrap().secret.unwrap(), secret);
    }
}
