//! Reads `ucx.conf`: lines of `NAME=value`, in sections that may apply only to some machines.
//!
//! Like UCX, we warn of a line that we cannot read and go on. No message quotes a line: it may hold the secret.

use std::fs;
use std::path::Path;

use super::load::Assignment;
use super::syntax::{self, NOT_TEXT};
use super::system::glob_matches;
use super::{Source, machine, names};
use crate::{Error, ErrorKind, Result};

/// The assignments of the file that apply to this machine.
pub(super) fn read(path: &Path, warnings: &mut Vec<String>) -> Result<Vec<Assignment>> {
    match fs::read(path) {
        Ok(bytes) => return parse(&bytes, path, warnings),
        Err(error) => warnings.push(format!("the settings in {} are ignored: {error}", path.display())),
    }
    Ok(Vec::new())
}

pub(super) fn parse(bytes: &[u8], path: &Path, warnings: &mut Vec<String>) -> Result<Vec<Assignment>> {
    // A byte-order mark overrides the encoding.
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let mut assignments = Vec::new();
    let mut section_applies = true;
    for (index, line) in text.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
        // Files that were joined have a mark each.
        let line = line.trim_start_matches('\u{feff}').trim();
        if line.starts_with('[') {
            section_applies = true;
            continue;
        }
        if line.is_empty() || line.starts_with(['#', ';']) || !section_applies {
            continue;
        }
        let source = Source::File { path: path.to_owned(), line: index + 1 };
        let Some((name, value)) = line.split_once(['=', ':']) else {
            warnings.push(format!("{source} is ignored: it is not of the form NAME=value"));
            continue;
        };
        let name = match name.trim().split_once(char::is_whitespace) {
            Some((first, rest)) if first.eq_ignore_ascii_case("export") => rest.trim(),
            _ => name.trim(),
        };
        let name = name.trim_matches(syntax::is_quote);
        let is_meant_for_us = name.replace(NOT_TEXT, "").to_ascii_uppercase().contains("UCX_");
        let (fact, value) = (machine::fact(name), bare(value));
        // To skip such a line could drop the secret. The value of a setting is checked if it wins.
        if (is_meant_for_us && name.contains(NOT_TEXT)) || (fact.is_some() && value.contains(NOT_TEXT)) {
            let text = format!("{source} is not UTF-8 text; save the file as UTF-8");
            return Err(Error::new(ErrorKind::InvalidSetting, text));
        }
        if let Some(fact) = fact {
            section_applies = glob_matches(value, &fact);
        } else if is_meant_for_us && names::is_word(name) {
            assignments.push(Assignment { name: name.to_owned(), value: value.to_owned(), source });
        } else {
            let nearest = names::nearest(&names::canonical(name), names::ours());
            warnings.push(format!("{source} is ignored: it names no setting; the nearest is RUCX_{nearest}"));
        }
    }
    Ok(assignments)
}

/// A value without its quotes, and without the comment that may follow it after a blank or a closing quote.
fn bare(value: &str) -> &str {
    let is_comment = |text: &str| text.trim_start().starts_with(['#', ';']);
    // As in `"lo";"eth0"`.
    let is_next_item = |text: &str| {
        text.strip_prefix(';').is_some_and(|next| next.trim_start().starts_with(syntax::is_quote))
    };
    if let Some((inside, rest)) = syntax::split_quoted(value.trim_start())
        && (rest.is_empty() || (is_comment(rest) && !is_next_item(rest)))
    {
        return inside;
    }
    let comment = value.match_indices(char::is_whitespace).find(|&(at, _)| is_comment(&value[at..]));
    comment.map_or(value, |(at, _)| &value[..at]).trim()
}
