//! How long a trial runs, how it gives its figures, and the arithmetic on what it saw.

use std::time::{Duration, Instant};

use crate::Result;

/// The environment variable that makes a trial short.
pub const QUICK: &str = "NETLOOP_BENCH_QUICK";

/// The environment variable that has a trial wait for a line of input after each slice but its last.
pub const TAKES_TURNS: &str = "NETLOOP_BENCH_TAKES_TURNS";

/// What ends the line of each slice but the last.
pub const MORE: &str = " and more";

const SLICES: usize = 9;

/// A trial whose slices overrun ends once it has measured for this long.
const ENOUGH: Duration = Duration::from_millis(750);

pub fn is_quick() -> bool {
    std::env::var_os(QUICK).is_some()
}

/// How long a trial measures at a time.
pub fn slice() -> Duration {
    Duration::from_millis(if is_quick() { 2 } else { 15 })
}

/// Gives a trial's last, or only, figure.
pub fn report(figure: f64) -> Result {
    println!("{figure}");
    Ok(())
}

/// Calls `measure` for each slice, with about how long to work. It is also warmed up before each, for
/// the other contenders have run since the last. `figure` is told whether a slice was the last.
fn take_turns<T>(
    mut measure: impl FnMut(Duration) -> Result<T>,
    mut figure: impl FnMut(T, bool) -> Option<f64>,
) -> Result {
    measure(2 * slice())?;
    let mut spent = Duration::ZERO;
    for count in 1.. {
        let (start, measured) = (Instant::now(), measure(slice())?);
        spent += start.elapsed();
        let is_last = count == if is_quick() { 2 } else { SLICES } || spent >= ENOUGH;
        let figure = figure(measured, is_last).map(|it| it.to_string()).unwrap_or_default();
        println!("{figure}{}", if is_last { "" } else { MORE });
        if is_last {
            break;
        }
        if std::env::var_os(TAKES_TURNS).is_some() {
            std::io::stdin().lines().next().ok_or("the run was given up")??;
        }
        measure(slice() / 5)?;
    }
    Ok(())
}

/// Gives a figure for each slice.
pub fn in_slices(measure: impl FnMut(Duration) -> Result<f64>) -> Result {
    take_turns(measure, |figure, _| Some(figure))
}

/// Gives one figure for the samples of all slices: for what is rare, which a median would hide.
pub fn pooled(
    sample: impl FnMut(Duration) -> Result<Vec<f64>>,
    figure: impl Fn(&mut [f64]) -> f64,
) -> Result {
    let mut all = Vec::new();
    take_turns(sample, |samples, is_last| {
        all.extend(samples);
        is_last.then(|| figure(&mut all))
    })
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
    in_slices(|span| time_each(operations, span, &mut step))
}

/// Like [`nanos_each`], over all slices together: for steps that put work off, and do it in lumps.
pub fn mean_nanos_each(operations: usize, mut step: impl FnMut() -> Result) -> Result {
    pooled(
        |span| Ok(vec![time_each(operations, span, &mut step)?]),
        |slices| slices.iter().sum::<f64>() / slices.len() as f64,
    )
}

fn time_each(operations: usize, span: Duration, step: impl FnMut() -> Result) -> Result<f64> {
    let start = Instant::now();
    let steps = repeat(span, step)?;
    Ok(start.elapsed().as_nanos() as f64 / steps / operations as f64)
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

/// Interpolates, so that the median of an even number of samples leans neither way.
pub fn quantile(samples: &mut [f64], share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    let rank = (samples.len() - 1) as f64 * share;
    let (below, above) = (samples[rank as usize], samples[rank.ceil() as usize]);
    if below == above { below } else { below + (above - below) * rank.fract() }
}

/// Returns bounds that hold the true median about nine times in ten, whatever the distribution. With
/// under five samples they are just the range.
pub fn bounds_of_median(samples: &mut [f64]) -> [f64; 2] {
    samples.sort_by(f64::total_cmp);
    let count = samples.len() as f64;
    let outside = ((count - 1.0) / 2.0 - 0.82 * count.sqrt()) as usize;
    [samples[outside], samples[samples.len() - 1 - outside]]
}
