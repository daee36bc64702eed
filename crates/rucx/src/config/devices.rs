//! The `NET_DEVICES` setting: which network interfaces and RDMA ports may be used.

use std::ops::RangeInclusive;

use super::syntax;
use super::system::glob_matches;

/// A list of devices to use, or to avoid.
#[derive(Clone, Debug)]
pub(crate) struct DeviceFilter {
    excluding: bool,
    patterns: Vec<String>,
}

impl DeviceFilter {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let (excluding, items) = syntax::list(text);
        let pattern = |item: &str| if item.eq_ignore_ascii_case("all") { "*" } else { item }.to_owned();
        let patterns: Vec<_> = items.into_iter().map(pattern).collect();
        (excluding || !patterns.is_empty()).then_some(Self { excluding, patterns })
    }

    /// Whether the interface (`eth0`) or RDMA port (`mlx5_0:1`) may be used. Listing a device lists its ports.
    pub(crate) fn allows(&self, name: &str) -> bool {
        let device = name.split_once(':').map_or(name, |(device, _port)| device);
        let listed = self.patterns.iter().any(|pattern| matches(pattern, name) || matches(pattern, device));
        listed != self.excluding
    }

    /// Whether the user listed the devices to use, and none of these is among them.
    pub(crate) fn lists_none_of<'a>(&self, mut names: impl Iterator<Item = &'a str>) -> bool {
        !self.excluding && !names.any(|name| self.allows(name))
    }

    /// Whether the user ruled any device out, with or without `^`.
    pub(crate) fn is_restricted(&self) -> bool {
        if self.excluding { !self.patterns.is_empty() } else { !self.patterns.iter().any(|item| item == "*") }
    }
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
