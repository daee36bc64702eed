#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| rucx::formats::key(bytes));
