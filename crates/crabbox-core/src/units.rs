//! Durations and sizes as people write and read them.

use std::time::{Duration, SystemTime};

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
    match humantime::parse_duration(text) {
        Ok(duration) if duration <= YEAR => Ok(duration),
        _ => Err(format!("`{text}` is not a duration such as 250ms, 90s or 1h30m, of at most a year")),
    }
}

/// Go's notation, to the millisecond: `250ms`, `1.5s`, `30m0s`.
pub fn duration(duration: Duration) -> String {
    let millis = duration.as_millis();
    let (hours, minutes) = (millis / 3_600_000, millis / 60_000 % 60);
    let seconds = (millis % 60_000) as f64 / 1000.0;
    match millis {
        1..1000 => format!("{millis}ms"),
        0..60_000 => format!("{seconds}s"),
        60_000..3_600_000 => format!("{minutes}m{seconds}s"),
        _ => format!("{hours}h{minutes}m{seconds}s"),
    }
}

/// RFC 3339, to the second.
pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

pub fn bytes(count: u64) -> String {
    match count.checked_ilog(1024).unwrap_or(0) {
        0 => format!("{count} B"),
        power => {
            let prefix = b"KMGTPE"[power as usize - 1] as char;
            format!("{:.1} {prefix}iB", count as f64 / 1024f64.powi(power as i32))
        }
    }
}

/// `1 file`, `2 files`.
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_and_print_as_in_go() {
        for (written, printed) in
            [("0", "0s"), ("250ms", "250ms"), ("1500ms", "1.5s"), ("30m", "30m0s"), ("1.5h", "1h30m0s")]
        {
            assert_eq!(duration(parse_duration(written).unwrap()), printed);
        }
        assert!(parse_duration("15").is_err());
    }

    #[test]
    fn sizes_use_binary_units() {
        assert_eq!([0, 1023, 524_288, 5 << 30].map(bytes), ["0 B", "1023 B", "512.0 KiB", "5.0 GiB"]);
    }
}
