//! Loads below saturation, and their latencies.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::{Link, Load, Run, costs};
use crate::Result;
use crate::measure::{YARDSTICK, in_slices, micros, pooled, quantile};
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

/// A quantile of latencies.
#[derive(Clone, Copy)]
pub enum Tail {
    /// Of a whole trial.
    Overall(f64),
    /// Of each slice, whose median leaves out the machine's rare stalls, and any contender's too.
    Usual(f64),
}

/// A tail needs many samples, so its slices are this many times as long.
const TAIL_SLICE: u32 = 5;

impl Load {
    /// Sends `rate` requests a second, and gives the server's CPU time for each.
    pub fn pace(self, server: &Server, rate: u32) -> Result {
        let mut paced = Paced::new(self, server)?;
        let work = |span| Ok(paced.send(rate.into(), 2 * span)?.len() as f64);
        costs(server, |cost| cost.server_cpu, work)
    }

    /// Gives a quantile of the latencies at `rate` requests a second.
    pub fn tail_at_rate(self, server: &Server, rate: f64, tail: Tail) -> Result {
        let mut paced = Paced::new(self, server)?;
        let mut sample = |span| paced.send(rate, TAIL_SLICE * span);
        match tail {
            Tail::Overall(share) => pooled(sample, |all| quantile(all, share)),
            Tail::Usual(share) => in_slices(|span| Ok(quantile(&mut sample(span)?, share))),
        }
    }

    /// The same, at a part of the round's yardstick, which is a [`capacity`](Self::capacity).
    pub fn tail_at_load(self, server: &Server, percent: u32, tail: Tail) -> Result {
        let rate = std::env::var(YARDSTICK).map_err(|_| format!("{YARDSTICK} must give a rate"))?;
        self.tail_at_rate(server, rate.parse::<f64>()? * f64::from(percent) / 100.0, tail)
    }

    /// Gives the most requests a second that a paced client gets through.
    pub fn capacity(self, server: &Server) -> Result {
        const BEYOND_REACH: f64 = 400_000.0;
        let mut paced = Paced::new(self, server)?;
        let rate = |span| {
            let start = Instant::now();
            let count = paced.send(BEYOND_REACH, span / 3)?.len();
            Ok(vec![count as f64 / start.elapsed().as_secs_f64()])
        };
        pooled(rate, |rates| quantile(rates, 0.5))
    }
}
