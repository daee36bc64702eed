//! How large each sender's window is. Credit cannot be taken back, so a window is a promise of memory.

pub(super) const FIRST_WINDOW: usize = 256 << 10;
const LARGEST_WINDOW: usize = 16 << 20;
/// The free memory that backs a byte of growth. Keeping what it pays for takes up to four, when every queue has just
/// doubled. The rest is left to the backlog that builds up before the sender is refused, and to matching it.
const BACKING: usize = 16;

/// What a worker's windows have grown by, all together.
pub(super) struct Windows {
    growth: usize,
    most_growth: usize,
}

impl Windows {
    pub fn new(most_growth: usize) -> Self {
        Self { growth: 0, most_growth }
    }

    /// The next size of a window whose sender has used half of it. It doubles if the process has `room` to back that, and
    /// shrinks while there is too little for the windows as they are.
    pub fn resize(&mut self, window: usize, room: impl FnOnce() -> usize) -> usize {
        let step = window.min(LARGEST_WINDOW - window);
        let may_grow = step > 0 && self.growth + step <= self.most_growth;
        if !may_grow && window == FIRST_WINDOW {
            return window;
        }
        let backed = room() / BACKING;
        let resized = if may_grow && self.growth + step <= backed {
            window + step
        } else if self.growth > backed {
            // By less than has been used, since a grant of nothing would say that we are full.
            (window - window / 4).max(FIRST_WINDOW)
        } else {
            window
        };
        self.growth = self.growth + resized - window;
        resized
    }

    pub fn close(&mut self, window: usize) {
        self.growth -= window - FIRST_WINDOW;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn settle(windows: &mut Windows, window: usize, room: usize) -> usize {
        (0..40).fold(window, |window, _| {
            let resized = windows.resize(window, || room);
            assert!(resized > window - window / 2, "the grant would be empty");
            resized
        })
    }

    #[test]
    fn a_window_follows_the_room_down_and_up() {
        let mut windows = Windows::new(64 * MIB);
        let mut window = FIRST_WINDOW;
        for (room, expected) in [(16 * MIB, MIB), (usize::MAX, LARGEST_WINDOW), (0, FIRST_WINDOW)] {
            window = settle(&mut windows, window, room);
            assert_eq!(window, expected);
        }
        let largest = settle(&mut windows, window, usize::MAX);
        let shrunk = settle(&mut windows, largest, 80 * MIB);
        assert!((2 * MIB..=5 * MIB + FIRST_WINDOW).contains(&shrunk));
        assert_eq!(settle(&mut windows, shrunk, usize::MAX), LARGEST_WINDOW);
    }

    #[test]
    fn windows_share_the_room_and_the_limit_until_one_closes() {
        for (most_growth, room) in [(4 * MIB, usize::MAX), (64 * MIB, 64 * MIB)] {
            let mut windows = Windows::new(most_growth);
            let sizes = [(); 3].map(|()| settle(&mut windows, FIRST_WINDOW, room));
            assert_eq!(sizes, [4 * MIB, 2 * FIRST_WINDOW, FIRST_WINDOW]);
            windows.close(sizes[0]);
            assert_eq!(settle(&mut windows, FIRST_WINDOW, room), 4 * MIB);
        }
    }
}
