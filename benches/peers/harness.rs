//! Runs the cases and prints the results.
//!
//! A trial is one contender on one case, in a fresh process. In a round, the contenders' trials take
//! turns to measure a short slice each, so that the machine has little time to drift between figures
//! that are compared. Every figure is a cost, so a ratio is the peer's over netloop's, and higher is
//! better. A round's ratio is the median of its slices', and the median of the rounds' is printed.

use std::collections::VecDeque;

use crate::Result;
use crate::measure::{bounds_of_median, quantile};
use crate::process::{self, Server, Trial};

const USAGE: &str = "\
usage: cargo bench --bench peers -- [ROW...] [--tsv] [--quick] [--rounds=N] [--case=TEXT]

  ROW          run only these rows; `core` and `extra` name the two sets
  --tsv        print row, case, ratio, target, bounds and raw figures, with tabs between
  --quick      one short round, which checks the bytes and measures nothing
  --rounds=N   run N rounds, and not 5
  --case=TEXT  run only the cases whose name contains TEXT
  --trial ROW CASE CONTENDER  run one trial and print its figures, as for a profiler";

type Client = Box<dyn Fn(&Server) -> Result>;

struct Contender {
    name: &'static str,
    run: Box<dyn Fn() -> Result>,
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
    takes_turns: bool,
}

/// Each contender's figures in one round.
type Round = Vec<Vec<f64>>;

fn median(figures: impl Iterator<Item = f64>) -> f64 {
    quantile(&mut figures.collect::<Vec<_>>(), 0.5)
}

impl Case {
    pub fn new(row: &'static str, name: impl Into<String>, unit: &'static str) -> Case {
        let (contenders, comparisons) = (Vec::new(), Vec::new());
        Case {
            row,
            name: name.into(),
            unit,
            client: None,
            contenders,
            comparisons,
            takes_turns: true,
        }
    }

    pub fn client(self, client: impl Fn(&Server) -> Result + 'static) -> Case {
        Case { client: Some(Box::new(client)), ..self }
    }

    /// Adds a contender that measures itself.
    pub fn run(mut self, name: &'static str, run: impl Fn() -> Result + 'static) -> Case {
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

    /// Runs each trial to its end before the next: for a case in which one never sleeps.
    pub fn one_by_one(self) -> Case {
        Case { takes_turns: false, ..self }
    }

    fn run_round(&self, number: u64, is_quick: bool) -> Result<Round> {
        let mut figures = vec![Vec::new(); self.contenders.len()];
        let mut trials: VecDeque<_> = (0..figures.len()).map(|index| (index, None)).collect();
        // So that none always follows the same.
        fastrand::Rng::with_seed(number).shuffle(trials.make_contiguous());
        while let Some((index, paused)) = trials.pop_front() {
            let who = self.contenders[index].name;
            let args = ["--trial", self.row, &self.name, who];
            let start = || Trial::start(args, is_quick);
            let trial = paused.map_or_else(start, Trial::resume);
            let paused = trial.and_then(|trial| trial.finish_slice(&mut figures[index]));
            match paused.map_err(|why| format!("{who}: {why}"))? {
                None => {}
                paused if self.takes_turns => trials.push_back((index, paused)),
                paused => trials.push_front((index, paused)),
            }
        }
        eprint!(".");
        Ok(figures)
    }

    fn print(&self, rounds: &[Round], is_tsv: bool) {
        let contenders = || self.contenders.iter().map(|contender| contender.name).enumerate();
        let describe = |(index, name): (usize, &str)| {
            let figure = |round: &Round| median(round[index].iter().copied());
            let figures = &mut Vec::from_iter(rounds.iter().map(figure));
            let [low, median, high] = [0.0, 0.5, 1.0].map(|share| quantile(figures, share));
            let spread = if high > low { 50.0 * (high - low) / median } else { 0.0 };
            let digits = if median < 100.0 { 2 } else { 0 };
            format!("{name} {median:.digits$} ±{spread:.0}%")
        };
        let compare = |(index, name): (usize, &'static str)| {
            let ratio =
                |(theirs, ours): (&f64, &f64)| if theirs == ours { 1.0 } else { theirs / ours };
            let of_round = |round: &Round| median(round[index].iter().zip(&round[0]).map(ratio));
            let ratios = &mut Vec::from_iter(rounds.iter().map(of_round));
            (name, quantile(ratios, 0.5), bounds_of_median(ratios))
        };
        let Case { row, name, unit, .. } = self;
        let raw = Vec::from_iter(contenders().map(describe));
        for (index, &(peers, target)) in self.comparisons.iter().enumerate() {
            let ratios = contenders().filter(|(_, name)| peers.contains(name)).map(compare);
            let least = ratios.reduce(|(a, ratio_a, bounds_a), (b, ratio_b, bounds_b)| {
                let bounds = [0, 1].map(|end| bounds_a[end].min(bounds_b[end]));
                (if ratio_a <= ratio_b { a } else { b }, ratio_a.min(ratio_b), bounds)
            });
            let (peer, ratio, [low, high]) = least.expect("a known peer");
            let goal = target.map_or("-".into(), |target| target.to_string());
            if is_tsv {
                let (peers, raw) = (peers.join("/"), raw.join("\t"));
                println!(
                    "{row}\t{name} vs {peers}\t{ratio:.3}\t{goal}\t{low:.3}\t{high:.3}\t{unit}\t{raw}"
                );
                continue;
            }
            let verdict = match target {
                Some(target) if high < target => "short",
                Some(target) if low < target => "tie",
                _ => "",
            };
            let bounds = format!("{low:.2}-{high:.2}");
            let raw = if index == 0 { format!("{unit}: {}", raw.join(", ")) } else { "".into() };
            println!("{row:18}{name:27}{peer:13}{ratio:7.2}{bounds:>14}{goal:>7} {verdict:6}{raw}");
        }
    }
}

/// Plays the part of a child process: a trial, or a trial's server.
fn play(cases: &[Case], is_server: bool, [row, name, who]: [&str; 3]) -> Result {
    let case = cases.iter().find(|c| c.row == row && c.name == name).ok_or("no such case")?;
    let contender = case.contenders.iter().find(|c| c.name == who).ok_or("no such contender")?;
    process::prepare()?;
    match &case.client {
        Some(client) if !is_server => client(&Server::start(["--serve", row, name, who])?),
        _ => (contender.run)(),
    }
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
            Some(("--rounds", value)) => rounds = value.parse::<std::num::NonZero<u64>>()?.get(),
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
        let columns = "ratio        bounds target       median and spread";
        println!("{:18}{:27}{:15}{columns}", "row", "case", "against");
    }
    let mut failures = 0;
    for (set, case) in cases().filter(|(_, case)| case.name.contains(text)) {
        if rows.is_empty() || rows.contains(&set) || rows.contains(&case.row) {
            eprint!("{} {} ", case.row, case.name);
            let figures: Result<Vec<_>> =
                (0..rounds).map(|number| case.run_round(number, is_quick)).collect();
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
