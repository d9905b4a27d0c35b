//! Refusing a run that would not fit. The host would grant the memory, and kill the process later.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use mila_core::Device;

use crate::Footprint;
use crate::show::show_bytes;

/// `copies` is how many processes are about to take that much of the host's memory.
pub(crate) fn expect_to_fit(footprint: &Footprint, copies: usize, device: &Device) -> Result<()> {
    let is_host = device.backend().is_host();
    let in_group = is_host.then(|| free_in_control_group(Path::new("/"))).flatten();
    let Some(free) = [device.backend().free_memory(), in_group].into_iter().flatten().min() else {
        return Ok(());
    };
    let copies = if is_host { copies } else { 1 };
    ensure!(
        footprint.train_bytes.saturating_mul(copies) <= free,
        "training needs about {} of memory ({} of it for activations){}, and {} is free on {device}{}; lower \
         `train.batch` and raise `train.accumulate`, set `train.recompute`, shorten `train.sequence` (with `data.too_long` for longer records), or take a smaller model",
        show_bytes(footprint.train_bytes),
        show_bytes(footprint.workspace_bytes),
        if copies > 1 { format!(" for each of this machine's {copies} ranks") } else { String::new() },
        show_bytes(free),
        if in_group == Some(free) { " within the limit of this container or job" } else { "" }
    );
    Ok(())
}

/// What the limits that Linux sets for a container or a batch job leave. Cached files count as free.
fn free_in_control_group(root: &Path) -> Option<usize> {
    let groups = fs::read_to_string(root.join("proc/self/cgroup")).ok()?;
    let free = |line: &str| {
        let (mount, limit, used, group) = match line.split_once(':')?.1.split_once(':')? {
            ("", group) => ("sys/fs/cgroup", "memory.max", "anon ", group),
            ("memory", group) => ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss ", group),
            _ => return None,
        };
        let free_in = |group: &Path| {
            let read = |name| fs::read_to_string(root.join(mount).join(group).join(name)).ok();
            let limit: usize = read(limit)?.trim().parse().ok()?;
            let used = read("memory.stat")?.lines().find_map(|line| line.strip_prefix(used)?.parse().ok())?;
            Some(limit.saturating_sub(used))
        };
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(free_in).min()
    };
    groups.lines().filter_map(free).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_group_around_the_process_counts() {
        let (new, old) =
            (("memory.max", "file 7\nanon 100\n"), ("memory.limit_in_bytes", "rss 1\ntotal_rss 100\n"));
        let table: [(_, _, &[(&str, &str)], _); 5] = [
            ("0::/job/step", new, &[("job/step", "max")], None),
            ("0::/job/step", new, &[("job/step", "900"), ("job", "500"), ("other", "200")], Some(400)),
            ("0::/", new, &[("", "60")], Some(0)),
            // A container sees its own group as the root, under the host's name for it.
            ("5:cpu,cpuacct:/box\n4:memory:/box", old, &[("memory", "700")], Some(600)),
            ("", new, &[("", "700")], None),
        ];
        for (groups, (limit_file, stat), limits, free) in table {
            let root = tempfile::tempdir().unwrap();
            let write = |folder: &str, name: &str, text: &str| {
                fs::create_dir_all(root.path().join(folder)).unwrap();
                fs::write(root.path().join(folder).join(name), format!("{text}\n")).unwrap();
            };
            write("proc/self", "cgroup", groups);
            for (group, limit) in limits {
                write(&format!("sys/fs/cgroup/{group}"), limit_file, limit);
                write(&format!("sys/fs/cgroup/{group}"), "memory.stat", stat);
            }
            assert_eq!(free_in_control_group(root.path()), free, "{groups}");
        }
    }
}
