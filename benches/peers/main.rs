//! netloop beside mio, tokio, calloop and raw epoll: `cargo bench --bench peers -- --help`.

#[cfg(target_os = "linux")]
mod client;
#[cfg(target_os = "linux")]
mod fairness;
#[cfg(all(target_os = "linux", feature = "async"))]
mod futures;
#[cfg(target_os = "linux")]
mod harness;
#[cfg(target_os = "linux")]
mod local;
#[cfg(target_os = "linux")]
mod measure;
#[cfg(target_os = "linux")]
mod process;
#[cfg(target_os = "linux")]
mod remote;
#[cfg(target_os = "linux")]
mod rows;
#[cfg(target_os = "linux")]
mod servers;

#[cfg(target_os = "linux")]
type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[cfg(target_os = "linux")]
fn main() -> std::process::ExitCode {
    let Err(error) = harness::main(&rows::all()) else { return std::process::ExitCode::SUCCESS };
    eprintln!("peers: {error}");
    std::process::ExitCode::FAILURE
}

#[cfg(not(target_os = "linux"))]
fn main() {
    eprintln!("peers: this benchmark runs only on Linux, for it needs epoll, /proc and pinning");
}
