//! Ids and slugs.

const SLUG_LIMIT: usize = 41;

pub fn run_id(random: u64) -> String {
    format!("run_{:012x}", random >> 16)
}

pub fn is_run_id(text: &str) -> bool {
    text.strip_prefix("run_").is_some_and(|hex| hex.len() == 12 && hex.bytes().all(|b| b.is_ascii_hexdigit()))
}

/// Twelve hex digits that stay the same for the same parts, in every release.
pub fn fingerprint(parts: &[&[u8]]) -> String {
    format!("{:012x}", xxhash_rust::xxh3::xxh3_64(&parts.join(&0)) >> 16)
}

/// Lowercase words of `a-z0-9`, joined by single dashes.
pub fn slug(text: &str) -> String {
    let words: Vec<_> = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|w| !w.is_empty()).collect();
    let joined = words.join("-").to_ascii_lowercase();
    joined[..joined.len().min(SLUG_LIMIT)].trim_end_matches('-').to_owned()
}

/// Lease ids become file names on both sides.
pub fn is_lease_id(text: &str) -> bool {
    text.len() <= 100
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slugs_are_normalised_and_bounded() {
        assert_eq!(slug("--Mac Studio.local_"), "mac-studio-local");
        assert_eq!(slug(&format!("{} b", "a".repeat(40))), "a".repeat(40));
    }

    #[test]
    fn a_lease_id_cannot_name_another_folder() {
        assert!(is_lease_id("static_mac-1.local"));
        assert!(!["", "..", "a/b", "-x", "a b"].into_iter().any(is_lease_id));
    }
}
