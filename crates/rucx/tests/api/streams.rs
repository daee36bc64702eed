//! Streams.

use std::io::{Read, Write};

use rucx::ErrorKind;

use crate::rig::*;

#[test]
fn bytes_arrive_in_order_however_they_are_cut() {
    each_pair(|pair| {
        let data = pattern(SIZES.iter().sum(), 1);
        let mut rest = &data[..];
        for &size in SIZES {
            pair.to_b.write(rest.split_off(..size).unwrap().to_vec()).detach().unwrap();
        }
        let mut copy = Vec::<u8>::new();
        for (turn, &size) in SIZES[1..].iter().rev().cycle().enumerate() {
            let mut buffer = vec![0; size.min(data.len() - copy.len()).min(1 << 20)];
            let count = match turn % 2 {
                _ if buffer.is_empty() => break,
                0 => pair.to_a.read_exact(&mut buffer).wait().unwrap().length,
                _ => pair.to_a.read(&mut buffer).wait().unwrap(),
            };
            assert!(count == buffer.len() || (turn % 2 == 1 && count > 0));
            copy.extend(&buffer[..count]);
        }
        assert!(copy == data);
    });
}

#[test]
fn read_takes_what_has_come_and_read_exact_waits_for_the_rest() {
    each_pair(|pair| {
        let mut buffer = [0; 8];
        assert_eq!(pair.to_a.read(&mut buffer).now().unwrap(), None);
        pair.to_b.try_write(b"abc").unwrap();
        assert_eq!(pair.to_a.read(&mut buffer).wait().unwrap(), 3);
        let whole = pair.to_a.read_exact(vec![0; 4]).start();
        pair.to_b.write("de").wait().unwrap();
        pair.catch_up();
        assert!(!whole.is_finished());
        pair.to_b.write("fgh").wait().unwrap();
        assert_eq!(whole.wait().unwrap().buffer, b"defg");
    });
}

#[test]
fn the_stream_ends_cleanly_after_the_peer_closes() {
    each_remote_pair(|pair| {
        pair.to_b.stream().write_all(b"last words").unwrap();
        pair.to_b.close().wait().unwrap();
        pair.to_a.closed().wait().unwrap();
        assert_eq!(kind_of(pair.to_a.read_exact(&mut [0; 11]).wait()), ErrorKind::PeerClosed);
        let mut text = String::new();
        pair.to_a.stream().read_to_string(&mut text).unwrap();
        assert_eq!(text, "last words");
        assert_eq!(pair.to_a.read(&mut [0]).wait().unwrap(), 0);
    });
}

#[test]
fn an_aborted_stream_does_not_look_complete() {
    each_remote_pair(|pair| {
        pair.to_b.abort();
        assert_eq!(kind_of(pair.to_a.read(&mut [0]).wait()), ErrorKind::PeerLost);
    });
}

#[test]
fn the_worker_names_the_endpoint_that_has_bytes() {
    each_pair(|pair| {
        assert_eq!(pair.b().readable().now().unwrap(), None);
        pair.to_b.write("x").detach().unwrap();
        assert_eq!(pair.b().readable().wait().unwrap(), pair.to_a);
        assert_eq!(pair.b().readable().now().unwrap(), None);
        assert_eq!(pair.to_a.read(&mut [0; 2]).wait().unwrap(), 1);
    });
}

#[test]
fn a_slow_reader_holds_the_writer_back() {
    each_transport(|transport| {
        let pair = transport.pair_with(&[("MAX_UNEXPECTED", "1M")]);
        let data = pattern(8 << 20, 5);
        let write = pair.to_b.write(data.clone()).start();
        pair.b().receive_message(0).timeout(SHORT).wait().unwrap_err();
        assert!(!write.is_finished());
        assert!(pair.to_a.read_exact(vec![0; data.len()]).wait().unwrap().buffer == data);
        write.wait().unwrap();
    });
}

#[test]
fn a_finished_stream_ends_behind_its_bytes_and_all_else_goes_on() {
    each_remote_transport(|transport| {
        let pair = transport.cramped_pair();
        pair.to_b.write(pattern(LARGE, 1)).detach().unwrap();
        let finish = pair.to_b.finish().start();
        assert_eq!(kind_of(pair.to_b.write("late").wait()), rucx::ErrorKind::Closed);
        // The stream waits for its reader, and holds no message up.
        pair.catch_up();
        let mut bytes = Vec::new();
        std::io::Read::read_to_end(&mut pair.to_a.stream(), &mut bytes).unwrap();
        assert!(bytes == pattern(LARGE, 1));
        finish.wait().and_then(|()| pair.to_b.finish().wait()).unwrap();
        assert_eq!(kind_of(pair.to_b.try_write(b"late")), rucx::ErrorKind::Closed);
        assert_eq!(kind_of(pair.to_b.write("late").wait()), rucx::ErrorKind::Closed);

        pair.to_a.write("reply").wait().unwrap();
        assert_eq!(pair.to_b.read_exact([0; 5]).wait().unwrap().bytes(), b"reply");
        pair.to_b.close().detach().unwrap();
        pair.to_a.closed().wait().unwrap();
    });
}
