//! Loads below saturation, and their latencies.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::{Link, Load, Run, costs};
use crate::Result;
use crate::measure::{in_slices, micros, quantile};
use crate::process::Server;

/// Connections that send at a steady rate.
struct Paced<'a> {
    run: Run<'a>,
    free: VecDeque<Link>,
}

impl<'a> Paced<'a> {
    fn new(load: Load, server: &'a Server) -> Result<Paced<'a>> {
        let mut run = Run::new(load, server);
        Ok(Paced { free: run.open(load.connections)?.into(), run })
    }

    /// Sends `rate` requests a second. Returns their latencies in microseconds, counted from when
    /// each should have been sent.
    fn send(&mut self, rate: f64, span: Duration) -> Result<Vec<f64>> {
        let Paced { run, free } = self;
        let mut latencies = Vec::with_capacity((rate * span.as_secs_f64()) as usize + 1);
        let (mut busy, gap) = (VecDeque::new(), Duration::from_secs_f64(1.0 / rate));
        let mut due = Instant::now();
        let end = due + span;
        while due < end || !busy.is_empty() {
            if due < end
                && due <= Instant::now()
                && let Some(mut link) = free.pop_front()
            {
                run.begin(&mut link)?;
                busy.push_back((link, due));
                due += gap;
            }
            if let Some((link, due)) = busy.front_mut()
                && link.advance(&mut run.buffer)?
            {
                latencies.push(micros(due.elapsed()));
                free.extend(busy.pop_front().map(|(link, _)| link));
            }
        }
        Ok(latencies)
    }
}

impl Load {
    /// Sends `rate` requests a second, and gives the server's CPU time for each.
    pub fn pace(self, server: &Server, rate: u32) -> Result {
        let mut paced = Paced::new(self, server)?;
        let work = |span| Ok(paced.send(rate.into(), 2 * span)?.len() as f64);
        costs(server, |cost| cost.server_cpu, work)
    }

    /// Gives the median latency at `rate` requests a second.
    pub fn latency(self, server: &Server, rate: u32) -> Result {
        let mut paced = Paced::new(self, server)?;
        in_slices(|span| Ok(quantile(&mut paced.send(rate.into(), 2 * span)?, 0.5)))
    }
}
