//! How much memory the host allows: the machine, the container and the process's own limits.

use std::io;

use sysinfo::{MemoryRefreshKind, System};

/// The stack that the standard library gives a thread.
const STACK_BYTES: usize = 2 * 1024 * 1024;

/// The most memory that this process can have, in bytes.
pub(super) fn memory() -> usize {
    let mut system = System::new();
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let machine = Some(system.total_memory()).filter(|&bytes| bytes > 0);
    let limits = machine.into_iter().chain(cgroup_limit()).chain(mapping_limit());
    // A 32-bit process has only about 2 GiB of addresses, whatever the machine has.
    limits.fold(isize::MAX as u64, u64::min) as usize
}

/// Checks that `bytes` in `parts` allocations can be reserved now, with stacks for `threads`.
pub(super) fn check_reservable(bytes: usize, parts: usize, threads: usize) -> io::Result<()> {
    let sizes = std::iter::repeat_n(bytes / parts, parts).chain([threads * STACK_BYTES]);
    let reserve = |size| {
        let mut untouched = Vec::<u8>::new();
        untouched.try_reserve_exact(size).map(|()| std::hint::black_box(untouched))
    };
    sizes.map(reserve).collect::<Result<Vec<_>, _>>().map(drop).map_err(|_| {
        let or_raise =
            if mapping_limit().is_some() { "raise `ulimit -v` and `-d`, or " } else { "" };
        let bytes = bytesize::ByteSize(bytes as u64);
        let message =
            format!("cannot reserve {bytes} and {threads} threads; {or_raise}lower the memory");
        io::Error::new(io::ErrorKind::OutOfMemory, message)
    })
}

/// The lower of `ulimit -v` and `ulimit -d`, which count memory that is reserved but not resident.
fn mapping_limit() -> Option<u64> {
    #[cfg(unix)]
    let limits = [rlimit::Resource::AS, rlimit::Resource::DATA]
        .map(|resource| resource.get_soft().ok().filter(|&limit| limit != rlimit::INFINITY));
    #[cfg(not(unix))]
    let limits = [None];
    limits.into_iter().flatten().min()
}

/// sysinfo reads only the root group until a release that needs a newer Rust than ours. That would
/// miss a systemd service's limit, and a container's that shares the host's cgroup namespace.
fn cgroup_limit() -> Option<u64> {
    let read =
        |path: &str| std::fs::read_to_string(path).ok().filter(|_| cfg!(target_os = "linux"));
    lowest_cgroup_limit(&read("/proc/self/cgroup")?, read)
}

/// The lowest memory limit of the groups in `membership` and of their ancestors.
fn lowest_cgroup_limit(membership: &str, read: impl Fn(&str) -> Option<String>) -> Option<u64> {
    let limit = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (mount, file) = match controllers {
            "" => ("/sys/fs/cgroup", "memory.max"),
            "memory" => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        let ancestors = std::iter::successors(Some(group), |group| Some(group.rsplit_once('/')?.0));
        ancestors
            .filter_map(|group| read(&format!("{mount}{group}/{file}"))?.trim().parse().ok())
            .min()
    };
    membership.lines().filter_map(limit).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lowest_limit_of_a_cgroup_and_its_ancestors_counts() {
        let files = |path: &str| {
            let text = match path {
                "/sys/fs/cgroup/system.slice/game.service/memory.max" => "max\n",
                "/sys/fs/cgroup/system.slice/memory.max" => "2000\n",
                "/sys/fs/cgroup/memory.max" => "3000\n",
                "/sys/fs/cgroup/memory/memory.limit_in_bytes" => "1000\n",
                _ => return None,
            };
            Some(text.into())
        };
        assert_eq!(lowest_cgroup_limit("0::/system.slice/game.service\n", files), Some(2000));
        assert_eq!(lowest_cgroup_limit("0::/\n", files), Some(3000));
        assert_eq!(lowest_cgroup_limit("5:cpu:/\n4:memory:/docker/1f\n", files), Some(1000));
        assert_eq!(lowest_cgroup_limit("5:cpu:/\n", files), None);
    }
}
