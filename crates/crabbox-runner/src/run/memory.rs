//! Telling a command that the kernel killed for memory from one that failed.

use std::fs;
use std::path::{Path, PathBuf};

use crate::command::KILLED;

/// The kernel's count of such kills when the command started.
pub(super) struct Kills {
    file: PathBuf,
    before: u64,
    is_machine_wide: bool,
}

fn count(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

/// Where the memory cgroup of either version counts, from the lines of `/proc/self/cgroup`.
fn counter(line: &str) -> Option<String> {
    match line.splitn(3, ':').collect::<Vec<_>>()[..] {
        [_, "", group] => Some(format!("/sys/fs/cgroup{group}/memory.events")),
        [_, "memory", group] => Some(format!("/sys/fs/cgroup/memory{group}/memory.oom_control")),
        _ => None,
    }
}

impl Kills {
    pub fn now() -> Option<Self> {
        let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let own = groups.lines().filter_map(counter).map(|file| (file.into(), false));
        own.chain([(PathBuf::from("/proc/vmstat"), true)])
            .find_map(|(file, is_machine_wide)| Some(Self { before: count(&file)?, file, is_machine_wide }))
    }

    /// A kill in our own cgroup explains any failure, such as a build's whose compiler was the victim.
    pub fn explain(&self, status: u8) -> bool {
        let is_suspect = if self.is_machine_wide { status == KILLED } else { status != 0 };
        is_suspect && count(&self.file).is_some_and(|after| after > self.before)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_new_kill_explains_a_failure() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let kills = |is_machine_wide| Kills { file: file.path().into(), before: 2, is_machine_wide };
        fs::write(&file, "oom 9\noom_kill 2\noom_group_kill 0\n").unwrap();
        assert!(!kills(false).explain(KILLED));
        fs::write(&file, "oom_kill_disable 0\noom_kill 3\n").unwrap();
        assert_eq!([0, 101, KILLED].map(|status| kills(false).explain(status)), [false, true, true]);
        assert_eq!([0, 101, KILLED].map(|status| kills(true).explain(status)), [false, false, true]);
        assert_eq!(counter("0::/a:b").unwrap(), "/sys/fs/cgroup/a:b/memory.events");
    }
}
