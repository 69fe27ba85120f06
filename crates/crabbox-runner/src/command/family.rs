//! Finding and ending a command's processes, also those that left its group or lost their parent.

use std::collections::HashMap;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use bstr::ByteSlice;
use rustix::process::{Pid, Signal, getpid, kill_process, kill_process_group};

/// Defines `end_run`, for when no helper is left that is the processes' ancestor.
pub const END_RUN_SCRIPT: &str = include_str!("end_run.sh");

/// Makes this process the parent of any descendant whose own parent exits.
pub(crate) fn adopt_orphans() {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_child_subreaper(Some(getpid()));
}

/// Asks the group and all descendants to terminate, and kills those that outlast `grace`.
pub(crate) fn end_descendants(group: Pid, grace: Duration) {
    let signal_all = |signal| {
        // Without /proc, the group is all that can be found.
        let Some(descendants) = descendants() else { return kill_process_group(group, signal).is_ok() };
        descendants.into_iter().filter(|&pid| kill_process(pid, signal).is_ok()).count() > 0
    };
    let start = Instant::now();
    let mut alive = signal_all(Signal::TERM);
    // A process stuck in the kernel cannot be waited for.
    while alive && start.elapsed() < grace + Duration::from_secs(2) {
        thread::sleep(Duration::from_millis(5));
        // CONT lets a stopped process see the request.
        alive = signal_all(if start.elapsed() < grace { Signal::CONT } else { Signal::KILL });
    }
}

fn descendants() -> Option<Vec<Pid>> {
    fs::metadata("/proc/self/stat").ok()?;
    let mut children = HashMap::<i32, Vec<(i32, bool)>>::new();
    for entry in fs::read_dir("/proc").ok()?.flatten() {
        let parse = || {
            let pid = entry.file_name().to_str()?.parse().ok()?;
            let stat = fs::read(entry.path().join("stat")).ok()?;
            let mut fields = stat.rsplit_once_str(") ")?.1.to_str().ok()?.split(' ');
            Some((pid, fields.next()? != "Z", fields.next()?.parse().ok()?))
        };
        if let Some((pid, alive, parent)) = parse() {
            children.entry(parent).or_default().push((pid, alive));
        }
    }
    let (mut parents, mut found) = (vec![getpid().as_raw_pid()], Vec::new());
    while let Some(parent) = parents.pop() {
        for (pid, alive) in children.remove(&parent).unwrap_or_default() {
            parents.push(pid);
            found.extend(Pid::from_raw(pid).filter(|_| alive));
        }
    }
    Some(found)
}

/// Ends what is left of a run whose supervisor was killed.
pub(crate) fn end_abandoned_run(family: &str) {
    let script = format!("{END_RUN_SCRIPT}\nend_run \"$1\"");
    _ = Command::new("sh")
        .args(["-c", &script, "sh", family])
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .status();
}
