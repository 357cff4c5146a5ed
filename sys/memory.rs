//! How much memory the process may use.

use std::path::Path;
use std::sync::LazyLock;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

/// The least of the physical memory, the cgroup's limit and the resource limits.
pub(crate) fn usable() -> usize {
    static OF_THE_MACHINE: LazyLock<Option<u64>> = LazyLock::new(|| {
        let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        physical().into_iter().chain(cgroup_limit(Path::new("/sys/fs/cgroup"), &groups)).min()
    });
    let resources = [
        Resource::RLIMIT_DATA,
        #[cfg(target_os = "linux")]
        Resource::RLIMIT_AS,
        #[cfg(target_os = "freebsd")]
        Resource::RLIMIT_VMEM,
    ];
    let limits = resources.into_iter().filter_map(|resource| Some(getrlimit(resource).ok()?.0));
    let limits = limits.filter(|&it| it != RLIM_INFINITY).filter_map(|it| it.try_into().ok());
    limits.chain(OF_THE_MACHINE.and_then(|it| it.try_into().ok())).min().unwrap_or(usize::MAX)
}

fn physical() -> Option<u64> {
    // SAFETY: the call takes only an integer.
    let ask = |name| u64::try_from(unsafe { libc::sysconf(name) }).ok();
    ask(libc::_SC_PHYS_PAGES)?.checked_mul(ask(libc::_SC_PAGESIZE)?)
}

/// The lowest limit on any of `groups` or their ancestors. In a container the group's own folder is
/// often the root, which is the last ancestor.
fn cgroup_limit(root: &Path, groups: &str) -> Option<u64> {
    let files = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (mount, names): (_, &[&str]) = match controllers {
            "" => (root.to_owned(), &["memory.max", "memory.high"]),
            _ if controllers.split(',').any(|it| it == "memory") => {
                (root.join(controllers), &["memory.limit_in_bytes"])
            }
            _ => return None,
        };
        let folders =
            Path::new(group.trim_start_matches('/')).ancestors().map(move |it| mount.join(it));
        Some(folders.flat_map(move |folder| names.iter().map(move |name| folder.join(name))))
    });
    files.flatten().filter_map(|file| std::fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroup_is_bound_by_its_ancestors_in_either_version() {
        let root = std::env::temp_dir().join(format!("netloop-cgroup-{}", std::process::id()));
        for (file, text) in [
            ("a/memory.max", "5000\n"),
            ("a/b/memory.max", "max\n"),
            ("c/memory.high", "300\n"),
            ("memory/memory.limit_in_bytes", "7000\n"),
        ] {
            std::fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            std::fs::write(root.join(file), text).unwrap();
        }
        let groups = ["0::/a/b\n", "0::/c\n", "5:cpu:/a\n4:memory:/docker/x\n", "0::/\n", ""];
        let limits = groups.map(|groups| cgroup_limit(&root, groups));
        std::fs::remove_dir_all(root).unwrap();
        assert_eq!(limits, [Some(5000), Some(300), Some(7000), None, None]);
    }
}
