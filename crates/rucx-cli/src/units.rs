//! Quantities, as people write and read them.

/// Reads `4096`, `8k` or `2MiB`. Sizes count in 1024s.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let lower = text.trim().to_ascii_lowercase();
    let (digits, unit) = lower.split_at(lower.find(|c: char| !c.is_ascii_digit()).unwrap_or(lower.len()));
    let scale = match unit {
        "" | "b" => Some(1),
        "k" | "kb" | "kib" => Some(1 << 10),
        "m" | "mb" | "mib" => Some(1 << 20),
        "g" | "gb" | "gib" => Some(1 << 30),
        _ => None,
    };
    let size = digits.parse::<usize>().ok().zip(scale).and_then(|(number, scale)| number.checked_mul(scale));
    size.ok_or_else(|| format!("{text:?} is not a size, such as 4096, 8k or 2M"))
}

/// A size, exactly, in the largest unit that divides it.
pub fn size(bytes: usize) -> String {
    let power = if bytes == 0 { 0 } else { (bytes.trailing_zeros() / 10).min(4) };
    format!("{} {}", bytes >> (10 * power), ["B", "KiB", "MiB", "GiB", "TiB"][power as usize])
}

/// A count of bytes, to three figures.
pub fn amount(bytes: u64) -> String {
    if bytes < 1000 { format!("{bytes} B") } else { scaled(bytes as f64, &["B", "kB", "MB", "GB", "TB"]) }
}

pub fn time(seconds: f64) -> String {
    scaled(seconds * 1e9, &["ns", "µs", "ms", "s"])
}

pub fn rate(per_second: f64) -> String {
    scaled(per_second, &["/s", "k/s", "M/s", "G/s"])
}

pub fn bandwidth(bytes_per_second: f64) -> String {
    scaled(bytes_per_second, &["B/s", "kB/s", "MB/s", "GB/s", "TB/s"])
}

pub fn link_speed(megabits: u64) -> String {
    if megabits < 1000 { format!("{megabits} Mb/s") } else { format!("{} Gb/s", megabits as f64 / 1e3) }
}

/// Three figures, in the first of `units` that needs no more. Each is 1000 of the one before.
fn scaled(mut value: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        (value, unit) = (value / 1e3, unit + 1);
    }
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$} {}", units[unit])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_and_written_exactly() {
        for (text, shown) in [("0", "0 B"), ("1025", "1025 B"), ("8k", "8 KiB"), ("2048MiB", "2 GiB")] {
            assert_eq!(size(parse_size(text).unwrap()), shown);
        }
        for text in ["", "k", "-1", "1.5M", "8x", "99999999999999999G"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn rounding_carries_into_the_next_unit() {
        let shown = [0.0, 9.996e-9, 999.4e-9, 999.6e-9, 1234.0].map(time);
        assert_eq!(shown, ["0.00 ns", "10.0 ns", "999 ns", "1.00 µs", "1234 s"]);
    }
}
