//! Both queues, against lists that are searched from the front.

use slotmap::KeyData;

use super::{Posted, Receive, Selector, Unexpected, Unreceived};
use crate::buffer::{Buffer, EndpointId, Pool, Token};
use crate::proto::Payload;
use crate::testing::model::Dice;

fn any_sender(dice: &mut Dice) -> EndpointId {
    KeyData::from_ffi(dice.below(3) as u64).into()
}

/// There are more classes of these than either queue keeps chains for.
fn any_selector(dice: &mut Dice) -> Selector {
    let mask = if dice.one_in(3) { u64::MAX } else { dice.below(64) as u64 };
    Selector { tag: dice.below(16) as u64, mask, from: dice.one_in(3).then(|| any_sender(dice)) }
}

fn matches(selector: Selector, tag: u64, from: EndpointId) -> bool {
    selector.tag & selector.mask == tag & selector.mask && [None, Some(from)].contains(&selector.from)
}

#[test]
fn a_message_takes_the_oldest_receive_that_matches() {
    for seed in 0..100 {
        let (mut dice, mut posted) = (Dice::seeded(seed), Posted::default());
        let (mut list, mut taken) = (Vec::<(u64, Selector)>::new(), Vec::<Receive>::new());
        for _ in 0..400 {
            let (tag, from) = (dice.below(16) as u64, any_sender(&mut dice));
            match dice.below(40) {
                0..22 => {
                    let (sequence, selector) = (posted.next_sequence(), any_selector(&mut dice));
                    posted.push(Receive {
                        selector,
                        buffer: Buffer::empty(),
                        token: Token(sequence),
                        sequence,
                    });
                    list.push((sequence, selector));
                }
                22..24 if !list.is_empty() => {
                    let (sequence, _) = list.remove(dice.below(list.len()));
                    assert!(posted.cancel(Token(sequence)) && !posted.cancel(Token(sequence)));
                }
                24..26 if !taken.is_empty() => {
                    let receive = taken.swap_remove(dice.below(taken.len()));
                    list.insert(
                        list.partition_point(|&(sequence, _)| sequence < receive.sequence),
                        (receive.sequence, receive.selector),
                    );
                    posted.restore(receive);
                }
                26 if dice.one_in(4) => {
                    let expected = list
                        .extract_if(.., |(_, selector)| selector.from == Some(from))
                        .map(|(sequence, _)| sequence);
                    assert!(
                        posted.take_all_from(from).iter().map(|receive| receive.sequence).eq(expected),
                        "seed {seed}"
                    );
                }
                _ => {
                    let expected = list.iter().position(|&(_, selector)| matches(selector, tag, from));
                    let receive = posted.take(tag, from);
                    assert_eq!(
                        receive.as_ref().map(|receive| receive.sequence),
                        expected.map(|index| list.remove(index).0),
                        "seed {seed}"
                    );
                    taken.extend(receive);
                }
            }
            assert_eq!(posted.len(), list.len());
        }
    }
}

#[test]
fn a_receive_takes_the_oldest_message_that_matches() {
    for seed in 0..100 {
        let (mut dice, mut unexpected, mut list) = (Dice::seeded(seed), Unexpected::default(), Vec::new());
        // A message's length is its name.
        for name in 0..400 {
            match dice.below(40) {
                0..20 => {
                    let (tag, from) = (dice.below(16) as u64, any_sender(&mut dice));
                    unexpected.push(Unreceived {
                        arrived_at: 0,
                        tag,
                        from,
                        payload: Payload::Here(Pool::default().take(name).unwrap()),
                    });
                    list.push((name, tag, from));
                }
                20 => {
                    unexpected.retain(|message| message.len() % 5 != 0);
                    list.retain(|(name, ..)| name % 5 != 0);
                }
                _ => {
                    let selector = any_selector(&mut dice);
                    let expected = list.iter().position(|&(_, tag, from)| matches(selector, tag, from));
                    let found = unexpected.find(selector).and_then(|position| unexpected.remove(position));
                    assert_eq!(
                        found.map(|message| message.len()),
                        expected.map(|index| list.remove(index).0),
                        "seed {seed}"
                    );
                }
            }
            assert_eq!(unexpected.len(), list.len());
        }
    }
}
