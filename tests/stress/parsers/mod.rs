//! The codecs and the examples' protocols, on damaged input that is split at random.

mod splits;

use self::splits::{Transcript, check_codecs, check_http, check_resp};

/// Checks `sample` with up to three changes, which draw on `tokens`, for each of many seeds.
fn mutate(check: fn(&[u8], u8) -> Transcript, sample: &[u8], tokens: &[&str]) {
    for seed in 0..crate::setting("NETLOOP_PARSER_RUNS").unwrap_or(1500) {
        let (mut rng, mut bytes) = (fastrand::Rng::with_seed(seed), sample.to_vec());
        for _ in 0..rng.u8(..4) {
            let start = rng.usize(..=bytes.len());
            let end = (start + (rng.usize(..64) >> rng.u8(..7))).min(bytes.len());
            let replacement = match rng.u8(..4) {
                0 => Vec::new(),
                1 => vec![rng.u8(..)],
                2 => bytes[start..end].repeat(2),
                _ => rng.choice(tokens).unwrap().as_bytes().to_vec(),
            };
            bytes.splice(start..end, replacement);
        }
        check(&bytes, rng.u8(..));
    }
}

#[test]
fn resp_reads_the_same_however_it_is_split() {
    let sample =
        b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$4\r\na\r\nb\r\n\r\nGET \"a b\" 'c'\r\n*0\r\nPING\n";
    assert_eq!(check_resp(sample, 0), ["SET|k|a\\r\\nb", "GET|a b|c", "PING", "finished"]);
    mutate(
        check_resp,
        sample,
        &["\r\n", "\n", "*", "$", "-1", "0", "\"", "\\", "18446744073709551615"],
    );
}

#[test]
fn http_reads_the_same_however_it_is_split() {
    let sample =
        b"GET /?q HTTP/1.1\r\nHost: a\r\n\r\n\r\nPOST /b HTTP/1.1\r\nHost: a\r\nContent-Length: 3\r\n\r\nabc\
        HEAD /c HTTP/1.0\nConnection: x, keep-alive\n\n";
    assert_eq!(check_http(sample, 0).len(), 4);
    let tokens = ["\r\n", "\n", "\r", " ", ":", "Transfer-Encoding: x\r\n", "18446744073709551616"];
    mutate(check_http, sample, &tokens);
}

#[test]
fn the_codecs_read_the_same_however_they_are_split() {
    let sample = b"\0\0\0\x05one\r\n\x04\0\0\0two\r\r\n\n\x02a longer line than most\r\n";
    mutate(check_codecs, sample, &["\r", "\n", "\r\r\n", "\0", "\0\0\0\0\0\0\0\x09", "\x01"]);
}

#[test]
fn http_skips_a_stray_return_between_requests_even_within_one_read() {
    assert_eq!(check_http(b"\r\r\n", 0), ["finished"]);
    assert_eq!(check_http(b"\r\r\nGET / HTTP/1.0\r\n\r\n", 0).len(), 2);
}
