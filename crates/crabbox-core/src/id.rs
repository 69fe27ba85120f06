//! Ids and slugs.

const SLUG_LIMIT: usize = 41;
const ADJECTIVES: [&str; 14] = [
    "amber", "blue", "brisk", "coral", "crimson", "golden", "harbor", "jade", "pearl", "quick", "silver",
    "swift", "tidal", "violet",
];
const NOUNS: [&str; 8] = ["barnacle", "crab", "crayfish", "hermit", "krill", "lobster", "prawn", "shrimp"];

pub fn lease_id(random: u64) -> String {
    format!("cbx_{:012x}", random >> 16)
}

pub fn is_canonical_lease_id(text: &str) -> bool {
    text.strip_prefix("cbx_").is_some_and(|hex| is_lower_hex(hex, 12))
}

pub fn is_lower_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

fn fnv1a(text: &str) -> u32 {
    text.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

pub fn generated_slug(lease_id: &str) -> String {
    let hash = fnv1a(lease_id) as usize;
    format!(
        "{}-{}-{hash:08x}",
        ADJECTIVES[hash % ADJECTIVES.len()],
        NOUNS[hash / ADJECTIVES.len() % NOUNS.len()]
    )
}

/// What a provider calls the lease's machine.
pub fn resource_name(lease_id: &str, slug: &str) -> String {
    format!("crabbox-{slug}-{:08x}", fnv1a(lease_id))
}

/// The same in at most `limit` bytes. Only the slug is cut.
pub fn short_resource_name(lease_id: &str, slug: &str, limit: usize) -> String {
    let room = limit.saturating_sub(resource_name(lease_id, "").len());
    resource_name(lease_id, slug.get(..room).unwrap_or(slug).trim_end_matches('-'))
}

/// Whether a machine's name could be this lease's. Many ids have the same hash, so this proves nothing.
pub fn may_be_name_of(name: &str, lease_id: &str) -> bool {
    name.starts_with("crabbox-") && name.ends_with(&format!("-{:08x}", fnv1a(lease_id)))
}

pub fn checkpoint_id(random: u64) -> String {
    format!("chk_{random:016x}")
}

/// Checkpoint ids become file names, and parts of image names.
pub fn is_checkpoint_id(text: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
    text.strip_prefix("chk_").is_some_and(|rest| (1..=96).contains(&rest.len()) && rest.bytes().all(is_plain))
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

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
    fn names_follow_from_the_ids_hash() {
        // 0xbf9cf968 is the published FNV-1a value for this text.
        assert_eq!(resource_name("foobar", "x"), "crabbox-x-bf9cf968");
        assert_eq!(generated_slug("foobar"), "amber-krill-bf9cf968");
    }

    #[test]
    fn a_lease_id_cannot_name_another_folder() {
        assert!(is_lease_id("static_mac-1.local"));
        assert!(!["", "..", "a/b", "-x", "a b"].into_iter().any(is_lease_id));
    }
}
