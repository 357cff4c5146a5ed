//! What the library asks of the kernel and of the allocator, and what it does when the kernel refuses.
//!
//! The calls are seen and failed from outside, by seccomp, so the library holds nothing for these
//! tests. They need Linux 5.8, and no privilege.

#![cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]

// The kqueue model makes calls and allocations of its own.
#[cfg(epoll)]
mod allocations;
#[cfg(epoll)]
mod budgets;
#[path = "../common/mod.rs"]
mod common;
mod datagram_faults;
mod every_call;
#[cfg(epoll)]
mod loop_faults;
mod observer;
mod rig;
mod stream_faults;
#[cfg(epoll)]
mod zero_copy_faults;
