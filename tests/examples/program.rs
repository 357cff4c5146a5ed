//! Building, starting and stopping an example.

use std::io::{BufRead, BufReader, Read};
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::{LazyLock, mpsc};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::common::{PATIENCE, connect, wait_until};

/// `cargo test --test examples` builds no example, and would find none or stale ones. After a plain
/// `cargo test` this has nothing to do.
static DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| {
    let this = std::env::current_exe().unwrap();
    let output = this.ancestors().nth(2).expect("tests are in TARGET/PROFILE/deps");
    let profile = output.file_name().and_then(|name| name.to_str()).unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(env!("CARGO_MANIFEST_DIR")).args(["build", "--examples", "--offline"]);
    cargo.args(["--profile", if profile == "debug" { "dev" } else { profile }]);
    cargo.arg("--target-dir").arg(output.parent().unwrap());
    let features = [
        ("async", cfg!(feature = "async")),
        ("hyper", cfg!(feature = "hyper")),
        ("rustls", cfg!(feature = "rustls")),
        ("tokio", cfg!(feature = "tokio")),
    ];
    cargo.args(
        features.iter().filter(|(_, is_on)| *is_on).map(|(name, _)| format!("--features={name}")),
    );
    // Dependencies' build scripts watch some of what cargo sets for a test, and would run again.
    for (name, _) in std::env::vars_os() {
        let prefixes = ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"];
        if prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            cargo.env_remove(name);
        }
    }
    let built = cargo.output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    output.join("examples")
});

/// A process that does not outlive its test.
pub struct Program(Child);

impl Program {
    pub fn spawn(name: &str, args: &[&str]) -> Program {
        let mut command = Command::new(Path::join(&DIRECTORY, name));
        command.args(args).env_remove("RUST_LOG").current_dir(env!("CARGO_MANIFEST_DIR"));
        Program(
            command
                .stdin(Stdio::null())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap(),
        )
    }

    /// Waits for the exit, and returns the output that has not been read.
    pub fn finish(mut self) -> Output {
        fn rest(pipe: Option<impl Read>) -> Vec<u8> {
            let mut bytes = Vec::new();
            pipe.into_iter().for_each(|mut pipe| _ = pipe.read_to_end(&mut bytes).unwrap());
            bytes
        }
        wait_until("the example exits", || self.0.try_wait().unwrap().is_some());
        let status = self.0.wait().unwrap();
        Output { status, stdout: rest(self.0.stdout.take()), stderr: rest(self.0.stderr.take()) }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// An example that has said where it listens.
pub struct Example {
    program: Program,
    pub address: SocketAddr,
}

impl Example {
    /// Starts it with two loops, on a free port.
    pub fn start(name: &str, extra: &[&str]) -> Example {
        let mut program =
            Program::spawn(name, &[&["127.0.0.1:0", "--threads", "2"], extra].concat());
        let (stdout, (found, first_line)) = (program.0.stdout.take().unwrap(), mpsc::channel());
        std::thread::spawn(move || {
            BufReader::new(stdout).lines().for_each(|line| _ = found.send(line))
        });
        let Ok(Ok(line)) = first_line.recv_timeout(PATIENCE) else {
            panic!("{name} did not start: {:?}", program.finish());
        };
        let address = line.strip_prefix("listening on ").and_then(|address| address.parse().ok());
        Example {
            program,
            address: address.unwrap_or_else(|| panic!("{name} began with {line:?}")),
        }
    }

    pub fn connect(&self) -> TcpStream {
        connect(self.address)
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.program.0.id() as i32), signal).unwrap();
    }

    /// Returns its log.
    #[track_caller]
    pub fn assert_exits_cleanly(self) -> String {
        let output = self.program.finish();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && !log.contains("panicked"), "{}: {log}", output.status);
        log.into_owned()
    }
}

#[track_caller]
pub fn assert_receives(mut stream: impl Read, expected: &str) {
    let mut received = vec![0; expected.len()];
    stream.read_exact(&mut received).unwrap();
    assert_eq!(String::from_utf8_lossy(&received), expected);
}

/// All that comes before an orderly end.
#[track_caller]
pub fn rest_of(mut stream: impl Read) -> String {
    let mut rest = String::new();
    stream.read_to_string(&mut rest).unwrap();
    rest
}
