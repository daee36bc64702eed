//! Has the C compiler confirm that this module and `include/` declare the same things.

use std::collections::BTreeSet;
use std::io::Write;
use std::process::{Command, Stdio};

use super::*;

/// A Rust type that can be written in C.
pub(super) trait Spell {
    fn in_c() -> String;
}

macro_rules! spell {
    ($($type:ty = $in_c:expr),*) => {$(
        impl $crate::abi::tests::Spell for $type {
            fn in_c() -> String {
                $in_c.into()
            }
        }
    )*};
}
pub(super) use spell;

spell!(() = "void", c_void = "void", f64 = "double", i8 = "int8_t", u8 = "uint8_t", i32 = "int32_t");
spell!(u32 = "uint32_t", u64 = "uint64_t", usize = "size_t");
spell!(sockaddr = "struct sockaddr", sockaddr_storage = "struct sockaddr_storage");

impl<T: Spell> Spell for *mut T {
    fn in_c() -> String {
        format!("{} *", T::in_c())
    }
}

impl<T: Spell> Spell for *const T {
    fn in_c() -> String {
        format!("{} const *", T::in_c())
    }
}

impl<T: Spell, const N: usize> Spell for [T; N] {
    fn in_c() -> String {
        format!("{}[{N}]", T::in_c())
    }
}

macro_rules! spell_callbacks {
    ($(($($argument:ident)*))*) => {$(
        impl<R: Spell, $($argument: Spell),*> Spell for Option<unsafe extern "C" fn($($argument),*) -> R> {
            fn in_c() -> String {
                format!("{} (*)({})", R::in_c(), [$($argument::in_c()),*].join(", "))
            }
        }
    )*};
}
spell_callbacks!((A) (A B) (A B C) (A B C D) (A B C D E) (A B C D E F));

/// What the Rust declarations say, as C conditions.
#[derive(Default)]
pub(super) struct Claims(Vec<String>);

impl Claims {
    fn of_every_module() -> Self {
        let mut claims = Self::default();
        macro_rules! gather {
            ($list:ident: $($module:ident)*) => { $($module::$list(&mut claims);)* };
        }
        gather!(types: common compat context endpoint memory message request status);
        gather!(structures: common context datatype device endpoint memory message request worker);
        gather!(constants: common compat context datatype endpoint memory message request status worker);
        claims
    }

    pub(super) fn constant(&mut self, name: &str, value: i64) {
        self.0.push(format!("(int64_t){name} == {value}"));
    }

    pub(super) fn alias<T: Spell>(&mut self, in_c: &str) {
        self.0.push(format!("__builtin_types_compatible_p({in_c}, {})", T::in_c()));
    }

    pub(super) fn structure<T: Spell>(&mut self) {
        self.0.push(format!("sizeof({}) == {}", T::in_c(), size_of::<T>()));
        self.0.push(format!("_Alignof({}) == {}", T::in_c(), align_of::<T>()));
    }

    pub(super) fn field<T: Spell, Field: Spell>(&mut self, name: &str, offset: usize) {
        self.0.push(format!("offsetof({}, {name}) == {offset}", T::in_c()));
        // C's `char` is a type of its own, whereas `c_char` is only another name for a byte.
        let mut in_c = Field::in_c();
        if name.ends_with("name") || name.ends_with("string") {
            in_c = in_c.replace(&c_char::in_c(), "char");
        }
        self.0
            .push(format!("__builtin_types_compatible_p(__typeof__((({} *)0)->{name}), {in_c})", T::in_c()));
    }
}

/// Runs the C compiler on our headers followed by `source`, and returns what it prints.
fn compile(options: &[&str], source: &str) -> String {
    let mut compiler = Command::new(std::env::var_os("CC").unwrap_or("cc".into()))
        .args(["-xc", "-", "-I", concat!(env!("CARGO_MANIFEST_DIR"), "/../../include")])
        .args(["-include", "ucp/api/ucp.h", "-include", "ucp/api/device/ucp_host.h"])
        .args(options)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .expect("a C compiler should be installed");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    assert!(output.status.success(), "the C compiler objects; its reasons are above");
    String::from_utf8(output.stdout).unwrap()
}

fn words(text: &str) -> BTreeSet<&str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').collect()
}

#[test]
fn layouts_types_and_values_match_the_headers() {
    let claims = Claims::of_every_module().0;
    let source: String =
        claims.iter().map(|claim| format!("_Static_assert({claim}, {claim:?});\n")).collect();
    compile(&["-fsyntax-only", "-std=gnu11"], &source);
}

#[test]
fn every_enumerator_structure_callback_and_handle_of_the_headers_is_declared() {
    let claims = Claims::of_every_module().0.join(" ");
    let headers = compile(&["-E", "-P"], "");
    // Most enumerations only name a set of flags, which fields and arguments take as plain integers.
    let enumerations: Vec<_> = headers
        .split("typedef enum")
        .skip(1)
        .filter_map(|rest| rest.split(['}', ';']).nth(1))
        .map(str::trim)
        .collect();
    let is_wanted = |word: &&str| {
        let is_type = word.starts_with("ucp_") && (word.ends_with("_t") || word.ends_with("_h"));
        word.starts_with("UCP_") || word.starts_with("UCS_") || is_type && !enumerations.contains(word)
    };
    let missing: Vec<_> = words(&headers).difference(&words(&claims)).copied().filter(is_wanted).collect();
    assert!(missing.is_empty(), "not declared in Rust: {missing:?}");
}

#[test]
fn headers_compile_cleanly_as_strict_c99() {
    compile(&["-fsyntax-only", "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"], "");
}
