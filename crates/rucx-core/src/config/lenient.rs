//! What UCX makes of values that we refuse. A job that runs on UCX must not stop here, so under one of UCX's names
//! such a value gets a warning, and means what it means there.
//!
//! UCX reads a number and at most two letters of a unit, and overlooks whatever follows.

/// The value in our syntax, if UCX would go on with it. Empty text stands for the default.
pub(super) fn as_ucx_reads(name: &str, text: &str) -> Option<String> {
    let text = text.trim().to_ascii_lowercase();
    match name {
        "MAX_RNDV_RAILS" | "NUM_EPS" | "IB_GID_INDEX" | "IB_SL" | "IB_TRAFFIC_CLASS" => {
            Some(split_number(&text)?.0.to_owned())
        }
        "TCP_PORT_RANGE" => {
            let (first, last) = text.split_once('-').unwrap_or((&text, ""));
            let first = split_number(first)?.0;
            Some(split_number(last).map_or(first.to_owned(), |(last, _)| format!("{first}-{last}")))
        }
        "IB_PKEY" => {
            let digits: String =
                text.strip_prefix("0x")?.chars().take_while(char::is_ascii_hexdigit).collect();
            (!digits.is_empty()).then(|| format!("0x{digits}"))
        }
        "RNDV_THRESH" => thresholds(&text),
        "RC_TIMEOUT" => {
            let end = ["ms", "us", "ns"].into_iter().find_map(|unit| text.find(unit)).map(|at| at + 2);
            let time = &text[..end.unwrap_or(text.len())];
            time.trim_end_matches(['m', 'u', 'n', 's']).parse::<f64>().ok().map(|_| time.to_owned())
        }
        // UCX starts whatever its own log level is.
        "LOG_LEVEL" => Some(String::new()),
        _ => None,
    }
}

/// Of several values for one key the last counts, and those without a key fill the gaps.
fn thresholds(text: &str) -> Option<String> {
    let last = |key| {
        let mut items = text.rsplit(',').map(|item| item.split_once(':').unwrap_or(("", item)));
        items.find(|&(found, _)| found == key).map(|(_, value)| value)
    };
    let [intra, inter] = ["intra", "inter"].map(|key| size(last(key).or(last(""))?));
    let (intra, inter) = (intra?, inter?);
    Some(if intra == inter { intra } else { format!("intra:{intra},inter:{inter}") })
}

fn size(text: &str) -> Option<String> {
    if ["auto", "inf"].contains(&text) {
        return Some(text.to_owned());
    }
    let (number, rest) = split_number(text)?;
    let unit = match rest.as_bytes() {
        [] => "",
        [b'b' | b'k' | b'm' | b'g' | b't'] | [b'b' | b'k' | b'm' | b'g' | b't', b'b', ..] => &rest[..1],
        _ => return None,
    };
    Some(if number == "inf" || number == "auto" { number.to_owned() } else { format!("{number}{unit}") })
}

/// The whole number at the start of `text`, and the rest. In UCX a negative one wraps round: -2 to the value that
/// stands for `auto`, and the others to more than anything can reach.
fn split_number(text: &str) -> Option<(&str, &str)> {
    let text = text.trim_start();
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let rest = unsigned.trim_start_matches(|digit: char| digit.is_ascii_digit());
    match &unsigned[..unsigned.len() - rest.len()] {
        "" => None,
        "2" if text.starts_with('-') => Some(("auto", rest)),
        digits if text.starts_with('-') && digits != "0" => Some(("inf", rest)),
        digits => Some((digits, rest)),
    }
}
