//! How much host memory Linux will still give this process before it kills one.

use std::fs;
use std::path::Path;

/// Where a version of control groups is mounted, its files for the limit and the use, and its name for
/// the file cache that it drops first.
type Hierarchy = [&'static str; 4];

const V2: Hierarchy = ["sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"];
const V1: Hierarchy = [
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "total_inactive_file",
];

/// The number that follows `name` in a file of such lines.
fn field(file: &Path, name: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.split_whitespace().skip_while(|word| *word != name).nth(1)?.parse().ok()
}

/// `None` for a group without a limit.
fn left_in_group(group: &Path, [_, limit, used, cache]: Hierarchy) -> Option<u64> {
    let number = |name| fs::read_to_string(group.join(name)).ok()?.trim().parse::<u64>().ok();
    let cache = field(&group.join("memory.stat"), cache).unwrap_or(0);
    Some(number(limit)?.saturating_sub(number(used)?.saturating_sub(cache)))
}

/// The least that the machine, the process's control group and those above it have left.
pub(crate) fn left(root: &Path) -> Option<u64> {
    let groups = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let in_groups = groups.lines().filter_map(|line| {
        let (controllers, own) = line.split_once(':')?.1.split_once(":/")?;
        let hierarchy = match controllers {
            "" => V2,
            _ => controllers.split(',').any(|name| name == "memory").then_some(V1)?,
        };
        // A container may see its own group at the top, under whatever name the host has for it.
        let groups = Path::new(own).ancestors().map(|up| root.join(hierarchy[0]).join(up));
        groups.filter_map(|group| left_in_group(&group, hierarchy)).min()
    });
    in_groups.chain(field(&root.join("proc/meminfo"), "MemAvailable:").map(|kib| kib * 1024)).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn left_with(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            fs::write(root.path().join(name), text).unwrap();
        }
        left(root.path())
    }

    const MACHINE: (&str, &str) = ("proc/meminfo", "MemFree:  1 kB\nMemAvailable:  100 kB\n");

    #[test]
    fn without_a_limit_the_machine_decides() {
        assert_eq!(left_with(&[]), None);
        let own = [("sys/fs/cgroup/memory.max", "max\n"), ("sys/fs/cgroup/memory.current", "5\n")];
        assert_eq!(
            left_with(&[MACHINE, ("proc/self/cgroup", "0::/\n"), own[0], own[1]]),
            Some(102_400)
        );
    }

    #[test]
    fn a_parents_limit_holds_and_its_idle_cache_is_free() {
        let files = [
            MACHINE,
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "9000\n"),
            ("sys/fs/cgroup/job/step/memory.current", "10\n"),
            ("sys/fs/cgroup/job/memory.max", "1000\n"),
            ("sys/fs/cgroup/job/memory.current", "900\n"),
            ("sys/fs/cgroup/job/memory.stat", "active_file 7\ninactive_file 300\n"),
        ];
        assert_eq!(left_with(&files), Some(400));
    }

    #[test]
    fn a_container_on_the_first_version_finds_its_limit_at_the_top() {
        let files = [
            MACHINE,
            ("proc/self/cgroup", "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "1200\n"),
        ];
        assert_eq!(left_with(&files), Some(0));
    }
}
