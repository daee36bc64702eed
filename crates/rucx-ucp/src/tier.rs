//! An exported function tries the simplest shortcut first, then a wider one, and last its full form.

use crate::abi::*;

/// How much one of an exported function's shortcuts takes on.
pub trait Tier {
    /// The most bytes.
    const MOST: usize;
    /// The options that it leaves for the next.
    const LEAVES: u32;
    /// Whether it takes a null buffer, and an active message's header.
    const TAKES_ODDITIES: bool;
}

/// What needs no call and few registers.
pub struct Simplest;

impl Tier for Simplest {
    const MOST: usize = 16;
    const LEAVES: u32 = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    const TAKES_ODDITIES: bool = false;
}

/// Any run of the host's memory.
pub struct Contiguous;

impl Tier for Contiguous {
    const MOST: usize = isize::MAX as usize;
    const LEAVES: u32 = 0;
    const TAKES_ODDITIES: bool = true;
}
