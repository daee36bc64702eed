//! A link's width and speed. They only rank ports, so an unknown code is never an error.

use std::fmt;

use crate::ffi::ibv_port_attr;

/// A port's active width and speed, as the device codes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Speed {
    width: u8,
    lane: u32,
}

/// Each width's code and its number of lanes.
const WIDTHS: [(u8, u64); 5] = [(1, 1), (2, 4), (4, 8), (8, 12), (16, 2)];
/// Each generation's name and its nominal megabits a second on a lane. Its code is 2 to the power of its index.
const GENERATIONS: [(&str, u64); 9] = [
    ("SDR", 2_500),
    ("DDR", 5_000),
    ("QDR", 10_000),
    ("FDR10", 10_000),
    ("FDR", 14_000),
    ("EDR", 25_000),
    ("HDR", 50_000),
    ("NDR", 100_000),
    ("XDR", 200_000),
];

impl Speed {
    pub(crate) fn new(port: &ibv_port_attr) -> Self {
        let lane = if port.active_speed_ex != 0 { port.active_speed_ex } else { port.active_speed.into() };
        Self { width: port.active_width, lane }
    }

    fn lanes(self) -> Option<u64> {
        WIDTHS.iter().find(|width| width.0 == self.width).map(|width| width.1)
    }

    fn generation(self) -> Option<&'static (&'static str, u64)> {
        GENERATIONS.get(self.lane.trailing_zeros() as usize).filter(|_| self.lane.is_power_of_two())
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
