//! The `NET_DEVICES` setting: which network interfaces and RDMA ports may be used.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use super::list::List;
use super::system::glob_matches;
use crate::sys::interfaces::Interface;

/// The devices to use, and those to avoid.
#[derive(Clone, Debug)]
pub(crate) struct DeviceFilter {
    /// `None` if the user listed only devices to avoid.
    included: Option<Vec<String>>,
    excluded: Vec<String>,
}

impl DeviceFilter {
    /// The error completes "it cannot be this value:".
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let list = List::parse(text)?;
        if list.included.as_ref().is_some_and(Vec::is_empty) {
            return Err("it names no device".to_owned());
        }
        // An item that can match nothing would go unnoticed, and after `^` it would leave its device in use.
        for item in list.items() {
            // Linux allows odd names, though hardly any host has one.
            let exists =
                || Interface::all().is_ok_and(|all| all.iter().any(|found| matches(item, &found.name)));
            if let Some(fault) = fault(item).filter(|_| !exists()) {
                return Err(format!("{item:?} is not a device's name, since {fault}"));
            }
        }
        let patterns = |items: Vec<&str>| {
            let pattern = |item: &str| if item.eq_ignore_ascii_case("all") { "*" } else { item }.to_owned();
            items.into_iter().map(pattern).collect()
        };
        Ok(Self { included: list.included.map(patterns), excluded: patterns(list.excluded) })
    }

    /// Whether the interface (`eth0`) or RDMA port (`mlx5_0:1`) may be used.
    pub(crate) fn allows(&self, name: &str) -> bool {
        let is_in = |patterns: &[String]| patterns.iter().any(|pattern| lists(pattern, name));
        self.included.as_deref().is_none_or(is_in) && !is_in(&self.excluded)
    }

    /// Whether the user listed the devices to use, and none of these is among them.
    pub(crate) fn lists_none_of<'a>(&self, mut names: impl Iterator<Item = &'a str>) -> bool {
        // `all,^lo` is another spelling of `^lo`.
        self.includes_only_some() && !names.any(|name| self.allows(name))
    }

    /// Whether the user ruled any device out, with or without `^`.
    pub(crate) fn is_restricted(&self) -> bool {
        self.includes_only_some() || !self.excluded.is_empty()
    }

    fn includes_only_some(&self) -> bool {
        self.included.as_ref().is_some_and(|patterns| !patterns.iter().any(|pattern| pattern == "*"))
    }

    /// The items of a list of devices to use that match none of `names`.
    pub(super) fn unmatched(&self, names: &[String]) -> impl Iterator<Item = &str> {
        let items = self.included.iter().flatten().map(String::as_str);
        items.filter(|&item| item != "*" && !names.iter().any(|name| lists(item, name)))
    }
}

/// What keeps `item` from being a device's name or a pattern for one.
fn fault(item: &str) -> Option<String> {
    if item.parse::<IpAddr>().is_ok() {
        return Some("it is an address".to_owned());
    }
    let (mut depth, mut colons) = (0, 0);
    for mark in item.chars() {
        match mark {
            '[' => depth += 1,
            ']' if depth > 0 => depth -= 1,
            '!' | '^' | ':' if depth > 0 => {}
            ':' if colons == 0 => colons += 1,
            '_' | '-' | '.' | '*' | '?' => {}
            _ if mark.is_ascii_alphanumeric() => {}
            _ => return Some(format!("it has {mark:?}")),
        }
    }
    let after_colon = item.rsplit_once(':').filter(|_| colons > 0).map(|(_, port)| port);
    if depth > 0 {
        Some("its '[' is not closed".to_owned())
    } else if after_colon.is_some_and(|port| port.is_empty() || port.starts_with(char::is_alphabetic)) {
        Some("no port's number follows its ':'".to_owned())
    } else if item.starts_with(['-', ':']) || item.ends_with(['-', '.']) {
        Some("it begins or ends with punctuation".to_owned())
    } else {
        None
    }
}

/// Listing a device lists its ports.
fn lists(pattern: &str, name: &str) -> bool {
    matches(pattern, name) || name.split_once(':').is_some_and(|(device, _port)| matches(pattern, device))
}

fn matches(pattern: &str, name: &str) -> bool {
    let Some((before, numbers, after)) = split_at_range(pattern) else {
        return glob_matches(pattern, name);
    };
    // Try every run of digits in the name as the number.
    name.match_indices(|digit: char| digit.is_ascii_digit()).any(|(start, _)| {
        (start + 1..=name.len()).any(|end| {
            name.get(start..end).and_then(|run| run.parse().ok()).is_some_and(|run| numbers.contains(&run))
                && glob_matches(before, &name[..start])
                && matches(after, &name[end..])
        })
    })
}

/// Splits `mlx5_[8-11]:1` around its range, which is one of numbers and not of characters.
fn split_at_range(pattern: &str) -> Option<(&str, RangeInclusive<u32>, &str)> {
    let (before, rest) = pattern.split_once('[')?;
    let (range, after) = rest.split_once(']')?;
    let (first, last) = range.split_once('-')?;
    Some((before, first.parse().ok()?..=last.parse().ok()?, after))
}
