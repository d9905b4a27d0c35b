//! Refusing what would not fit in memory. The host would grant it, and kill the process later.

use std::fmt::Display;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::Device;

/// Smaller needs are not checked, as asking the system would cost more than they do.
const LEAST_CHECKED: usize = 4 << 20;

/// Bytes for people, as in `1.25 GB`.
pub fn show_bytes(bytes: usize) -> String {
    let units = [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    match units.into_iter().find(|unit| bytes as f64 >= unit.0) {
        Some((size, unit)) => format!("{:.2} {unit}", bytes as f64 / size),
        None => format!("{bytes} B"),
    }
}

/// The sum of some sizes. It saturates, so that an absurd one is refused and does not wrap round.
pub fn total(sizes: impl IntoIterator<Item = usize>) -> usize {
    sizes.into_iter().fold(0, usize::saturating_add)
}

/// Memory that is about to be taken.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    bytes: usize,
    /// The part of `bytes` that is allocated already.
    held: usize,
    processes: usize,
}

impl Need {
    /// This many bytes, for this process.
    pub fn new(bytes: usize) -> Self {
        Self { bytes, held: 0, processes: 1 }
    }

    /// Says that this much of it is allocated already.
    pub fn holding(self, held: usize) -> Self {
        Self { held, ..self }
    }

    /// Says that this many processes are each about to take as much of the host's memory.
    pub fn in_each_of(self, processes: usize) -> Self {
        Self { processes, ..self }
    }

    /// Fails unless `device` has the room. The error reads "`what` needs about ...; `fix`".
    pub fn expect_on(self, device: &Device, what: impl Display, fix: impl Display) -> Result<()> {
        if device.backend().is_host() {
            return self.expect_on_host(what, fix);
        }
        let free = || device.backend().free_memory().map(|bytes| Free { bytes, limit: "" });
        Self { processes: 1, ..self }.expect(free, device.name(), what, fix)
    }

    /// Like [`expect_on`](Self::expect_on), for the host's memory.
    pub fn expect_on_host(self, what: impl Display, fix: impl Display) -> Result<()> {
        self.expect(|| Free::on_host(self.processes, &read_file), "cpu", what, fix)
    }

    fn expect(
        self,
        free: impl FnOnce() -> Option<Free>,
        place: &str,
        what: impl Display,
        fix: impl Display,
    ) -> Result<()> {
        if self.bytes.saturating_sub(self.held) < LEAST_CHECKED {
            return Ok(());
        }
        let Some(Free { bytes, limit }) = free() else { return Ok(()) };
        let room = bytes.saturating_add(self.held);
        ensure!(
            self.bytes <= room,
            "out of memory: {what} needs about {}, and {} is free on {place}{}{limit}; {fix}",
            show_bytes(self.bytes),
            show_bytes(room),
            match self.processes {
                1 => String::new(),
                ranks => format!(" for each of this machine's {ranks} ranks"),
            }
        );
        Ok(())
    }
}

/// The bytes of the host's memory that this process can still take. Only Linux tells.
pub fn free_on_host() -> Option<usize> {
    Free::on_host(1, &read_file).map(|free| free.bytes)
}

/// The bytes that can still be taken, and how an error message names the limit that sets them.
#[derive(Debug, PartialEq)]
struct Free {
    bytes: usize,
    limit: &'static str,
}

/// Gives the text of a file.
type Read<'a> = &'a dyn Fn(&Path) -> Option<String>;

fn read_file(path: &Path) -> Option<String> {
    std::fs::read_to_string(path).ok()
}

/// The number that follows `key` at the start of a line.
fn number_after(text: &str, key: &str) -> Option<usize> {
    text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
}

impl Free {
    /// The tightest of the limits. The machine's and the control group's are shared by `processes`.
    fn on_host(processes: usize, read: Read<'_>) -> Option<Self> {
        let shared = |bytes: Option<usize>| bytes.map(|bytes| bytes / processes);
        let limits = [
            (shared(free_in_machine(read)), ""),
            (shared(free_in_control_group(read)), " within the limit of this container or job"),
            (free_under_ulimit(read, "Max address space", "VmSize:"), " within `ulimit -v`"),
            (free_under_ulimit(read, "Max data size", "VmData:"), " within `ulimit -d`"),
        ];
        let known = limits.into_iter().filter_map(|(bytes, limit)| Some(Self { bytes: bytes?, limit }));
        known.min_by_key(|free| free.bytes)
    }
}

fn free_in_machine(read: Read<'_>) -> Option<usize> {
    let info = read(Path::new("/proc/meminfo"))?;
    let kilobytes = number_after(&info, "MemAvailable:")? + number_after(&info, "SwapFree:").unwrap_or(0);
    Some(kilobytes.saturating_mul(1024))
}

fn free_under_ulimit(read: Read<'_>, limit: &str, used: &str) -> Option<usize> {
    let limit = number_after(&read(Path::new("/proc/self/limits"))?, limit)?;
    let used_kilobytes = number_after(&read(Path::new("/proc/self/status"))?, used)?;
    Some(limit.saturating_sub(used_kilobytes.saturating_mul(1024)))
}

/// What the limits that Linux sets for a container or a batch job leave. Cached files count as free.
fn free_in_control_group(read: Read<'_>) -> Option<usize> {
    let groups = read(Path::new("/proc/self/cgroup"))?;
    let free = |line: &str| {
        let (mount, limit, used, group) = match line.split_once(':')?.1.split_once(':')? {
            ("", group) => ("/sys/fs/cgroup", "memory.max", "anon ", group),
            ("memory", group) => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss ", group),
            _ => return None,
        };
        let free_in = |group: &Path| {
            let folder = Path::new(mount).join(group);
            let limit: usize = read(&folder.join(limit))?.trim().parse().ok()?;
            let used = number_after(&read(&folder.join("memory.stat"))?, used)?;
            Some(limit.saturating_sub(used))
        };
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(free_in).min()
    };
    groups.lines().filter_map(free).min()
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::path::PathBuf;

    use super::*;

    #[test]
    fn the_tightest_group_around_the_process_counts() {
        let new = ("memory.max", "file 7\nanon 100\n");
        let old = ("memory.limit_in_bytes", "rss 1\ntotal_rss 100\n");
        let table: [(_, _, &[(&str, &str)], _); 5] = [
            ("0::/job/step", new, &[("job/step", "max")], None),
            ("0::/job/step", new, &[("job/step", "900"), ("job", "500"), ("other", "200")], Some(400)),
            ("0::/", new, &[("", "60")], Some(0)),
            // A container sees its own group as the root, under the host's name for it.
            ("5:cpu,cpuacct:/box\n4:memory:/box", old, &[("memory", "700")], Some(600)),
            ("", new, &[("", "700")], None),
        ];
        for (groups, (limit_file, stat), limits, free) in table {
            let mut files = HashMap::from([(PathBuf::from("/proc/self/cgroup"), groups)]);
            for (group, limit) in limits {
                let folder = Path::new("/sys/fs/cgroup").join(group);
                files.insert(folder.join(limit_file), limit);
                files.insert(folder.join("memory.stat"), stat);
            }
            let read = |path: &Path| files.get(path).map(|text| format!("{text}\n"));
            assert_eq!(free_in_control_group(&read), free, "{groups}");
        }
    }

    #[test]
    fn the_tightest_limit_counts_and_ranks_share_all_but_their_own() {
        let table = [
            ("max", "unlimited", "unlimited", 1, 102_400, ""),
            ("max", "unlimited", "unlimited", 4, 25_600, ""),
            ("9000", "unlimited", "unlimited", 2, 4000, " within the limit of this container or job"),
            ("max", "20000", "unlimited", 4, 9760, " within `ulimit -v`"),
            ("max", "20000", "5000", 1, 2952, " within `ulimit -d`"),
        ];
        for (group, address_space, data, processes, bytes, limit) in table {
            let limits = format!(
                "Max data size   {data}   unlimited   bytes\nMax address space   {address_space}   unlimited   bytes"
            );
            let files = [
                ("/proc/meminfo", "MemTotal:  500 kB\nMemAvailable:   90 kB\nSwapFree:  10 kB"),
                ("/proc/self/cgroup", "0::/"),
                ("/sys/fs/cgroup/memory.max", group),
                ("/sys/fs/cgroup/memory.stat", "anon 1000"),
                ("/proc/self/limits", &limits),
                ("/proc/self/status", "VmSize:\t  10 kB\nVmData:\t 2 kB"),
            ];
            let read =
                |path: &Path| files.iter().find(|file| path == Path::new(file.0)).map(|file| file.1.into());
            assert_eq!(Free::on_host(processes, &read), Some(Free { bytes, limit }));
        }
    }
}
