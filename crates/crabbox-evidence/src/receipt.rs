//! Signed receipts of runs, in the format of openclaw/crabbox, so that either program verifies the other's.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::SystemTime;

use crabbox_core::{Context, ErrorKind, Result, id, units};
use ct_codecs::{Base64, Decoder, Encoder};
use ed25519_compact::{KeyPair, PublicKey, SecretKey, Seed, Signature};
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::record::Record;

const SCHEMA_VERSION: u64 = 1;
/// Room for the longest command line.
const LARGEST_FILE: u64 = 16 << 20;
/// The format allows no further field, so the tree's digest is a URI in the one for a link.
const TREE_URI: &str = "crabbox:tree:";

type Fields = BTreeMap<String, Value>;

/// Reading this refuses a field that is unknown, missing, repeated or of another type.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
#[expect(dead_code, reason = "most fields are only checked")]
struct Receipt {
    schema_version: u64,
    generated_at: String,
    provider: String,
    lease_id: Option<String>,
    slug: Option<String>,
    run_id: Option<String>,
    command: String,
    exit_code: u64,
    command_ms: u64,
    actions_url: Option<String>,
    log_sha256: Option<String>,
    public_key: String,
    signature: String,
}

/// What is signed: the other fields, sorted and compact, with the escapes of Go's encoder.
fn canonical(mut fields: Fields) -> String {
    fields.remove("signature");
    let escape = |text: String, c: char| text.replace(c, &format!("\\u{:04x}", c as u32));
    ['<', '>', '&', '\u{2028}', '\u{2029}'].into_iter().fold(json!(fields).to_string(), escape)
}

fn base64(bytes: &[u8]) -> String {
    Base64::encode_to_string(bytes).expect("a key or signature is short")
}

fn sha256(digest: Sha256) -> String {
    format!("sha256:{}", id::hex(&digest.finalize()))
}

fn read(file: &Path) -> io::Result<String> {
    let mut text = String::new();
    match File::open(file)?.take(LARGEST_FILE + 1).read_to_string(&mut text)? as u64 {
        ..=LARGEST_FILE => Ok(text),
        _ => Err(io::Error::other(format!("it is over {}", units::bytes(LARGEST_FILE)))),
    }
}

pub struct Key(SecretKey);

impl Key {
    fn random() -> io::Result<Self> {
        let mut seed = [0; Seed::BYTES];
        getrandom::fill(&mut seed).map_err(io::Error::other)?;
        Ok(Self(KeyPair::from_seed(Seed::new(seed)).sk))
    }

    pub fn read(file: &Path) -> Result<Self> {
        let parse =
            |text: String| SecretKey::from_pem(&text).map_err(|_| io::Error::other("it is no Ed25519 key"));
        (read(file).and_then(parse).map(Self))
            .context(ErrorKind::Usage, || format!("read the signing key {}", file.display()))
            .map_err(|error| error.hint("`openssl genpkey -algorithm ed25519` makes one, as PKCS#8 PEM"))
    }

    /// Of several processes that make it at once, all come to use the same.
    pub fn read_or_make(file: &Path) -> Result<Self> {
        let make = |folder| {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            let mut draft = tempfile::NamedTempFile::new_in(folder)?;
            draft.write_all(Self::random()?.0.to_pem().as_bytes())?;
            draft.as_file().sync_data().map(|()| _ = draft.persist_noclobber(file))
        };
        (file.parent().filter(|_| !file.exists()).map_or(Ok(()), make))
            .context(ErrorKind::Usage, || format!("make the signing key {}", file.display()))
            .map_err(|error| error.hint("name another with --attest-key"))?;
        Self::read(file)
    }

    /// The receipt of a run that has passed. `output` has been fed all that the command printed.
    pub fn sign(&self, record: &Record, output: Sha256) -> String {
        let fields = json!({
            "schema_version": SCHEMA_VERSION, "generated_at": units::timestamp(SystemTime::now()),
            "provider": record.provider, "lease_id": record.lease_id, "slug": record.slug, "run_id": record.run_id,
            "command": record.command_line(), "exit_code": 0, "command_ms": record.command_ms,
            "actions_url": record.tree_digest.as_ref().map(|digest| format!("{TREE_URI}{digest}")),
            "log_sha256": sha256(output), "public_key": base64(&*self.0.public_key()),
        });
        let mut fields: Fields = serde_json::from_value(fields).expect("it is an object");
        fields.retain(|_, value| !value.is_null() && value != "");
        let signature = self.0.sign(canonical(fields.clone()), None);
        fields.insert("signature".into(), base64(&*signature).into());
        format!("{:#}\n", json!(fields))
    }
}

pub struct Verdict {
    pub is_intact: bool,
    /// The hash of the key, which the receipt itself names.
    pub signer: String,
    pub tree_digest: Option<String>,
}

pub fn verify(file: &Path) -> Result<Verdict> {
    let text = read(file).context(ErrorKind::Usage, || format!("read the receipt {}", file.display()));
    let checked = text.and_then(|text| {
        check(&text).map_err(|cause| ErrorKind::Usage.error(format!("malformed receipt: {cause}")))
    });
    checked.map_err(|error| error.hint("give a file that `crabbox run --attest` wrote"))
}

fn check(text: &str) -> Result<Verdict, Box<dyn std::error::Error>> {
    let (fields, receipt): (Fields, Receipt) = (serde_json::from_str(text)?, serde_json::from_str(text)?);
    if receipt.schema_version != SCHEMA_VERSION {
        return Err(format!("this version knows no schema_version {}", receipt.schema_version).into());
    }
    let decode = |text| Base64::decode_to_vec(text, None).unwrap_or_default();
    let key = PublicKey::from_slice(&decode(&receipt.public_key)).map_err(|_| "invalid public_key")?;
    let signature = Signature::from_slice(&decode(&receipt.signature)).map_err(|_| "invalid signature")?;
    Ok(Verdict {
        is_intact: key.verify(canonical(fields), &signature).is_ok(),
        signer: sha256(Sha256::new_with_prefix(*key)),
        tree_digest: receipt.actions_url.and_then(|url| Some(url.strip_prefix(TREE_URI)?.into())),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_receipt_verifies_with_any_command_and_with_no_field_changed_or_dropped() {
        let (key, mut random) = (Key::random().unwrap(), fastrand::Rng::with_seed(1));
        for _ in 0..20 {
            let text = (0..30).map(|_| if random.bool() { random.char(..) } else { random.char(..'~') });
            let (command, provider, tree_digest) = (vec![text.collect()], "p".into(), Some("00ff".into()));
            let record = Record { command, provider, tree_digest, command_ms: Some(5), ..Record::default() };
            let receipt = key.sign(&record, Sha256::new());
            let verdict = check(&receipt).unwrap();
            assert!(verdict.is_intact && verdict.tree_digest == record.tree_digest);
            let fields: Fields = serde_json::from_str(&receipt).unwrap();
            for (name, value) in &fields {
                let (mut changed, mut dropped) = (fields.clone(), fields.clone());
                changed.insert(name.clone(), if value.is_number() { 7.into() } else { "other".into() });
                dropped.remove(name);
                let passes = |fields| check(&json!(fields).to_string()).is_ok_and(|it| it.is_intact);
                assert!(!passes(changed) && !passes(dropped), "{name}");
            }
            assert!(check(&receipt.replacen('{', r#"{"exit_code": 1,"#, 1)).is_err());
        }
    }
}
