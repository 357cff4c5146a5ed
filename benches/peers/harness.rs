//! Runs the cases and prints the results.
//!
//! A trial is one contender on one case, in a fresh process. Every figure is a cost, so a ratio is
//! the peer's figure over netloop's, and higher is better. It is taken within each round, where the
//! machine has had the least time to drift, and the median of those is printed.

use std::process::Stdio;

use crate::Result;
use crate::measure::{QUICK, quantile};
use crate::process::{self, Server};

const USAGE: &str = "\
usage: cargo bench --bench peers -- [ROW...] [--tsv] [--quick] [--rounds=N] [--case=TEXT]

  ROW          run only these rows; `core` and `extra` name the two sets
  --tsv        print row, case, ratio, target and the raw figures, with tabs between
  --quick      one short round, which checks the bytes and measures nothing
  --rounds=N   run N rounds, and not 5
  --case=TEXT  run only the cases whose name contains TEXT
  --trial ROW CASE CONTENDER  run one trial and print its figure, as for a profiler";

type Client = Box<dyn Fn(&Server) -> Result<f64>>;

struct Contender {
    name: &'static str,
    run: Box<dyn Fn() -> Result<f64>>,
}

/// One piece of work and those who do it, of whom the first is netloop.
pub struct Case {
    row: &'static str,
    name: String,
    unit: &'static str,
    /// With a client, the contenders are servers.
    client: Option<Client>,
    contenders: Vec<Contender>,
    /// The peers of whom the best counts, and the ratio to reach, if any.
    comparisons: Vec<(&'static [&'static str], Option<f64>)>,
}

impl Case {
    pub fn new(row: &'static str, name: impl Into<String>, unit: &'static str) -> Case {
        Case { row, name: name.into(), unit, client: None, contenders: vec![], comparisons: vec![] }
    }

    pub fn client(self, client: impl Fn(&Server) -> Result<f64> + 'static) -> Case {
        Case { client: Some(Box::new(client)), ..self }
    }

    /// Adds a contender that measures itself.
    pub fn run(mut self, name: &'static str, run: impl Fn() -> Result<f64> + 'static) -> Case {
        self.contenders.push(Contender { name, run: Box::new(run) });
        self
    }

    /// Adds a contender that the client measures.
    pub fn server(self, name: &'static str, serve: impl Fn() -> Result + 'static) -> Case {
        self.run(name, move || serve().and(Err("the server stopped".into())))
    }

    pub fn against(mut self, peers: &'static [&str], target: impl Into<Option<f64>>) -> Case {
        self.comparisons.push((peers, target.into()));
        self
    }

    /// Returns each contender's figures, one for each round.
    fn measure(&self, rounds: usize, is_quick: bool) -> Result<Vec<Vec<f64>>> {
        let mut figures = vec![Vec::new(); self.contenders.len()];
        for round in 0..rounds {
            for turn in 0..self.contenders.len() {
                // Each round starts with another contender, so that none always follows the same.
                let index = (round + turn) % self.contenders.len();
                let name = self.contenders[index].name;
                let mut trial = process::again(["--trial", self.row, &self.name, name])?;
                let output = trial
                    .envs(is_quick.then_some((QUICK, "1")))
                    .stderr(Stdio::inherit())
                    .output()?;
                let figure = String::from_utf8(output.stdout)?.trim().parse();
                figures[index].push(figure.map_err(|_| format!("{name}: {}", output.status))?);
            }
            eprint!(".");
        }
        Ok(figures)
    }

    fn print(&self, figures: &[Vec<f64>], is_tsv: bool) {
        let contenders = || self.contenders.iter().map(|contender| contender.name).zip(figures);
        let describe = |(name, figures): (&str, &Vec<f64>)| {
            let [low, median, high] = [0.0, 0.5, 1.0].map(|q| quantile(&mut figures.clone(), q));
            let spread = if high > low { 50.0 * (high - low) / median } else { 0.0 };
            let digits = if median < 100.0 { 2 } else { 0 };
            format!("{name} {median:.digits$} ±{spread:.0}%")
        };
        let ratio_of = |theirs: &[f64]| {
            let ratio =
                |(theirs, ours): (&f64, &f64)| if theirs == ours { 1.0 } else { theirs / ours };
            quantile(&mut theirs.iter().zip(&figures[0]).map(ratio).collect::<Vec<_>>(), 0.5)
        };
        let (Case { row, name, unit, .. }, raw) =
            (self, Vec::from_iter(contenders().map(describe)));
        for (index, &(peers, target)) in self.comparisons.iter().enumerate() {
            let named = contenders().filter(|(name, _)| peers.contains(name));
            let ratios = named.map(|(name, figures)| (name, ratio_of(figures)));
            let (peer, ratio) = ratios.min_by(|a, b| a.1.total_cmp(&b.1)).expect("a known peer");
            let goal = target.map_or("-".into(), |target| target.to_string());
            if is_tsv {
                let peers = peers.join("/");
                println!(
                    "{row}\t{name} vs {peers}\t{ratio:.3}\t{goal}\t{unit}\t{}",
                    raw.join("\t")
                );
            } else {
                let verdict =
                    if target.is_some_and(|target| ratio < target) { "short" } else { "" };
                let raw =
                    if index == 0 { format!("{unit}: {}", raw.join(", ")) } else { "".into() };
                println!("{row:15}{name:27}{peer:13}{ratio:7.2}{goal:>7} {verdict:6}{raw}");
            }
        }
    }
}

/// Plays the part of a child process: a trial, or a trial's server.
fn play(cases: &[Case], is_server: bool, [row, name, who]: [&str; 3]) -> Result {
    let case = cases.iter().find(|c| c.row == row && c.name == name).ok_or("no such case")?;
    let contender = case.contenders.iter().find(|c| c.name == who).ok_or("no such contender")?;
    process::prepare()?;
    let figure = match &case.client {
        Some(client) if !is_server => client(&Server::start(["--serve", row, name, who])?)?,
        _ => (contender.run)()?,
    };
    println!("{figure}");
    Ok(())
}

/// Does what the command line says, with the core cases and the extra ones.
pub fn main([core, extra]: &[Vec<Case>; 2]) -> Result {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    if let [part @ ("--trial" | "--serve"), row, name, who, ..] = args[..] {
        let cases = if core.iter().any(|case| case.row == row) { core } else { extra };
        return play(cases, part == "--serve", [row, name, who]);
    }
    let sets = [("core", core), ("extra", extra)];
    let cases = || sets.iter().flat_map(|&(set, cases)| cases.iter().map(move |case| (set, case)));
    let (is_tsv, is_quick) = (args.contains(&"--tsv"), args.contains(&"--quick"));
    let (mut rows, mut rounds, mut text) = (Vec::new(), if is_quick { 1 } else { 5 }, "");
    for &arg in &args {
        match arg.split_once('=') {
            Some(("--case", value)) => text = value,
            Some(("--rounds", value)) => rounds = value.parse::<std::num::NonZero<usize>>()?.get(),
            _ if ["--bench", "--tsv", "--quick"].contains(&arg) => {}
            _ if cases().any(|(set, case)| set == arg || case.row == arg) => rows.push(arg),
            _ => {
                let mut known: Vec<_> = cases().map(|(_, case)| case.row).collect();
                known.dedup();
                eprintln!("{USAGE}\n\nrows: {}", known.join(" "));
                return if arg == "--help" { Ok(()) } else { Err(format!("no {arg:?}").into()) };
            }
        }
    }
    if args.is_empty() {
        // This is `cargo test --all-targets`: `cargo bench` always passes `--bench`.
        eprintln!("{USAGE}");
        return Ok(());
    }
    if !is_tsv {
        println!("{:15}{:27}{:13}  ratio target       median and spread", "row", "case", "against");
    }
    let mut failures = 0;
    for (set, case) in cases().filter(|(_, case)| case.name.contains(text)) {
        if rows.is_empty() || rows.contains(&set) || rows.contains(&case.row) {
            eprint!("{} {} ", case.row, case.name);
            let figures = case.measure(rounds, is_quick);
            let is_terminal = std::io::IsTerminal::is_terminal(&std::io::stderr());
            eprint!("{}", if is_terminal { "\r\x1b[K" } else { "\n" });
            match figures {
                Ok(figures) => case.print(&figures, is_tsv),
                Err(error) => {
                    eprintln!("FAILED {} {}: {error}", case.row, case.name);
                    failures += 1;
                }
            }
        }
    }
    if failures == 0 { Ok(()) } else { Err(format!("{failures} cases failed").into()) }
}
