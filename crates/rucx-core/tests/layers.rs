//! Checks the rules of the layout on the source: each folder imports only those below it, and `proto/` is pure.
//!
//! Comments, and items that exist only in tests, are exempt.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// From the bottom up. A new module must be given its place here.
const LAYERS: [&str; 11] = [
    "error",
    "codec",
    "sys",
    "config",
    "logging",
    "buffer",
    "memory",
    "transport",
    "proto",
    "connect",
    "engine",
];

/// Transports and makers of GPUs, as words of a name or a string.
const PRODUCTS: [&str; 7] = ["shm", "cma", "tcp", "verbs", "cuda", "nvidia", "rocm"];
/// What gives I/O or a clock: anywhere in a path, or as a module of the standard library.
const IMPURE: [&str; 12] = [
    "unsafe",
    "sys",
    "libc",
    "rustix",
    "nix",
    "socket2",
    "tokio",
    "getrandom",
    "Instant",
    "SystemTime",
    "println",
    "eprintln",
];
const IMPURE_IN_STD: [&str; 7] = ["io", "fs", "net", "os", "env", "process", "thread"];

/// What the rules need to know of one file.
#[derive(Default)]
struct Source {
    /// Every path, with `use` lists expanded. A lone name is a path too.
    paths: Vec<Vec<String>>,
    literals: Vec<String>,
    /// The modules that it declares, and that have files of their own.
    children: Vec<String>,
}

impl Source {
    fn parse(text: &str) -> Self {
        let mut source = Self::default();
        source.scan(text.parse().expect("the source is Rust"), &[]);
        source
    }

    fn scan(&mut self, tokens: TokenStream, prefix: &[String]) {
        let tokens = without_attributes_and_tests(tokens);
        let mut path = prefix.to_vec();
        for (index, token) in tokens.iter().enumerate() {
            let is_followed_by = |text: &str| {
                let next = tokens[index + 1..].iter().take(text.len());
                next.map(|token| if let TokenTree::Punct(mark) = token { mark.as_char() } else { ' ' })
                    .eq(text.chars())
            };
            match token {
                TokenTree::Ident(name) => {
                    if index > 0 && tokens[index - 1].to_string() == "mod" && is_followed_by(";") {
                        self.children.push(name.to_string());
                    }
                    path.push(name.to_string());
                    if !is_followed_by("::") {
                        self.paths.push(std::mem::replace(&mut path, prefix.to_vec()));
                    }
                }
                TokenTree::Group(group) => {
                    self.scan(group.stream(), &std::mem::replace(&mut path, prefix.to_vec()))
                }
                TokenTree::Literal(literal) => self.literals.push(literal.to_string()),
                // A glob or a turbofish ends its path.
                TokenTree::Punct(mark) if "*<".contains(mark.as_char()) && !path.is_empty() => {
                    path.push(mark.to_string());
                    self.paths.push(std::mem::replace(&mut path, prefix.to_vec()));
                }
                TokenTree::Punct(_) => {}
            }
        }
    }
}

/// Doc comments are attributes too.
fn without_attributes_and_tests(tokens: TokenStream) -> Vec<TokenTree> {
    let (mut tokens, mut kept) = (tokens.into_iter().peekable(), Vec::new());
    while let Some(token) = tokens.next() {
        if !matches!(&token, TokenTree::Punct(mark) if mark.as_char() == '#') {
            kept.push(token);
            continue;
        }
        tokens.next_if(|token| token.to_string() == "!");
        let attribute = tokens.next().map(|token| token.to_string().replace(' ', "")).unwrap_or_default();
        if ["[test]", "[cfg(test)]", "[cfg(any(test,fuzzing))]"].contains(&&*attribute) {
            // A comma ends a field or a match arm, but may stand in an item's generics.
            let mut is_item = false;
            tokens.find(|token| match token {
                TokenTree::Group(group) => group.delimiter() == Delimiter::Brace,
                TokenTree::Punct(mark) => mark.as_char() == ';' || (mark.as_char() == ',' && !is_item),
                word => {
                    is_item |= ["fn", "impl", "struct", "enum", "type"].contains(&&*word.to_string());
                    false
                }
            });
        }
    }
    kept
}

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

fn crate_root() -> Source {
    Source::parse(&fs::read_to_string(root().join("lib.rs")).unwrap())
}

/// A module, such as `connect/tcp`, and all those within it.
fn modules(module: &str) -> Vec<(String, Source)> {
    let read = |file: String| fs::read_to_string(root().join(file));
    let text = read(format!("{module}.rs")).or_else(|_| read(format!("{module}/mod.rs")));
    let source = Source::parse(&text.unwrap_or_else(|error| panic!("{module}: {error}")));
    let mut all: Vec<_> =
        source.children.iter().flat_map(|child| modules(&format!("{module}/{child}"))).collect();
    all.push((module.to_owned(), source));
    all
}

fn rank(layer: &str) -> Option<usize> {
    LAYERS.iter().position(|known| *known == layer)
}

/// The paths in `module` that lead to a higher layer, directly or through the crate's re-exports.
fn upward_imports(module: &str, source: &Source) -> Vec<String> {
    let exports = crate_root().paths;
    let exports: HashMap<_, _> =
        exports.iter().filter_map(|path| Some((path.last()?, rank(&path[0])?))).collect();
    let (own, depth) = (rank(module.split('/').next().unwrap()).unwrap(), module.split('/').count());
    let is_upward = |path: &&Vec<String>| {
        let start =
            if path[0] == "crate" { 1 } else { path.iter().take_while(|name| *name == "super").count() };
        let is_from_root = path[0] == "crate" || start >= depth;
        // What the root does not export by name comes from the top layer's glob.
        let layer = |name| exports.get(name).copied().unwrap_or(LAYERS.len() - 1);
        is_from_root && path.get(start).is_some_and(|name| rank(name).unwrap_or_else(|| layer(name)) > own)
    };
    source.paths.iter().filter(is_upward).map(|path| format!("{module}: {}", path.join("::"))).collect()
}

/// Splits `ShmPeer`, `shm_peer` and `"over SHM"` alike, so that `HashMap` is not taken for `shm`.
fn words(text: &str) -> Vec<String> {
    let mut spaced = String::new();
    for (before, letter) in " ".chars().chain(text.chars()).zip(text.chars()) {
        if letter.is_uppercase() && before.is_lowercase() {
            spaced.push(' ');
        }
        spaced.push(letter.to_ascii_lowercase());
    }
    spaced.split(|letter: char| !letter.is_alphabetic()).map(str::to_owned).collect()
}

/// What a protocol may not have.
fn impurities(module: &str, source: &Source) -> Vec<String> {
    let names_product = |text: &String| words(text).iter().any(|word| PRODUCTS.contains(&&**word));
    let is_impure = |path: &&Vec<String>| {
        path.iter().any(|name| IMPURE.contains(&&**name) || names_product(name))
            || matches!(&path[..], [first, second, ..] if first == "std" && IMPURE_IN_STD.contains(&&**second))
    };
    let paths = source.paths.iter().filter(is_impure).map(|path| path.join("::"));
    let literals = source.literals.iter().filter(|text| names_product(text)).cloned();
    paths.chain(literals).map(|found| format!("{module}: {found}")).collect()
}

#[test]
fn every_module_has_its_layer() {
    assert_eq!(crate_root().children, LAYERS);
}

#[test]
fn no_layer_imports_one_above_it() {
    let all = LAYERS.into_iter().flat_map(modules);
    let found: Vec<_> = all.flat_map(|(module, source)| upward_imports(&module, &source)).collect();
    assert!(found.is_empty(), "each of {LAYERS:?} may import only those before it:\n{}", found.join("\n"));
}

#[test]
fn the_protocols_name_no_transport_or_gpu_maker_and_have_no_io_clock_or_unsafe() {
    let all = modules("proto");
    assert!(all.len() > 10, "the modules of proto/ were not found");
    let found: Vec<_> = all.iter().flat_map(|(module, source)| impurities(module, source)).collect();
    assert!(found.is_empty(), "proto/ must ask its link or its caller for these:\n{}", found.join("\n"));
}

#[test]
fn an_upward_import_is_found_in_any_spelling() {
    let count = |text| upward_imports("memory/key", &Source::parse(text)).len();
    for text in [
        "use crate::transport::Doorbell;",
        "use crate::{Error, proto::{Event}};",
        "use crate::{Config, Context};",
        "use crate::Address;",
        "use crate::*;",
        "use super::super::connect;",
        "fn f() { g(crate::engine::h::<u8>()) }",
        "#[cfg(test)] use a::b; use crate::proto;",
    ] {
        assert_eq!(count(text), 1, "{text}");
    }
    for text in [
        "use crate::{Buffer, Error, sys::fork, memory::View}; use super::Engine; pub(crate) fn f() {}",
        "/// [`crate::Context`]\n#[cfg(test)] mod tests { use crate::Engine; }",
    ] {
        assert_eq!(count(text), 0, "{text}");
    }
}

#[test]
fn each_kind_of_impurity_is_found() {
    let count = |text| impurities("proto", &Source::parse(text)).len();
    for text in [
        "struct ShmPeer;",
        "fn over_tcp() {}",
        "const TEXT: &str = \"no CUDA\";",
        "use rucx_verbs::Link;",
        "use std::{fmt, io};",
        "use std::time::Instant;",
        "use crate::sys::coarse_millis;",
        "fn f() { unsafe {} }",
    ] {
        assert_eq!(count(text), 1, "{text}");
    }
    assert_eq!(count("/// As in TCP.\nuse std::{collections::HashMap, time::Duration};"), 0);
}
