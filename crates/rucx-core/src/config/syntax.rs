//! The kinds of value that settings take, in UCX's spellings and any letter case.

use std::num::IntErrorKind;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use tracing::level_filters::LevelFilter;

use super::{DeviceFilter, Encryption, Thresholds, Transports};

/// What `inf` means for a time: ten years, which any `Instant` has room for.
pub(crate) const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);

/// A kind of value: its parser, and the words that complete "it takes".
pub(super) struct Syntax<T> {
    pub parse: fn(&str) -> Option<T>,
    pub takes: &'static str,
}

pub(super) const TRANSPORTS: Syntax<Transports> = Syntax {
    parse: |text| Transports::parse(text).ok(),
    takes: "`all`, or a list such as `shm,tcp` from `self`, `shm`, `mm`, `cma`, `tcp`, `ib`, `rc`, `ud` \
            and `cuda`; `^` in front excludes the list",
};

pub(super) const DEVICES: Syntax<DeviceFilter> = Syntax {
    parse: |text| DeviceFilter::parse(text).ok(),
    takes: "`all`, or a list such as `eth0,ib*,mlx5_0:1`; `^` in front excludes the list",
};

pub(super) const SIZE: Syntax<usize> =
    Syntax { parse: size, takes: "a size such as `4096`, `8k` or `1.5GB`, or `inf`" };

pub(super) const THRESHOLDS: Syntax<Thresholds> = Syntax {
    parse: thresholds,
    takes: "a size such as `4096`, `8k` or `1.5GB`, `inf` or `auto`; or one for peers on this host and one \
            for the others, as in `intra:8k,inter:64k`",
};

pub(super) const TIME: Syntax<Duration> =
    Syntax { parse: time, takes: "a time above zero such as `500ms`, `2.5s` or `1m`, or `inf`" };

pub(super) const PORTS: Syntax<Option<RangeInclusive<u16>>> =
    Syntax { parse: ports, takes: "a port, a range such as `40000-40100`, or `0` for any" };

pub(super) const LIMIT: Syntax<usize> =
    Syntax { parse: |text| count(text).map(|limit| limit.max(1)), takes: "a whole number or `inf`" };

pub(super) const ESTIMATE: Syntax<Option<usize>> =
    Syntax { parse: |text| auto_or(count, text), takes: "a whole number, `inf` or `auto`" };

pub(super) const RETRY_TIME: Syntax<Option<Duration>> = Syntax {
    parse: |text| auto_or(retry_time, text),
    takes: "a time such as `50ms`, `0` for the shortest, `inf` or `auto`",
};

pub(super) const BYTE: Syntax<Option<u8>> =
    Syntax { parse: |text| unset_or(number, text), takes: "a number from 0 to 255, or `auto`" };

pub(super) const SERVICE_LEVEL: Syntax<Option<u8>> = Syntax {
    parse: |text| unset_or(|text| number(text).filter(|&level| level < 16), text),
    takes: "a number from 0 to 15, or `auto`",
};

pub(super) const PARTITION: Syntax<Option<u16>> =
    Syntax { parse: |text| auto_or(number, text), takes: "a key such as `0x8001`, or `auto`" };

pub(super) const PACKET_SIZE: Syntax<Option<usize>> =
    Syntax { parse: packet_size, takes: "`256`, `512`, `1024`, `2048`, `4096` or `auto`" };

pub(super) const DOMAIN: Syntax<Option<bool>> = Syntax { parse: domain, takes: "`cpu`, `device` or `guess`" };

pub(super) const ENCRYPTION: Syntax<Encryption> =
    Syntax { parse: encryption, takes: "`auto`, `required` or `off`" };

pub(super) const SWITCH: Syntax<bool> = Syntax { parse: switch, takes: "`y` or `n`" };

/// UCX also has `try` and `auto` for what may turn out to be impossible.
pub(super) const ATTEMPT: Syntax<bool> = Syntax {
    parse: |text| {
        switch(text).or(["try", "auto"].iter().any(|word| text.eq_ignore_ascii_case(word)).then_some(true))
    },
    takes: SWITCH.takes,
};

pub(super) const TEXT: Syntax<Option<String>> = Syntax { parse: optional, takes: "any text" };

pub(super) const PATH: Syntax<Option<PathBuf>> = Syntax { parse: optional, takes: "a path" };

pub(super) const LEVEL: Syntax<LevelFilter> =
    Syntax { parse: level, takes: "`fatal`, `error`, `warn`, `info`, `debug` or `trace`" };

pub(super) const LOG_TARGET: Syntax<String> = Syntax {
    parse: |text| Some(text.to_owned()),
    takes: "`stderr`, `stdout` or a path, in which `%h` is the host and `%p` the process id",
};

/// Editors and word processors turn straight quotes into any of the others.
pub(super) fn is_quote(mark: char) -> bool {
    "\"'“”„‘’‚«»".contains(mark)
}

/// What stands inside the quotes that `text` begins with, and what follows them.
pub(super) fn split_quoted(text: &str) -> Option<(&str, &str)> {
    let closing: &[char] = match text.chars().next()? {
        '"' => &['"'],
        '\'' => &['\''],
        '“' | '”' | '„' => &['”', '“'],
        '‘' | '’' | '‚' => &['’', '‘'],
        '«' | '»' => &['»', '«'],
        _ => return None,
    };
    text.strip_prefix(is_quote)?.split_once(closing)
}

/// A value without the quotes and the final `;` that no shell has removed, as when it comes from a container's
/// list of variables. A path may end in anything, a list has its own rules, and the secret is taken as it is.
pub(super) fn tidy<'a>(name: &str, text: &'a str) -> &'a str {
    let text = match name {
        "SECRET" => return text,
        "SOCKET_DIR" | "LOG_FILE" | "TLS" | "NET_DEVICES" => text.trim(),
        _ => text.trim().strip_suffix([';', ',']).filter(|rest| !rest.is_empty()).unwrap_or(text).trim(),
    };
    match split_quoted(text) {
        Some((inside, "")) => inside.trim(),
        _ => text,
    }
}

/// Why a list was refused, where what it takes would not make that plain.
pub(super) fn cause(name: &str, text: &str) -> Option<String> {
    match name {
        "TLS" => Transports::parse(text).err(),
        "NET_DEVICES" => DeviceFilter::parse(text).err(),
        _ => None,
    }
}

/// Decoding leaves the replacement character for bytes that are not text, and no text has NUL.
pub(super) const NOT_TEXT: [char; 2] = [char::REPLACEMENT_CHARACTER, '\0'];

fn optional<T: for<'a> From<&'a str>>(text: &str) -> Option<Option<T>> {
    Some((!text.is_empty()).then(|| text.into()))
}

fn auto_or<T>(parse: fn(&str) -> Option<T>, text: &str) -> Option<Option<T>> {
    if text.eq_ignore_ascii_case("auto") { Some(None) } else { parse(text).map(Some) }
}

/// An index or a class. UCX also takes `inf` and `-1`, which name no entry. People write them for "not set".
fn unset_or<T>(parse: fn(&str) -> Option<T>, text: &str) -> Option<Option<T>> {
    if text == "-1" || text.eq_ignore_ascii_case("inf") { Some(None) } else { auto_or(parse, text) }
}

/// A whole number. UCX reads `-1` as the largest one, and people rely on that.
fn count(text: &str) -> Option<usize> {
    match text.parse::<usize>() {
        Ok(number) => Some(number),
        Err(error) if *error.kind() == IntErrorKind::PosOverflow => Some(usize::MAX),
        Err(_) => (text == "-1" || text.eq_ignore_ascii_case("inf")).then_some(usize::MAX),
    }
}

/// A decimal number, or a hexadecimal one after `0x`.
fn number<T: TryFrom<u32>>(text: &str) -> Option<T> {
    let hexadecimal = text.strip_prefix("0x").or(text.strip_prefix("0X"));
    hexadecimal.map_or(text.parse(), |digits| u32::from_str_radix(digits, 16)).ok()?.try_into().ok()
}

fn packet_size(text: &str) -> Option<Option<usize>> {
    let legal = |text: &str| size(text).filter(|size| size.is_power_of_two() && (256..=4096).contains(size));
    if text.eq_ignore_ascii_case("default") { Some(None) } else { auto_or(legal, text) }
}

fn domain(text: &str) -> Option<Option<bool>> {
    match text.to_ascii_lowercase().as_str() {
        "cpu" => Some(Some(false)),
        "device" => Some(Some(true)),
        "guess" | "auto" => Some(None),
        _ => None,
    }
}

/// Splits `8 KB` into `8` and `kb`.
fn number_and_unit(text: &str) -> (&str, String) {
    let number = text.trim_end_matches(|letter: char| letter.is_ascii_alphabetic());
    (number.trim_end(), text[number.len()..].to_ascii_lowercase())
}

fn size(text: &str) -> Option<usize> {
    let (number, unit) = number_and_unit(text);
    let power = match unit.as_str() {
        "inf" if number.is_empty() => return Some(usize::MAX),
        "" | "b" => 0,
        "k" | "kb" | "kib" => 1,
        "m" | "mb" | "mib" => 2,
        "g" | "gb" | "gib" => 3,
        "t" | "tb" | "tib" => 4,
        _ => return None,
    };
    let unit = 1024_usize.saturating_pow(power);
    match number.split_once('.') {
        None => Some(count(number)?.saturating_mul(unit)),
        // There is no part of a byte, so the point of `8.192` may stand between thousands.
        Some(_) if unit == 1 => None,
        // The conversion rounds down, and stops at the largest size.
        Some(_) => number
            .parse::<f64>()
            .ok()
            .filter(|&number| number >= 0.0)
            .map(|number| (number * unit as f64) as usize),
    }
}

/// A size without a key is for whichever of `intra` and `inter` has none of its own.
fn thresholds(text: &str) -> Option<Thresholds> {
    // A blank may stand inside a size, so it ends an item only before a key.
    let text =
        text.to_ascii_lowercase().replace(is_quote, "").replace(" int", ",int").replace("\tint", ",int");
    let (mut within, mut between, mut either) = (None, None, None);
    for item in text.split([',', ';']).filter(|item| !item.trim().is_empty()) {
        let (key, value) = item.split_once([':', '=']).unwrap_or(("", item));
        let slot = match key.trim() {
            "intra" => &mut within,
            "inter" => &mut between,
            // A second bare number is no threshold but the rest of `8,192`.
            "" if either.is_none() => &mut either,
            _ => return None,
        };
        *slot = Some(auto_or(size, value.trim())?);
    }
    within.or(between).or(either)?;
    Some(Thresholds { intra: within.or(either).flatten(), inter: between.or(either).flatten() })
}

fn time(text: &str) -> Option<Duration> {
    time_or_zero(text).filter(|time| !time.is_zero())
}

/// As in UCX, zero is the shortest wait that a device has, and -1 is no limit.
fn retry_time(text: &str) -> Option<Duration> {
    if text == "-1" { Some(FOREVER) } else { time_or_zero(text) }
}

fn time_or_zero(text: &str) -> Option<Duration> {
    let (number, unit) = number_and_unit(text);
    let unit_in_seconds = match unit.as_str() {
        "inf" | "infinity" if number.is_empty() => return Some(FOREVER),
        "ns" | "nsec" => 1e-9,
        "us" | "usec" => 1e-6,
        "ms" | "msec" => 1e-3,
        "" | "s" | "sec" => 1.0,
        "m" | "min" => 60.0,
        "h" => 3600.0,
        _ => return None,
    };
    let seconds = number.parse::<f64>().ok().filter(|&number| number >= 0.0)? * unit_in_seconds;
    Duration::try_from_secs_f64(seconds.min(FOREVER.as_secs_f64())).ok()
}

fn ports(text: &str) -> Option<Option<RangeInclusive<u16>>> {
    let (first, last) = text.split_once(['-', '–', ':']).unwrap_or((text, text));
    let (first, last): (u16, u16) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
    (first <= last).then(|| (last > 0).then(|| first.max(1)..=last))
}

fn switch(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "y" | "yes" | "on" | "true" | "1" => Some(true),
        "n" | "no" | "off" | "false" | "0" => Some(false),
        _ => None,
    }
}

fn encryption(text: &str) -> Option<Encryption> {
    match text.to_ascii_lowercase().as_str() {
        "auto" => Some(Encryption::Auto),
        "required" => Some(Encryption::Required),
        "off" => Some(Encryption::Off),
        _ => None,
    }
}

fn level(text: &str) -> Option<LevelFilter> {
    match text.to_ascii_lowercase().as_str() {
        "fatal" | "off" => Some(LevelFilter::OFF),
        "error" => Some(LevelFilter::ERROR),
        "warn" | "warning" => Some(LevelFilter::WARN),
        "diag" | "info" => Some(LevelFilter::INFO),
        "debug" => Some(LevelFilter::DEBUG),
        "trace" | "req" | "data" | "async" | "func" | "poll" => Some(LevelFilter::TRACE),
        _ => None,
    }
}
