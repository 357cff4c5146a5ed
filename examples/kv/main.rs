//! A key-value server that speaks enough of the Redis protocol for `redis-cli -p 7003`: `PING`, `GET`,
//! `SET`, `DEL` and `INCR`, pipelined, with one keyspace for all loops.

mod resp;
#[path = "../support/mod.rs"]
mod support;

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};

use netloop::{Bytes, Channel, Handler, Server};
use resp::{Reply, Request, Resp};

/// Every loop's state is a reference to the same map. The lock is held for one lookup at a time.
type Store = Arc<Mutex<HashMap<Box<[u8]>, Bytes>>>;

struct Session;

impl Handler<Store> for Session {
    type Codec = Resp;

    fn on_read(
        &mut self,
        ch: &mut Channel<Reply, Store>,
        store: &mut Store,
        request: Request,
    ) -> io::Result<()> {
        ch.write(&run(store, request).unwrap_or_else(Reply::Error))
    }

    fn on_error(&mut self, ch: &mut Channel<Reply, Store>, _: &mut Store, error: &io::Error) {
        _ = ch.write(&Reply::Error(error.to_string()));
    }
}

fn run(store: &Store, mut words: Request) -> Result<Reply, String> {
    let name = words.next().unwrap_or_default();
    let is = |command: &str| name.eq_ignore_ascii_case(command.as_bytes());
    let mut map = store.lock().map_err(|error| error.to_string())?;
    let (count, mut rest) = (words.len(), words.clone());
    let (first, second) = (rest.next().unwrap_or_default(), rest.next().unwrap_or_default());
    let mut set = |value: &[u8]| match map.get_mut(first) {
        Some(slot) => *slot = Bytes::copy_from_slice(value),
        None => _ = map.insert(first.into(), Bytes::copy_from_slice(value)),
    };
    Ok(match count {
        2 if is("SET") => {
            set(second);
            Reply::Status("OK")
        }
        1 if is("GET") => Reply::Bulk(map.get(first).cloned()),
        0 if is("PING") => Reply::Status("PONG"),
        1 if is("PING") => Reply::Bulk(Some(Bytes::copy_from_slice(first))),
        1.. if is("DEL") => Reply::Integer(words.filter_map(|key| map.remove(key)).count() as i64),
        1 if is("INCR") => {
            let old = map.get(first).map_or(Some(0), |value| resp::integer(value));
            let old: i64 = old.ok_or("value is not an integer or out of range")?;
            let new = old.checked_add(1).ok_or("increment or decrement would overflow")?;
            map.insert(first.into(), new.to_string().into());
            Reply::Integer(new)
        }
        _ if ["SET", "GET", "PING", "DEL", "INCR"].into_iter().any(is) => {
            let name = String::from_utf8_lossy(name).to_lowercase();
            return Err(format!("wrong number of arguments for '{name}' command"));
        }
        _ => {
            return Err(format!(
                "unknown command '{}'",
                name[..name.len().min(128)].escape_ascii()
            ));
        }
    })
}

fn main() -> std::process::ExitCode {
    support::main(7003, "", |args| {
        let store = Store::default();
        let group = args.group().build_with(move |_| Arc::clone(&store))?;
        let listener =
            Server::new(&group).bind(args.address, |_| (Resp::default(), Session)).wait()?;
        support::serve(group, listener.local_address())
    })
}
