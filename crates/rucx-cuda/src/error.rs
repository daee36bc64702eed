//! What went wrong, in the driver's own words.

use std::fmt;

/// The result of a call into the driver.
pub type Result<T> = std::result::Result<T, Error>;

/// Why the driver could not do something.
#[derive(Clone, Debug)]
pub enum Error {
    /// There is no usable driver, for the reason given.
    NoDriver(String),
    /// A call failed.
    Call {
        /// The function's name.
        name: &'static str,
        /// The `CUresult` that it returned.
        code: u32,
        /// The driver's description and name of that code.
        text: String,
    },
}

impl Error {
    /// Whether GPU memory or pinned memory ran out.
    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::Call { code: crate::driver::OUT_OF_MEMORY, .. })
    }

    /// Whether an import failed only because an earlier one, of memory that lay at the same address, is still open.
    pub fn is_already_mapped(&self) -> bool {
        matches!(self, Self::Call { code: crate::driver::ALREADY_MAPPED, .. })
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoDriver(why) => write!(
                f,
                "the CUDA driver is missing or unusable: {why}; GPU memory needs NVIDIA's driver, and a \
                 container must be started with access to the GPUs"
            ),
            Self::Call { name, text, .. } => write!(f, "CUDA call {name} failed: {text}"),
        }
    }
}

impl std::error::Error for Error {}
