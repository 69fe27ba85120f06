//! A new machine's Ed25519 host key, in OpenSSH's forms (PROTOCOL.key). A coordinator has no `ssh-keygen`.

use crabbox_core::{ErrorKind, Result};
use ct_codecs::{Base64, Encoder};
use ring::rand::SystemRandom;
use ring::signature::{Ed25519KeyPair, KeyPair};

const KIND: &[u8] = b"ssh-ed25519";

#[derive(Default)]
pub struct HostKey {
    pub private: String,
    /// Its type and its data.
    pub public: String,
}

fn strings(parts: &[&[u8]]) -> Vec<u8> {
    parts.iter().flat_map(|part| [&(part.len() as u32).to_be_bytes(), *part].concat()).collect()
}

impl HostKey {
    /// The label that holds the public half in a lease's record.
    pub const LABEL: &str = "ssh_host_key";

    pub fn generate() -> Result<Self> {
        let failed = || ErrorKind::Other.error("the system gives no random bytes for a host key");
        let seed: [u8; 32] = ring::rand::generate(&SystemRandom::new()).map_err(|_| failed())?.expose();
        let pair = Ed25519KeyPair::from_seed_unchecked(&seed).map_err(|_| failed())?;
        let (point, base64) = (pair.public_key().as_ref(), |bytes: &[u8]| {
            Base64::encode_to_string(bytes).expect("it is short")
        });
        let public = strings(&[KIND, point]);
        // Two equal check numbers, the key and an empty comment, padded with 1, 2, 3.
        let mut secret = [&[0; 8][..], &strings(&[KIND, point, &[&seed, point].concat(), b""])].concat();
        secret.extend((1..).take(secret.len().next_multiple_of(8) - secret.len()));
        let file = [
            b"openssh-key-v1\0",
            &strings(&[b"none", b"none", b""])[..],
            &[0, 0, 0, 1],
            &strings(&[&public, &secret]),
        ]
        .concat();
        let lines = Vec::from_iter(file.chunks(51).map(base64)).join("\n");
        Ok(Self {
            private: format!(
                "-----BEGIN OPENSSH PRIVATE KEY-----\n{lines}\n-----END OPENSSH PRIVATE KEY-----\n"
            ),
            public: format!("ssh-ed25519 {}", base64(&public)),
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn openssh_reads_the_private_key_and_finds_the_public_one() {
        let (key, file) = (super::HostKey::generate().unwrap(), tempfile::NamedTempFile::new().unwrap());
        std::fs::write(&file, key.private).unwrap();
        let derived = std::process::Command::new("ssh-keygen").arg("-yf").arg(file.path()).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&derived.stdout).trim(), key.public);
    }
}
