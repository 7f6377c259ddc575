//! How much memory the host allows: the machine, the container and the process's own limits.

use sysinfo::{MemoryRefreshKind, System};

/// The stack that the standard library gives a thread.
const STACK_BYTES: usize = 2 * 1024 * 1024;
/// Room for what no budget counts: io_uring's rings, the queues and the program itself.
const SLACK_BYTES: usize = 16 * 1024 * 1024;

/// The most memory that this process can have, in bytes.
pub(crate) fn memory() -> usize {
    let mut system = System::new();
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let machine = Some(system.total_memory()).filter(|&bytes| bytes > 0);
    let limits = machine.into_iter().chain(cgroup_limit()).chain(mapping_limit());
    // A 32-bit process has only about 2 GiB of addresses, whatever the machine has.
    limits.fold(isize::MAX as u64, u64::min) as usize
}

/// Under `ulimit -v`, keeps glibc's arenas to an eighth of the limit, and returns the bytes that they
/// may take. Each new thread would otherwise reserve one until no address space is left.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code)]
pub(crate) fn limit_malloc_arenas() -> usize {
    const ARENA_BYTES: u64 = 64 * 1024 * 1024;
    const USUAL_ARENAS_PER_CORE: u64 = 8;
    let cores = std::thread::available_parallelism().map_or(1, usize::from) as u64;
    let arenas = rlimit::Resource::AS.get_soft().unwrap_or(rlimit::INFINITY) / 8 / ARENA_BYTES;
    if arenas >= USUAL_ARENAS_PER_CORE * cores {
        return 0;
    }
    // SAFETY: it takes two integers, and locks the allocator while it changes the setting.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, arenas.max(1) as libc::c_int) };
    // The first arena is the main heap, which reserves nothing.
    (arenas.saturating_sub(1) * ARENA_BYTES) as usize
}

/// Other allocators reserve little for each thread.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub(crate) fn limit_malloc_arenas() -> usize {
    0
}

/// Whether `bytes` in `parts` allocations can be reserved now, with stacks for `threads`.
pub(crate) fn can_reserve(bytes: usize, parts: usize, threads: usize) -> bool {
    let sizes =
        std::iter::repeat_n(bytes / parts, parts).chain([threads * STACK_BYTES + SLACK_BYTES]);
    let reserve = |size| {
        let mut untouched = Vec::<u8>::new();
        untouched.try_reserve_exact(size).ok().map(|()| std::hint::black_box(untouched))
    };
    let reserved: Vec<_> = sizes.map_while(reserve).collect();
    let has_all = reserved.len() == parts + 1;
    // Freeing a large block makes glibc take blocks up to that size from its heap from then on,
    // where zeroing them makes them resident.
    reserved.into_iter().for_each(|mut block| block.shrink_to(1));
    has_all
}

/// The lower of `ulimit -v` and `ulimit -d`, which count memory that is reserved but not resident.
pub(crate) fn mapping_limit() -> Option<u64> {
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
