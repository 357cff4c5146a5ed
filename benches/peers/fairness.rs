//! The rows on who waits for whom.

use std::time::Duration;

use crate::Result;
use crate::client::beside::{self, ALONE, Figure, Neighbours};
use crate::client::{Framing, Load, Route, load};
use crate::harness::Case;
use crate::servers::{busy, netloop, tokio};

/// A kind of busy neighbour, and the two servers that work for it.
#[derive(Clone, Copy)]
struct Mix<N, T> {
    row: &'static str,
    name: &'static str,
    neighbours: Neighbours,
    netloop: N,
    tokio: T,
}

impl<N: Fn() -> Result + Copy + 'static, T: Fn() -> Result + Copy + 'static> Mix<N, T> {
    fn case(self, what: &str, unit: &'static str, figure: Figure) -> Case {
        Case::new(self.row, format!("{}, {what}", self.name), unit)
            .client(move |server| self.neighbours.measure(server, figure))
            .server("netloop", self.netloop)
    }

    fn wait(self, percentile: u8, target: Option<f64>) -> Case {
        let figure = Figure::Wait(f64::from(percentile) / 100.0);
        let case = self.case(&format!("p{percentile}"), "µs", figure);
        case.server("tokio", self.tokio).against(&["tokio"], target)
    }

    /// The quiet client's wait, and what its neighbours pay for that.
    fn cases(self, target: impl Into<Option<f64>>) -> [Case; 2] {
        let rate = self.case("their rate", "µs/exchange", Figure::NeighboursTime);
        [self.wait(90, target.into()), rate.server(ALONE, self.netloop).against(&[ALONE], 0.95)]
    }
}

fn mix<N, T>(
    (row, name): (&'static str, &'static str),
    neighbours: Neighbours,
    netloop: N,
    tokio: T,
) -> Mix<N, T> {
    Mix { row, name, neighbours, netloop, tokio }
}

pub fn add(core: &mut Vec<Case>, extra: &mut Vec<Case>) {
    let pipelining = |names, connections, frames, nanos| {
        let load =
            Load { frames, framing: Framing::Lines, piece: 64 << 10, ..load(connections, 16) };
        let work = Duration::from_nanos(nanos);
        let (ours, theirs) = (move || busy::netloop_lines(work), move || busy::tokio_lines(work));
        mix(names, Neighbours::Streams(load), ours, theirs)
    };
    let asking = |bytes| Neighbours::Streams(Load { route: Route::Download, ..load(1, bytes) });

    let usual = pipelining(("beside-pipelining", "2 us"), 4, 16_384, 2000);
    core.extend(usual.cases(100.0));
    core.push(usual.wait(99, None));
    core.extend(pipelining(("beside-pipelining", "0.2 us"), 4, 16_384, 200).cases(None));
    core.extend(pipelining(("beside-pipelining", "50 us"), 4, 512, 50_000).cases(None));
    #[cfg(feature = "async")]
    {
        let work = Duration::from_micros(2);
        let futures = move || crate::servers::futures::lines(work);
        core.extend(
            mix(("beside-pipelining", "2 us, futures"), usual.neighbours, futures, usual.tokio)
                .cases(100.0),
        );
    }
    let names = ("beside-tasks", "2000 of 5 us");
    core.extend(mix(names, asking(1), busy::netloop_tasks, busy::tokio_tasks).cases(3.0));
    #[cfg(feature = "rustls")]
    {
        use crate::servers::tls;
        let names = ("beside-handshakes", "100");
        core.extend(
            mix(names, Neighbours::Hellos(100), tls::netloop, || tls::tokio(64)).cases(30.0),
        );
    }
    let (names, reply) = (("beside-stream", "64 B rows"), asking(busy::REPLY_BYTES));
    core.extend(mix(names, reply, busy::netloop_producer, busy::tokio_producer).cases(2.0));

    let work = Duration::from_micros(200);
    core.push(
        Case::new("skew", "8 busy of 16", "µs/request")
            .client(|server| beside::skewed(server, 8))
            .server("netloop", move || busy::netloop_rebalanced(work))
            .server("tokio", move || tokio::two_workers(work))
            .server("fixed", move || netloop::group_echo(2, work))
            .against(&["tokio"], 0.95)
            .against(&["fixed"], None),
    );

    let other = |name| ("beside-others", name);
    let relayed =
        Neighbours::Streams(Load { route: Route::Relay, piece: 256 << 10, ..load(1, 4 << 20) });
    extra.extend(
        [
            pipelining(other("100 floods"), 100, 1024, 2000).cases(1.0),
            mix(
                other("datagrams"),
                Neighbours::Datagrams(128),
                busy::netloop_datagrams,
                busy::tokio_datagrams,
            )
            .cases(1.0),
            mix(other("timers"), asking(1), busy::netloop_timers, busy::tokio_timers).cases(1.0),
            mix(
                other("fan-out"),
                Neighbours::Audience(1000),
                busy::netloop_audience,
                busy::tokio_audience,
            )
            .cases(1.0),
            mix(other("relay"), relayed, netloop::relay, tokio::relay).cases(1.0),
            mix(other("download"), reply, busy::netloop_download, busy::tokio_download).cases(1.0),
        ]
        .into_iter()
        .flatten(),
    );
}
