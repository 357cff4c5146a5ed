//! How long a trial runs, how it gives its figures, and the arithmetic on what it saw.

use std::time::{Duration, Instant};

use crate::Result;

/// The environment variable that makes a trial short.
pub const QUICK: &str = "NETLOOP_BENCH_QUICK";

/// The environment variable that has a trial wait for a line of input after each figure but its last.
pub const TAKES_TURNS: &str = "NETLOOP_BENCH_TAKES_TURNS";

/// What follows each figure but the last, on its line.
pub const MORE: &str = " and more";

const SLICES: usize = 8;

/// How long a trial measures for one figure.
pub fn slice() -> Duration {
    Duration::from_millis(if std::env::var_os(QUICK).is_some() { 2 } else { 15 })
}

/// Gives a trial's only figure.
pub fn report(figure: f64) -> Result {
    println!("{figure}");
    Ok(())
}

/// Gives several figures. `measure` works for about the time that it is given, and is warmed up
/// before each figure, for the other contenders have run since the last.
pub fn in_slices(mut measure: impl FnMut(Duration) -> Result<f64>) -> Result {
    measure(2 * slice())?;
    for _ in 1..if std::env::var_os(QUICK).is_some() { 2 } else { SLICES } {
        println!("{}{MORE}", measure(slice())?);
        if std::env::var_os(TAKES_TURNS).is_some() {
            std::io::stdin().lines().next().ok_or("the run was given up")??;
        }
        measure(slice() / 5)?;
    }
    report(measure(slice())?)
}

/// Calls `step` for `span`, and at least once. Returns how often.
pub fn repeat(span: Duration, mut step: impl FnMut() -> Result) -> Result<f64> {
    let (end, mut count) = (Instant::now() + span, 0.0);
    while count == 0.0 || Instant::now() < end {
        step()?;
        count += 1.0;
    }
    Ok(count)
}

/// Gives the nanoseconds that each of the `operations` in a `step` takes.
pub fn nanos_each(operations: usize, mut step: impl FnMut() -> Result) -> Result {
    in_slices(|span| {
        let start = Instant::now();
        let steps = repeat(span, &mut step)?;
        Ok(start.elapsed().as_nanos() as f64 / steps / operations as f64)
    })
}

/// Gives the median of the times that `sample` returns, in microseconds.
pub fn median_micros(mut sample: impl FnMut() -> Result<Duration>) -> Result {
    in_slices(|span| {
        let mut samples = Vec::new();
        repeat(span, || sample().map(|time| samples.push(micros(time))))?;
        Ok(quantile(&mut samples, 0.5))
    })
}

/// Keeps the core busy, as a handler's own work would.
pub fn work_for(span: Duration) {
    if !span.is_zero() {
        let start = Instant::now();
        while start.elapsed() < span {}
    }
}

pub fn micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

pub fn quantile(samples: &mut [f64], share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[((samples.len() - 1) as f64 * share).round() as usize]
}

/// Returns bounds that hold the true median about nine times in ten, whatever the distribution. With
/// under five samples they are just the range.
pub fn bounds_of_median(samples: &mut [f64]) -> [f64; 2] {
    samples.sort_by(f64::total_cmp);
    let count = samples.len() as f64;
    let outside = ((count - 1.0) / 2.0 - 0.82 * count.sqrt()) as usize;
    [samples[outside], samples[samples.len() - 1 - outside]]
}
