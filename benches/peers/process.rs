//! Child processes, their cores, their CPU time and their memory.

use std::io::{BufRead, BufReader, Lines, Write};
use std::net::TcpListener;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, fs, thread};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::{prctl, signal::Signal};
use nix::unistd::{Pid, alarm};

use crate::Result;
use crate::measure::{MORE, QUICK, TAKES_TURNS};

/// The environment variable that tells a relay where to connect.
pub const UPSTREAM: &str = "NETLOOP_BENCH_UPSTREAM";

/// A child that hangs is ended after this. It lives through the other contenders' turns too.
const CHILD_LIMIT_SECS: u32 = 120;

/// The cores that the process had before anything was pinned.
static CORES: LazyLock<Vec<usize>> = LazyLock::new(|| {
    let allowed = sched_getaffinity(Pid::this()).expect("a process can read its own affinity");
    (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true)).collect()
});

/// Returns a command that runs this program again.
fn again(args: [&str; 4]) -> Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args(args);
    Ok(command)
}

/// Gives a child all the descriptors it may have, and sees that it cannot be left behind.
pub fn prepare() -> Result {
    LazyLock::force(&CORES);
    alarm::set(CHILD_LIMIT_SECS);
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most, most)?)
}

/// Returns the one path that a server may create. It is removed when the server ends.
pub fn scratch_path(server_id: u32) -> std::path::PathBuf {
    env::temp_dir().join(format!("netloop-bench-{server_id}"))
}

#[derive(Clone, Copy)]
pub enum Side {
    Server,
    /// Clients share the cores that the server does not have.
    Client(usize),
    /// The server's core and the first client's.
    Both,
}

impl Side {
    /// Pins the calling thread. A loop must be running by now, for netloop does not spin in a
    /// process that it finds on one core.
    pub fn pin(self) -> Result {
        self.pin_thread(0)
    }

    fn pin_thread(self, id: i32) -> Result {
        let (last, mut set) = (CORES.len() - 1, CpuSet::new());
        match self {
            Side::Server => set.set(CORES[last])?,
            Side::Client(index) => set.set(CORES[index % last.max(1)])?,
            Side::Both => set.set(CORES[0]).and(set.set(CORES[last]))?,
        }
        Ok(sched_setaffinity(Pid::from_raw(id), &set)?)
    }
}

/// A trial, as the harness sees it. It ends with its last figure, or when this is dropped.
pub struct Trial {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Trial {
    pub fn start(args: [&str; 4], is_quick: bool) -> Result<Trial> {
        let mut command = again(args)?;
        command.env(TAKES_TURNS, "1").envs(is_quick.then_some((QUICK, "1")));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let lines = BufReader::new(child.stdout.take().ok_or("no pipe")?).lines();
        Ok(Trial { child, lines })
    }

    /// Has it measure its next slice.
    pub fn resume(mut self) -> Result<Trial> {
        self.child.stdin.as_mut().ok_or("no pipe")?.write_all(b"\n")?;
        Ok(self)
    }

    /// Waits for its slice to end, and adds any figure to `figures`. Returns itself if it has more.
    pub fn finish_slice(mut self, figures: &mut Vec<f64>) -> Result<Option<Trial>> {
        let line = self.lines.next().transpose()?.unwrap_or_default();
        if let Some(figure) = line.strip_suffix(MORE) {
            figures.extend((!figure.is_empty()).then(|| figure.parse::<f64>()).transpose()?);
            return Ok(Some(self));
        }
        match self.child.wait()? {
            status if status.success() => figures.push(line.parse()?),
            status => return Err(status.to_string().into()),
        }
        Ok(None)
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        // This closes its input first.
        _ = self.child.wait();
    }
}

/// A server in a process of its own, as its client sees it.
pub struct Server {
    child: Child,
    pub contender: String,
    pub address: String,
    pub upstream: TcpListener,
}

impl Server {
    /// Waits until the server has printed its address, and then pins it and the caller apart.
    pub fn start(args: [&str; 4]) -> Result<Server> {
        let upstream = TcpListener::bind("127.0.0.1:0")?;
        let mut command = again(args)?;
        command.env(UPSTREAM, upstream.local_addr()?.to_string()).stdout(Stdio::piped());
        let (contender, address) = (args[3].to_owned(), String::new());
        let mut server = Server { child: command.spawn()?, contender, address, upstream };
        let output = server.child.stdout.as_mut().ok_or("no pipe")?;
        server.address = BufReader::new(output).lines().next().ok_or("no server started")??;
        server.pin(Side::Server)?;
        Side::Client(0).pin()?;
        Ok(server)
    }

    /// Pins all of its threads, and so those that they start.
    pub fn pin(&self, side: Side) -> Result {
        for thread in fs::read_dir(format!("/proc/{}/task", self.child.id()))? {
            side.pin_thread(thread?.file_name().to_string_lossy().parse()?)?;
        }
        Ok(())
    }

    /// Returns the CPU time that it has used, in all its threads.
    pub fn cpu(&self) -> Result<Duration> {
        // The clock of a running thread lags by up to a tick, so let the server fall asleep.
        thread::sleep(Duration::from_millis(2));
        let clock = nix::time::clock_getcpuclockid(Pid::from_raw(self.child.id().try_into()?))?;
        Ok(clock.now()?.into())
    }

    /// Returns its resident heap and stacks, in bytes.
    pub fn memory(&self) -> Result<f64> {
        let summary = fs::read_to_string(format!("/proc/{}/smaps_rollup", self.child.id()))?;
        let mut words = summary.split_whitespace().skip_while(|&word| word != "Anonymous:");
        Ok(words.nth(1).ok_or("no memory figure")?.parse::<f64>()? * 1024.0)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        _ = fs::remove_file(scratch_path(self.child.id()));
    }
}
