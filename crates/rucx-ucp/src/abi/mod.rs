//! The types and constants of the C interface, under their C names, a module for each header.
//!
//! Structures grow from one version of UCX to the next, and callers leave unused fields uninitialised. So
//! never read one whole, or make a reference to it: go through `Fields`, which reaches only the fields that the mask
//! names. Enumerations are integers, because a caller may pass any value.
//!
//! The macros below write plain `#[repr(C)]` items. They also list them for `tests`, so that nothing can be
//! declared here without being compared with `include/`.

#![allow(non_camel_case_types, missing_docs)]

use std::ffi::{c_char, c_int, c_uint, c_ulong, c_void};

use libc::{sockaddr, sockaddr_storage, socklen_t};

use crate::boundary::{Field, Fields};

/// Declares what handles point at: types that C sees only by name.
macro_rules! opaque {
    ($($name:ident,)*) => {$(
        #[repr(C)]
        pub struct $name([u8; 0]);

        #[cfg(test)]
        tests::spell!($name = concat!("struct ", stringify!($name)));
    )*};
}

/// Declares type aliases.
macro_rules! types {
    ($($(#[$doc:meta])* $name:ident = $type:ty;)*) => {
        $($(#[$doc])* pub type $name = $type;)*

        #[cfg(test)]
        pub(super) fn types(claims: &mut tests::Claims) {
            $(claims.alias::<$name>(stringify!($name));)*
        }
    };
}

/// Declares structures and unions with public fields. `as` spells one that has no name in C.
///
/// `field: type => BIT = value` also declares the field's bit in `field_mask`, and a method of `Fields` that reaches
/// the field only if that bit is set. The value is left out where an earlier field has the same bit.
macro_rules! structures {
    ($($(#[$doc:meta])* $kind:ident $name:ident $(as $in_c:literal)? {
        $($field:ident: $type:ty $(=> $bit:ident $(= $value:expr)?)?,)*
    })*) => {
        $(
            $(#[$doc])*
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub $kind $name { $(pub $field: $type,)* }

            $($($(pub const $bit: u64 = $value;)?)?)*

            // The library has no use for some fields.
            #[allow(dead_code)]
            impl Fields<$name> {$($(
                pub fn $field(&self) -> Field<$type> {
                    // SAFETY: the offset, the type and the bit are those of one field.
                    unsafe { self.field(stringify!($field), std::mem::offset_of!($name, $field), $bit) }
                }
            )?)*}

            #[cfg(test)]
            tests::spell!($name = [$($in_c,)? stringify!($name)][0]);
        )*

        #[cfg(test)]
        pub(super) fn structures(claims: &mut tests::Claims) {
            $(
                claims.structure::<$name>();
                $(claims.field::<$name, $type>(stringify!($field), std::mem::offset_of!($name, $field));)*
                $($(claims.constant(stringify!($bit), $bit as i64);)?)*
            )*
        }
    };
}

/// Declares constants in groups, each with the type of the field or argument that takes them.
macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $type = $value;)*)*

        #[cfg(test)]
        pub(super) fn constants(claims: &mut tests::Claims) {
            $($(claims.constant(stringify!($name), $name as i64);)*)*
        }
    };
}

mod common;
mod compat;
mod context;
mod datatype;
mod device;
mod endpoint;
mod memory;
mod message;
mod request;
mod status;
#[cfg(test)]
mod tests;
mod worker;

pub use self::{
    common::*, compat::*, context::*, datatype::*, device::*, endpoint::*, memory::*, message::*, request::*,
    status::*, worker::*,
};
