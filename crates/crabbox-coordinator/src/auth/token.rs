//! A user's token: signed claims, among them the GitHub credential for rechecks, sealed.

use crabbox_api::Time;
use ring::{aead, hmac};
use serde::{Deserialize, Serialize};

use super::{decode, encode};
use crate::app::random;

pub const PREFIX: &str = "cbxu_";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Claims {
    pub jti: String,
    pub owner: String,
    pub org: String,
    pub login: String,
    pub github_credential: String,
    /// In Unix seconds.
    pub exp: i64,
}

fn signer(secret: &str) -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes())
}

/// The label has a space, which nothing that is signed has.
fn sealer(secret: &str) -> aead::LessSafeKey {
    let key = aead::UnboundKey::new(&aead::AES_256_GCM, hmac::sign(&signer(secret), b"sealing key").as_ref());
    aead::LessSafeKey::new(key.expect("a digest is as long as a key"))
}

pub fn seal(secret: &str, text: &str) -> String {
    let (nonce, mut bytes) = (random(), text.as_bytes().to_vec());
    let sealed = sealer(secret).seal_in_place_append_tag(
        aead::Nonce::assume_unique_for_key(nonce),
        aead::Aad::empty(),
        &mut bytes,
    );
    sealed.map(|()| encode([&nonce[..], &bytes].concat())).expect("it is short")
}

pub fn unseal(secret: &str, sealed: &str) -> Option<String> {
    let mut bytes = decode(sealed)?;
    let (nonce, rest) = bytes.split_first_chunk_mut()?;
    let text = sealer(secret)
        .open_in_place(aead::Nonce::assume_unique_for_key(*nonce), aead::Aad::empty(), rest)
        .ok()?;
    String::from_utf8(text.to_vec()).ok()
}

impl Claims {
    pub fn expires_at(&self) -> Time {
        Time(self.exp * 1000)
    }

    pub fn sign(&self, secret: &str) -> String {
        let claims = encode(serde_json::json!(self).to_string());
        format!("{PREFIX}{claims}.{}", encode(hmac::sign(&signer(secret), claims.as_bytes())))
    }

    /// `None` unless we have signed it and it has not expired.
    pub fn of(token: &str, secret: &str) -> Option<Self> {
        let (claims, signature) = token.strip_prefix(PREFIX)?.split_once('.')?;
        hmac::verify(&signer(secret), claims.as_bytes(), &decode(signature)?).ok()?;
        serde_json::from_slice(&decode(claims)?)
            .ok()
            .filter(|claims: &Self| claims.expires_at() > Time::now())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_holds_only_unchanged_unexpired_and_under_its_own_secret() {
        let token = |exp| {
            let [jti, owner, org, login] = ["1", "github:1", "org", "login"].map(String::from);
            Claims { jti, owner, org, login, github_credential: seal("secret", "gho_1"), exp }.sign("secret")
        };
        let good = token(Time::now().0 / 1000 + 60);
        let credential = Claims::of(&good, "secret").unwrap().github_credential;
        assert_eq!(
            (unseal("secret", &credential), unseal("other", &credential)),
            (Some("gho_1".into()), None)
        );
        assert!(Claims::of(&good, "other").is_none() && Claims::of(&token(1), "secret").is_none());
        for at in 0..good.len() {
            let mut changed = good.clone().into_bytes();
            changed[at] ^= 1;
            assert!(Claims::of(str::from_utf8(&changed).unwrap(), "secret").is_none(), "{at}");
        }
    }
}
