//! The `kv` example, over RESP.

use std::io::Write;
use std::net::TcpStream;

use crate::program::{Example, assert_receives, rest_of};

fn command(words: &[&str]) -> String {
    let bulks: String = words.iter().map(|word| format!("${}\r\n{word}\r\n", word.len())).collect();
    format!("*{}\r\n{bulks}", words.len())
}

#[track_caller]
fn assert_answers(mut client: &TcpStream, request: &str, reply: &str) {
    client.write_all(request.as_bytes()).unwrap();
    assert_receives(client, reply);
}

/// It leaves the store as it found it.
const DIALOGUE: &[(&[&str], &str)] = &[
    (&["PING"], "+PONG\r\n"),
    (&["ping", "hi"], "$2\r\nhi\r\n"),
    (&["GET", "k"], "$-1\r\n"),
    (&["SET", "k", "a\r\n\0b"], "+OK\r\n"),
    (&["GET", "k"], "$5\r\na\r\n\0b\r\n"),
    (&["INCR", "k"], "-ERR value is not an integer or out of range\r\n"),
    (&["SET", "k", "9223372036854775807"], "+OK\r\n"),
    (&["INCR", "k"], "-ERR increment or decrement would overflow\r\n"),
    (&["INCR", "n"], ":1\r\n"),
    (&["SET", "", ""], "+OK\r\n"),
    (&["GET", ""], "$0\r\n\r\n"),
    (&["GET"], "-ERR wrong number of arguments for 'get' command\r\n"),
    (&["NOPE", "k"], "-ERR unknown command 'NOPE'\r\n"),
    (&["DEL", "k", "n", "", "absent"], ":3\r\n"),
];

#[test]
fn answers_the_same_singly_pipelined_and_byte_by_byte() {
    let kv = Example::start("kv", &[]);
    let mut client = &kv.connect();
    DIALOGUE.iter().for_each(|(words, reply)| assert_answers(client, &command(words), reply));
    let (requests, replies): (String, String) =
        DIALOGUE.iter().map(|(words, reply)| (command(words), *reply)).unzip();
    assert_answers(client, &requests.repeat(20), &replies.repeat(20));
    requests.bytes().for_each(|byte| client.write_all(&[byte]).unwrap());
    assert_receives(client, &replies);
}

#[test]
fn takes_typed_commands() {
    let kv = Example::start("kv", &[]);
    assert_answers(&kv.connect(), "\r\nset k \"a b\"\nGET k\r\n", "+OK\r\n$3\r\na b\r\n");
}

#[test]
fn has_one_keyspace_for_all_loops() {
    let kv = Example::start("kv", &[]);
    (1..=6).for_each(|count| assert_answers(&kv.connect(), "INCR n\r\n", &format!(":{count}\r\n")));
}

#[test]
fn stores_a_large_value() {
    let (kv, value) = (Example::start("kv", &[]), "0123456789".repeat(400_000));
    let requests = command(&["SET", "k", &value]) + &command(&["GET", "k"]);
    assert_answers(&kv.connect(), &requests, &format!("+OK\r\n$4000000\r\n{value}\r\n"));
}

#[test]
fn malformed_or_oversized_input_gets_an_error_and_closes_only_its_connection() {
    let kv = Example::start("kv", &[]);
    let bystander = kv.connect();
    for (request, cause) in [
        ("*x\r\n", "invalid multibulk length"),
        ("*99999999999\r\n", "invalid multibulk length"),
        ("*1\r\n:1\r\n", "expected '$'"),
        ("*1\r\n$-5\r\n", "invalid bulk length"),
        ("*1\r\n$18446744073709551615\r\n", "invalid bulk length"),
        ("*1\r\n$1\r\nlong\r\n", "expected CRLF after a bulk string"),
        ("GET \"open\r\n", "unbalanced quotes in request"),
        (&"x".repeat(100_000), "too big inline request"),
    ] {
        let mut client = kv.connect();
        client.write_all(format!("PING\r\n{request}").as_bytes()).unwrap();
        assert_eq!(rest_of(client), format!("+PONG\r\n-ERR Protocol error: {cause}\r\n"));
        assert_answers(&bystander, "PING\r\n", "+PONG\r\n");
    }
}

#[test]
fn numbers_and_null_arrays_are_taken_as_redis_takes_them() {
    let server = Example::start("kv", &[]);
    let mut client = server.connect();
    client.write_all(b"*-1\r\nSET n -5\r\nINCR n\r\n").unwrap();
    assert_receives(&client, "+OK\r\n:-4\r\n");
    for text in ["+5", "007", "-0", "' 5'"] {
        write!(client, "SET n {text}\r\nINCR n\r\n").unwrap();
        assert_receives(&client, "+OK\r\n-ERR value is not an integer or out of range\r\n");
    }
}
