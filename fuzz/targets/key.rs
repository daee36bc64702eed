#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| rucx_core::testing::formats::key(bytes));
