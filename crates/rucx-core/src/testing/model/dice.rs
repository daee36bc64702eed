//! The source of every choice in a simulation: a fuzzer's bytes while they last, and then a seeded sequence.

pub(crate) struct Dice {
    script: std::vec::IntoIter<u8>,
    state: u64,
}

impl Dice {
    pub fn seeded(seed: u64) -> Self {
        Self { script: Vec::new().into_iter(), state: seed }
    }

    pub fn scripted(script: &[u8]) -> Self {
        Self { script: Vec::from(script).into_iter(), state: 0 }
    }

    pub fn has_script(&self) -> bool {
        self.script.len() > 0
    }

    /// A number that no script can choose. This is SplitMix64.
    pub fn word(&mut self) -> u64 {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.state ^ self.state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, limit: usize) -> usize {
        if !self.has_script() {
            return self.word() as usize % limit;
        }
        let needed = (limit - 1).checked_ilog2().map_or(0, |bits| bits as usize / 8 + 1);
        self.script.by_ref().take(needed).fold(0, |number, byte| number << 8 | usize::from(byte)) % limit
    }

    /// Never true for 0.
    pub fn one_in(&mut self, count: usize) -> bool {
        count > 0 && self.below(count) == count - 1
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// A number in `1..=most`, with every order of magnitude as likely as any other.
    pub fn up_to(&mut self, most: usize) -> usize {
        let bits = self.below(most.ilog2() as usize + 2);
        (1 + self.below(2 << bits)).min(most)
    }
}
