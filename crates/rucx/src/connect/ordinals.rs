//! A set of numbers that mostly arrive in order, and so costs almost nothing however many it holds.

use std::collections::BTreeMap;

/// The runs of the set, each from its first number to its last.
#[derive(Default)]
pub(super) struct Ordinals(BTreeMap<u64, u64>);

impl Ordinals {
    pub fn contains(&self, number: u64) -> bool {
        self.0.range(..=number).next_back().is_some_and(|(_, &last)| number <= last)
    }

    /// Returns whether the number is new.
    pub fn insert(&mut self, number: u64) -> bool {
        if self.contains(number) {
            return false;
        }
        let last = number.checked_add(1).and_then(|next| self.0.remove(&next)).unwrap_or(number);
        match self.0.range_mut(..number).next_back() {
            Some((_, before)) if *before + 1 == number => *before = last,
            _ => _ = self.0.insert(number, last),
        }
        true
    }

    pub fn first_absent(&self) -> u64 {
        self.0.get(&0).map_or(0, |last| last.saturating_add(1))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::Ordinals;

    proptest! {
        #[test]
        fn it_behaves_as_a_set(numbers in prop::collection::vec(0..24u64, 0..64)) {
            let (mut ordinals, mut model) = (Ordinals::default(), BTreeSet::new());
            for number in numbers {
                prop_assert_eq!(ordinals.insert(number), model.insert(number));
                prop_assert_eq!(Some(ordinals.first_absent()), (0..=24).find(|number| !model.contains(number)));
                let runs = model.iter().filter(|&number| !model.contains(&(number + 1))).count();
                prop_assert_eq!(ordinals.0.len(), runs);
            }
        }
    }
}
