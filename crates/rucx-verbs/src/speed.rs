//! A link's width and speed. They only rank ports, so an unknown code is never an error.

use std::fmt;

/// A port's active width and speed, as the device codes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Speed {
    pub(crate) width: u8,
    pub(crate) lane: u32,
}

impl Speed {
    fn lanes(self) -> Option<u64> {
        Some(match self.width {
            1 => 1,
            2 => 4,
            4 => 8,
            8 => 12,
            16 => 2,
            _ => return None,
        })
    }

    /// The generation's name and its nominal megabits a second on each lane.
    fn generation(self) -> Option<(&'static str, u64)> {
        Some(match self.lane {
            1 => ("SDR", 2_500),
            2 => ("DDR", 5_000),
            4 => ("QDR", 10_000),
            8 => ("FDR10", 10_000),
            16 => ("FDR", 14_000),
            32 => ("EDR", 25_000),
            64 => ("HDR", 50_000),
            128 => ("NDR", 100_000),
            256 => ("XDR", 200_000),
            _ => return None,
        })
    }

    /// The link's nominal rate, if both codes are known.
    pub fn megabits(self) -> Option<u64> {
        Some(self.lanes()? * self.generation()?.1)
    }
}

impl fmt::Display for Speed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.lanes() {
            Some(lanes) => write!(f, "{lanes}X ")?,
            None => write!(f, "unknown width code {}, ", self.width)?,
        }
        match self.generation() {
            Some((name, _)) => f.write_str(name),
            None => write!(f, "unknown speed code {}", self.lane),
        }
    }
}
