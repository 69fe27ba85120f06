//! Amounts of US dollars, exact to a millionth.

use std::fmt::{self, Display};
use std::str::FromStr;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Micros(pub u64);

impl FromStr for Micros {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        let micros = format!("{whole}{fraction:0<6}")
            .parse()
            .ok()
            .filter(|_| fraction.len() <= 6 && !whole.is_empty());
        micros
            .map(Self)
            .ok_or_else(|| format!("`{text}` is not an amount such as 0.25, with at most six decimals"))
    }
}

impl Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fraction = format!("{:06}", self.0 % 1_000_000);
        write!(f, "${}.{:0<2}", self.0 / 1_000_000, fraction.trim_end_matches('0'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_survive_being_printed_and_read() {
        assert_eq!(
            ["2", "0.1", "0.0982"].map(|text| Micros::from_str(text).unwrap().to_string()),
            ["$2.00", "$0.10", "$0.0982"]
        );
        assert!(["", "-1", "1e3", "0.1234567", "1,5"].iter().all(|text| Micros::from_str(text).is_err()));
        for amount in (0..2000).map(|step| Micros(step * step * 997)) {
            assert_eq!(amount.to_string()[1..].parse(), Ok(amount));
        }
    }
}
