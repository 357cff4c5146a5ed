//! Cores, priorities, and the order of memory between cores.

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{Ordering, compiler_fence, fence};

/// A full fence, for the place just after an atomic read-modify-write. On x86 that operation is a
/// full fence already.
#[inline]
pub(crate) fn fence_after_update() {
    match cfg!(any(target_arch = "x86", target_arch = "x86_64")) {
        true => compiler_fence(Ordering::SeqCst),
        false => fence(Ordering::SeqCst),
    }
}

/// How many cores the process may use, by its affinity and its quota.
pub(crate) fn usable_cores() -> usize {
    static CORES: OnceLock<usize> = OnceLock::new();
    *CORES.get_or_init(|| {
        with_process_affinity(|| std::thread::available_parallelism().map_or(1, usize::from))
    })
}

/// `available_parallelism` reads the calling thread's mask, and that thread may be pinned. The
/// main thread's stands for the process.
#[cfg(target_os = "linux")]
fn with_process_affinity(count: impl Fn() -> usize) -> usize {
    use nix::sched::{sched_getaffinity, sched_setaffinity};
    use nix::unistd::Pid;
    let this_thread = Pid::from_raw(0);
    match (sched_getaffinity(this_thread), sched_getaffinity(Pid::this())) {
        (Ok(own), Ok(main)) if own != main && sched_setaffinity(this_thread, &main).is_ok() => {
            let cores = count();
            if let Err(error) = sched_setaffinity(this_thread, &own) {
                log::warn!("cannot restore this thread's affinity: {error}");
            }
            cores
        }
        _ => count(),
    }
}

#[cfg(not(target_os = "linux"))]
fn with_process_affinity(count: impl Fn() -> usize) -> usize {
    count()
}

/// Keeps the calling thread on one core.
#[cfg(affinity)]
pub(crate) fn pin_to_core(core: usize) -> io::Result<()> {
    let mut cores = nix::sched::CpuSet::new();
    cores.set(core)?;
    #[cfg(target_os = "freebsd")]
    // SAFETY: `CpuSet` is a transparent `cpuset_t`, of the size given. FreeBSD's
    // `sched_setaffinity` would pin the whole process.
    return super::check(unsafe {
        let (level, which) = (libc::CPU_LEVEL_WHICH, libc::CPU_WHICH_TID);
        libc::cpuset_setaffinity(level, which, -1, size_of_val(&cores), (&raw const cores).cast())
    })
    .map(drop);
    #[cfg(target_os = "dragonfly")]
    return set_own_affinity(&cores);
    #[cfg(target_os = "linux")]
    Ok(nix::sched::sched_setaffinity(nix::unistd::Pid::from_raw(0), &cores)?)
}

/// DragonFly's `sched_setaffinity` would pin the whole process too.
#[cfg(target_os = "dragonfly")]
fn set_own_affinity(cores: &nix::sched::CpuSet) -> io::Result<()> {
    unsafe extern "C" {
        fn pthread_setaffinity_np(
            thread: libc::pthread_t,
            size: usize,
            cores: *const libc::cpu_set_t,
        ) -> libc::c_int;
    }
    // SAFETY: `CpuSet` is a transparent `cpu_set_t`, of the size given.
    match unsafe {
        pthread_setaffinity_np(
            libc::pthread_self(),
            size_of_val(cores),
            std::ptr::from_ref(cores).cast(),
        )
    } {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}

/// Lets the calling thread use every core that the process may. It stays as it is if that fails.
pub(crate) fn unpin() {
    // The main thread's mask stands for the process.
    #[cfg(target_os = "linux")]
    if let Ok(cores) = nix::sched::sched_getaffinity(nix::unistd::Pid::this()) {
        _ = nix::sched::sched_setaffinity(nix::unistd::Pid::from_raw(0), &cores);
    }
    #[cfg(target_os = "dragonfly")]
    if let Ok(cores) = nix::sched::sched_getaffinity(nix::unistd::Pid::this()) {
        _ = set_own_affinity(&cores);
    }
    #[cfg(target_os = "freebsd")]
    // SAFETY: `CpuSet` is a transparent `cpuset_t`, of the size given.
    unsafe {
        let mut cores = nix::sched::CpuSet::new();
        let (which, size, cores) =
            (libc::CPU_WHICH_TID, size_of_val(&cores), (&raw mut cores).cast());
        if libc::cpuset_getaffinity(libc::CPU_LEVEL_CPUSET, which, -1, size, cores) == 0 {
            libc::cpuset_setaffinity(libc::CPU_LEVEL_WHICH, which, -1, size, cores);
        }
    }
}

#[cfg(not(affinity))]
pub(crate) fn pin_to_core(_: usize) -> io::Result<()> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "this system cannot pin a thread"))
}

/// Sets the calling thread's nice value. Elsewhere than on Linux, that belongs to the process.
pub(crate) fn set_nice(nice: i32) -> io::Result<()> {
    if !cfg!(target_os = "linux") {
        let cause = "this system has no nice value for a single thread";
        return Err(io::Error::new(io::ErrorKind::Unsupported, cause));
    }
    // SAFETY: the call takes only integers.
    super::check(unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, nice) }).map(drop)
}
