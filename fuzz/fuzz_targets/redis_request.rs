#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| stowq::fuzz::redis_request(bytes));
