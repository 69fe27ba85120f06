//! Measuring the runner's load, memory and disk during a run. Only Linux tells.

use std::fs::File;
use std::io::Read;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use crate::locked;
use crate::wire::Sample;

const FIRST_INTERVAL: Duration = Duration::from_secs(5);
/// At this many, every other one goes and the interval doubles.
const MOST_SAMPLES: usize = 59;

#[derive(Default)]
pub(super) struct Gauge(Mutex<Vec<Sample>>);

/// One read is enough, as what is needed comes first.
fn start_of(file: &str) -> Option<String> {
    let mut text = [0; 128];
    let length = File::open(file).and_then(|mut file| file.read(&mut text)).ok()?;
    String::from_utf8(text[..length].into()).ok()
}

fn measure(cpus: u64) -> Option<Sample> {
    let [load, uptime, memory] = ["/proc/loadavg", "/proc/uptime", "/proc/meminfo"].map(start_of);
    let (load, uptime, memory, disk) = (load?, uptime?, memory?, rustix::fs::statvfs(".").ok()?);
    let kibibytes = |name| {
        memory.lines().find_map(|line| line.strip_prefix(name)?.strip_suffix("kB")?.trim().parse().ok())
    };
    let first_numbers = load.split(' ').take(3).chain(uptime.split(' ').take(1));
    let [total, used] = [disk.f_blocks, disk.f_blocks - disk.f_bfree].map(|it| (it * disk.f_frsize) >> 10);
    Sample::new(first_numbers, [kibibytes("MemTotal:")?, kibibytes("MemAvailable:")?, total, used, cpus])
}

impl Gauge {
    pub fn keep_sampling(&self) -> Option<()> {
        let (cpus, mut interval) = (thread::available_parallelism().map_or(0, usize::from), FIRST_INTERVAL);
        loop {
            let (sample, mut samples) = (measure(cpus as u64)?, locked(&self.0));
            samples.push(sample);
            if samples.len() == MOST_SAMPLES {
                (*samples, interval) = (samples.iter().copied().step_by(2).collect(), interval * 2);
            }
            drop(samples);
            thread::sleep(interval);
        }
    }

    /// The samples so far, and a last one.
    pub fn finish(&self) -> Vec<Sample> {
        let mut samples = locked(&self.0).clone();
        samples.extend(measure(samples.first().map_or(0, |first| first.cpus)));
        samples
    }
}
