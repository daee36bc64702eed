//! Reads `ucx.conf`: lines of `NAME=value`, in sections that may apply only to some machines.
//!
//! Like UCX, we warn of a line that we cannot read and go on. No warning quotes a line: it may hold the secret.

use std::path::Path;
use std::{fs, io};

use super::load::Assignment;
use super::system::glob_matches;
use super::{Source, machine, names};

/// The assignments of the file that apply to this machine. A missing file has none.
pub(super) fn read(path: &Path, warnings: &mut Vec<String>) -> Vec<Assignment> {
    let problem = match fs::read(path) {
        Ok(bytes) if bytes.contains(&0) => "it is not UTF-8 text".to_owned(),
        Ok(bytes) => return parse(&String::from_utf8_lossy(&bytes), path, warnings),
        // A directory that we may not search, such as another user's home, does not show the file either.
        Err(error) if error.kind() == io::ErrorKind::NotFound || !path.exists() => return Vec::new(),
        Err(error) => error.to_string(),
    };
    warnings.push(format!("the settings in {} are ignored: {problem}", path.display()));
    Vec::new()
}

pub(super) fn parse(text: &str, path: &Path, warnings: &mut Vec<String>) -> Vec<Assignment> {
    let mut assignments = Vec::new();
    let mut section_applies = true;
    for (index, line) in text.replace("\r\n", "\n").split(['\n', '\r']).enumerate() {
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
        let (name, value) = (name.trim_start_matches("export ").trim(), bare(value));
        if let Some(fact) = machine::fact(name) {
            section_applies = glob_matches(value, &fact);
        } else if name.to_ascii_uppercase().contains("UCX_") && !name.contains(char::is_whitespace) {
            assignments.push(Assignment { name: name.to_owned(), value: value.to_owned(), source });
        } else {
            let nearest = names::nearest(&names::canonical(name), names::ours());
            warnings.push(format!("{source} is ignored: it names no setting; the nearest is RUCX_{nearest}"));
        }
    }
    assignments
}

/// A value without its quotes, and without the comment that may follow it after a blank.
fn bare(value: &str) -> &str {
    let is_comment = |text: &str| text.trim_start().starts_with(['#', ';']);
    for quote in ['"', '\''] {
        let quoted = value.trim_start().strip_prefix(quote).and_then(|rest| rest.split_once(quote));
        if let Some((inside, _)) = quoted.filter(|(_, rest)| rest.is_empty() || is_comment(rest)) {
            return inside;
        }
    }
    let comment = value.match_indices(char::is_whitespace).find(|&(at, _)| is_comment(&value[at..]));
    comment.map_or(value, |(at, _)| &value[..at]).trim()
}
