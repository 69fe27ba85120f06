//! Keeping the values of forwarded variables out of what is recorded.

use bstr::ByteSlice;

/// Anything shorter, such as `true`, would blot out ordinary output.
const SHORTEST_SECRET: usize = 6;
const BLOT: &[u8] = b"***";

#[derive(Clone, Default)]
pub struct Mask {
    secrets: Vec<Vec<u8>>,
    /// The end of a stream so far, if that may be the start of a secret.
    held: Vec<u8>,
    /// How much of that has been blotted out already, as the end of another.
    covered: usize,
}

impl Mask {
    /// Each line of a value counts alone, as a terminal changes the line ends.
    pub fn new(values: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let mut secrets = Vec::new();
        for value in values {
            let lines = value.as_ref().lines().map(<[u8]>::trim_ascii);
            secrets.extend(lines.filter(|line| line.len() >= SHORTEST_SECRET).map(Vec::from));
        }
        Self { secrets, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.secrets.is_empty()
    }

    pub(crate) fn longest(&self) -> usize {
        self.secrets.iter().map(Vec::len).max().unwrap_or(0)
    }

    pub fn text(&self, text: &str) -> String {
        self.clone().pass(text.as_bytes(), true).to_str_lossy().into()
    }

    /// Takes the next piece of a stream, and returns what is safe by now.
    pub(crate) fn pass(&mut self, piece: &[u8], is_last: bool) -> Vec<u8> {
        let bytes = [&self.held, piece].concat();
        let may_begin = |secret: &Vec<u8>| {
            (bytes.len().saturating_sub(secret.len() - 1)..bytes.len())
                .find(|&at| secret.starts_with(&bytes[at..]))
        };
        let cut = self.secrets.iter().filter(|_| !is_last).filter_map(may_begin).min().unwrap_or(bytes.len());
        let found = self.secrets.iter().flat_map(|it| bytes.find_iter(it).map(|at| (at, at + it.len())));
        let mut found: Vec<_> = found.filter(|(start, _)| *start < cut).collect();
        found.sort_unstable();
        let (mut safe, mut done) = (Vec::with_capacity(cut), self.covered);
        for (start, end) in found {
            if start >= done {
                safe.extend([&bytes[done..start], BLOT].concat());
            }
            done = done.max(end);
        }
        safe.extend(&bytes[done.min(cut)..cut]);
        (self.held, self.covered) = (bytes[cut..].into(), done.saturating_sub(cut));
        safe
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_secret_passes_and_nothing_else_is_lost_wherever_the_stream_is_cut() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let mut word = |lengths| (0..random.usize(lengths)).map(|_| random.u8(b'a'..=b'b')).collect();
            let [first, second, stream]: [Vec<u8>; 3] = [6..9, 6..12, 0..80].map(&mut word);
            let mut mask = Mask::new([&first, &second]);
            let mut safe: Vec<_> =
                stream.chunks(random.usize(1..9)).flat_map(|it| mask.pass(it, false)).collect();
            safe.extend(mask.pass(b"", true));
            let has_secret = |bytes: &[u8]| bytes.contains_str(&first) || bytes.contains_str(&second);
            assert!(!has_secret(&safe));
            assert_eq!(safe == stream, !has_secret(&stream));
        }
    }

    #[test]
    fn lines_count_alone_and_short_values_not_at_all() {
        let mask = Mask::new(["true", "line-one\r\n  line-two", "line-one-and-more"]);
        assert_eq!(mask.text("true line-two, line-one-and-more line-on"), "true ***, *** line-on");
    }
}
