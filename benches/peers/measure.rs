//! How long a trial runs, and the arithmetic on what it saw.

use std::time::{Duration, Instant};

use crate::Result;

/// The environment variable that makes a trial short.
pub const QUICK: &str = "NETLOOP_BENCH_QUICK";

/// How long a trial measures. It warms up for a fifth of that first.
pub fn window() -> Duration {
    Duration::from_millis(if std::env::var_os(QUICK).is_some() { 10 } else { 150 })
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

/// Returns the nanoseconds that each of the `operations` in a `step` takes, once warm.
pub fn nanos_each(operations: usize, mut step: impl FnMut() -> Result) -> Result<f64> {
    repeat(window() / 5, &mut step)?;
    let start = Instant::now();
    let steps = repeat(window(), step)?;
    Ok(start.elapsed().as_nanos() as f64 / steps / operations as f64)
}

/// Returns the median of the times that `sample` gives, in microseconds.
pub fn median_micros(mut sample: impl FnMut() -> Result<Duration>) -> Result<f64> {
    let mut samples = Vec::new();
    repeat(window(), || sample().map(|time| samples.push(micros(time))))?;
    Ok(quantile(&mut samples, 0.5))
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
