//! What every example does around its protocol: arguments, logging, signals and the exit status.

#![allow(dead_code, reason = "each example uses a part")]

use std::collections::HashMap;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use netloop::{Address, EventLoopGroup, GroupBuilder};

const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// `[ADDR] [--threads N]`, and the example's own options.
pub struct Args {
    pub address: Address,
    threads: usize,
    options: HashMap<String, String>,
}

impl Args {
    fn parse(default_port: u16, usage: &str) -> io::Result<Args> {
        let (mut address, mut options) = (None, HashMap::new());
        let mut words = std::env::args_os().skip(1).map(|word| {
            word.into_string().map_err(|word| bad_argument(format!("{word:?} is not UTF-8")))
        });
        while let Some(word) = words.next().transpose()? {
            if !word.starts_with('-') {
                if address.replace(Address::from(&word)).is_some() {
                    return Err(bad_argument(format!(
                        "{word:?} is a second address; usage: {usage}"
                    )));
                }
                continue;
            }
            let (name, value) = word.split_once('=').map_or((&*word, None), |(n, v)| (n, Some(v)));
            if !name.starts_with("--") || !usage.split([' ', '[']).any(|known| known == name) {
                return Err(bad_argument(format!("unknown option {name:?}; usage: {usage}")));
            }
            let value = value.map(String::from).map(Ok).or_else(|| words.next()).transpose()?;
            let value = value.ok_or_else(|| bad_argument(format!("{name} needs a value")))?;
            options.insert(name.to_owned(), value);
        }
        let threads = options.get("--threads").map_or(Ok(0), |text| {
            text.trim()
                .parse()
                .map_err(|_| bad_argument(format!("--threads takes a count, not {text:?}")))
        })?;
        let address = address.unwrap_or_else(|| format!("127.0.0.1:{default_port}").into());
        Ok(Args { address, threads, options })
    }

    pub fn optional(&self, name: &str) -> Option<&str> {
        self.options.get(name).map(String::as_str)
    }

    pub fn required(&self, name: &str) -> io::Result<&str> {
        self.optional(name).ok_or_else(|| bad_argument(format!("{name} is required")))
    }

    pub fn group<S>(&self) -> GroupBuilder<S> {
        EventLoopGroup::builder().threads(self.threads)
    }
}

pub fn bad_argument(cause: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, cause)
}

/// Says where the example listens, and serves until `SIGTERM` or `SIGINT`.
pub fn serve<S>(group: EventLoopGroup<S>, address: &Address) -> io::Result<()> {
    announce(&group, address)?;
    join(group)
}

pub fn announce<S>(group: &EventLoopGroup<S>, address: &Address) -> io::Result<()> {
    group.shutdown_on_signals(DRAIN_TIMEOUT)?;
    writeln!(io::stdout(), "listening on {address}")
}

pub fn join<S>(group: EventLoopGroup<S>) -> io::Result<()> {
    let report = group.join()?;
    log::debug!("stopped: {report:?}");
    Ok(())
}

/// Runs an example, whose own options `extra_usage` shows, and explains its failure in one line.
pub fn main(default_port: u16, extra_usage: &str, run: fn(Args) -> io::Result<()>) -> ExitCode {
    let name = env!("CARGO_CRATE_NAME");
    env_logger::Builder::from_env(
        env_logger::Env::new().default_filter_or(format!("warn,{name}=info")),
    )
    .init();
    let usage = format!("{name} [ADDR] [--threads N] {extra_usage}");
    if std::env::args_os().any(|word| word == "--help" || word == "-h") {
        println!("usage: {}", usage.trim_end());
        return ExitCode::SUCCESS;
    }
    match Args::parse(default_port, usage.trim_end()).and_then(run) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{name}: {error}");
            ExitCode::FAILURE
        }
    }
}
