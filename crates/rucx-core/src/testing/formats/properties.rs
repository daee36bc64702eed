//! The checks, on random bytes and on sound ones with random damage.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use super::samples::{self, OPEN, REQUEST, answer, hello, hex};
use crate::{Address, RemoteKey};

/// Some of the bytes changed, the end cut off or more added.
fn damaged(sound: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    let changes = vec((any::<Index>(), prop_oneof![any::<u8>(), 0..8_u8, Just(0xff)]), 0..4);
    (changes, proptest::option::weighted(0.2, any::<Index>()), vec(any::<u8>(), 0..8)).prop_map(
        move |(changes, cut, more)| {
            let mut bytes = sound.clone();
            changes.into_iter().for_each(|(index, byte)| bytes[index.index(sound.len())] = byte);
            cut.into_iter().for_each(|cut| bytes.truncate(cut.index(sound.len())));
            bytes.extend(more.get(4..).unwrap_or_default());
            bytes
        },
    )
}

fn any_form_of(whole: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    let text = whole.iter().flat_map(|byte| format!("{byte:02x}").into_bytes()).collect();
    let contents = whole[8..whole.len() - 4].to_vec();
    prop_oneof![vec(any::<u8>(), 0..100), damaged(whole), damaged(contents), damaged(text)]
}

fn conversation(choices: u8, records: [Vec<u8>; 2]) -> impl Strategy<Value = Vec<u8>> {
    let records = records.map(|record| [vec![record.len() as u8], record].concat()).concat();
    damaged([vec![choices], records, hex("00  00 0a0000 0700000000000000 6869  4a 000000")].concat())
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_bytes_are_an_address_or_a_clear_error(bytes in any_form_of(samples::address())) {
        super::address(&bytes);
    }

    #[test]
    fn any_bytes_are_a_key_or_a_clear_error(bytes in any_form_of(samples::key())) {
        super::key(&bytes);
    }

    #[test]
    fn a_damaged_address_or_key_is_never_taken_for_another(address in damaged(samples::address()), key in damaged(samples::key())) {
        prop_assert_eq!(Address::from_bytes(&address).is_ok(), address.starts_with(&samples::address()));
        prop_assert_eq!(RemoteKey::from_bytes(&key).is_ok(), key.starts_with(&samples::key()));
    }

    #[test]
    fn a_worker_survives_any_handshake_and_hangs_up(bytes in prop_oneof![
        vec(any::<u8>(), 0..100),
        conversation(8, [hello(OPEN), answer(1)]),
        conversation(1, [hello(REQUEST), answer(1)]),
        conversation(10, [answer(5), [&answer(2)[..21], &[8]].concat()]),
    ]) {
        super::handshake(&bytes);
    }
}
