//! The first byte chooses the splits, and the rest is the input.

#![no_main]

#[allow(dead_code, reason = "each target uses one check")]
#[path = "../../tests/stress/parsers/splits.rs"]
mod splits;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let [seed, bytes @ ..] = data {
        splits::check_codecs(bytes, *seed);
    }
});
