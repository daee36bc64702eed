//! Lists of transports and of devices, as people type them: apart by commas, blanks or semicolons, with or without
//! quotes. What could be read in two ways is refused with its cause.

use super::syntax::is_quote;

/// What a list allows: what is `included`, or else everything, less what is `excluded`.
pub(super) struct List<'a> {
    /// `None` if the list begins with `^`.
    pub included: Option<Vec<&'a str>>,
    pub excluded: Vec<&'a str>,
}

impl<'a> List<'a> {
    /// The error completes "it cannot be this value:".
    pub fn parse(text: &'a str) -> Result<Self, String> {
        let is_prose = |part: &str| part.split_whitespace().count() > 1;
        if text.split_once(';').is_some_and(|(_, after)| after.split([';', ',']).any(is_prose)) {
            return Err("the words after ';' could be names or a comment; put commas between names, and a \
                        blank before a comment"
                .to_owned());
        }
        let (is_negated, rest) = without_caret(text);
        let mut list = Self { included: (!is_negated).then(Vec::new), excluded: Vec::new() };
        let mut follows_caret = false;
        // People take an item out of use as in `eth0,#eth1`.
        let parts = without_brackets(rest).split(',').filter(|part| !part.starts_with('#'));
        for word in parts.flat_map(|part| part.split(|mark: char| mark.is_whitespace() || mark == ';')) {
            if let Some(stray) = word.chars().find(|mark| "#=".contains(*mark)) {
                return Err(format!("{stray:?} has no place in a list"));
            }
            let (has_caret, item) = without_caret(word);
            follows_caret |= has_caret;
            if item.is_empty() {
                continue;
            }
            let is_excluded = std::mem::take(&mut follows_caret);
            match &mut list.included {
                // As in `["^lo", "eth0"]`, where the list's caret comes after a bracket.
                Some(included) if is_excluded && included.is_empty() => list.included = None,
                Some(included) if !is_excluded => {
                    // In `all,^lo,eth0` the caret may be meant for `eth0` too.
                    if !list.excluded.is_empty() && included.iter().any(|item| is_wildcard(item)) {
                        return Err(format!("it is unclear whether the '^' before it excludes {item:?} too"));
                    }
                    included.push(item);
                    continue;
                }
                _ => {}
            }
            list.excluded.push(item);
        }
        Ok(list)
    }

    pub fn items(&self) -> impl Iterator<Item = &'a str> {
        self.included.iter().flatten().chain(&self.excluded).copied()
    }
}

/// Whether `text` begins with `^`, and the rest of it. Quotes may stand on either side of the caret.
fn without_caret(text: &str) -> (bool, &str) {
    let is_padding = |mark: char| mark.is_whitespace() || is_quote(mark);
    let text = text.trim_matches(is_padding);
    (text.starts_with('^'), text.trim_start_matches(|mark| mark == '^' || is_padding(mark)))
}

/// `[lo, eth0]` is a list as Python and YAML write it. As a pattern it would match only names of one letter.
fn without_brackets(text: &str) -> &str {
    let inside = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    inside.filter(|inside| !inside.contains(['[', ']'])).unwrap_or(text)
}

fn is_wildcard(item: &str) -> bool {
    item.eq_ignore_ascii_case("all") || item.contains(['*', '?', '['])
}
