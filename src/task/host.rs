//! A loop as its futures see it: without the type of its state, which a library's future cannot know.

use std::any::Any;
use std::io;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use super::datagrams::DatagramHost;
use super::executor::Executor;
use super::shared::Shared;
use crate::channel::ChannelOptions;
use crate::channel::pull::{AnyPipeline, PulledChannels};
use crate::error::Error;
use crate::event_loop::{
    Admission, Context, OffloadId, Origin, SignalWatch, Slice, TimerId, WatchId,
};
use crate::promise::Resolver;
use crate::sys::signal::Signal;
use crate::wire::Address;

pub(super) type AnyValue = Box<dyn Any + Send>;

pub(super) trait Host: Any + PulledChannels + DatagramHost {
    fn now(&self) -> Instant;

    fn must_yield(&self, slice: &mut Slice) -> bool;

    fn begin_slice(&self) -> Slice;

    fn report_panic(&mut self, origin: Origin, panic: Error);

    fn wake_at(&mut self, deadline: Instant, waker: Waker) -> TimerId;

    fn cancel_timer(&mut self, timer: TimerId);

    fn offload(
        &mut self,
        job: Box<dyn FnOnce() -> AnyValue + Send>,
        result: Resolver<AnyValue>,
    ) -> io::Result<OffloadId>;

    fn orphan_job(&mut self, job: OffloadId);

    fn watch_signal(
        &mut self,
        signal: Signal,
        on_signal: Box<dyn Fn()>,
    ) -> io::Result<WatchId<SignalWatch>>;

    fn unwatch_signal(&mut self, watch: WatchId<SignalWatch>);

    fn connect(
        &mut self,
        address: Address,
        options: &ChannelOptions,
        pipeline: AnyPipeline,
    ) -> io::Result<Arc<Shared>>;
}

impl<S> Host for Context<S> {
    fn now(&self) -> Instant {
        self.now()
    }

    fn must_yield(&self, slice: &mut Slice) -> bool {
        self.must_yield(slice)
    }

    fn begin_slice(&self) -> Slice {
        self.begin_slice_of_lane()
    }

    fn report_panic(&mut self, origin: Origin, panic: Error) {
        self.report_panic(&format_args!("the future from {origin}"), panic);
    }

    fn wake_at(&mut self, deadline: Instant, waker: Waker) -> TimerId {
        self.schedule_at(deadline, |cx, state| {
            Executor::of(cx).wake_now(cx, state, || waker.wake())
        })
    }

    fn cancel_timer(&mut self, timer: TimerId) {
        self.cancel_timer(timer);
    }

    fn offload(
        &mut self,
        job: Box<dyn FnOnce() -> AnyValue + Send>,
        resolver: Resolver<AnyValue>,
    ) -> io::Result<OffloadId> {
        self.offload_as(Admission::Bounded, job, |_, _, result| resolver.resolve(result))
    }

    fn orphan_job(&mut self, job: OffloadId) {
        self.orphan_job(job);
    }

    fn watch_signal(
        &mut self,
        signal: Signal,
        on_signal: Box<dyn Fn()>,
    ) -> io::Result<WatchId<SignalWatch>> {
        self.watch_signal(signal, move |_, _| on_signal())
    }

    fn unwatch_signal(&mut self, watch: WatchId<SignalWatch>) {
        _ = self.close_watch(watch);
    }

    fn connect(
        &mut self,
        address: Address,
        options: &ChannelOptions,
        pipeline: AnyPipeline,
    ) -> io::Result<Arc<Shared>> {
        super::session::connect(self, address, options, pipeline)
    }
}
