//! The settings that describe the wanted machine, whichever provider makes it.

use crabbox_core::Result;
use crabbox_core::settings::Shape::Text;
use crabbox_core::settings::{Reach, Setting, Settings, Source};

use crate::contract::{Adapter, Feature};

pub static TYPE: Setting =
    Setting::new("serverType", Text, "The provider's own machine type, in place of the class")
        .variable("CRABBOX_SERVER_TYPE")
        .flag("type")
        .reach(Reach::Creation);
pub static CLASS: Setting = Setting::new("class", Text, "The machine's size, where the provider has sizes")
    .default("standard")
    .variable("CRABBOX_DEFAULT_CLASS")
    .flag("class")
    .reach(Reach::Creation);
pub static ARCH: Setting = Setting::new("architecture", Text, "The processor's architecture")
    .choices(&["amd64", "arm64", "x86_64", "aarch64"])
    .variable("CRABBOX_ARCH")
    .flag("arch");
pub static OS: Setting =
    Setting::new("os", Text, "The distribution, such as ubuntu:24.04").variable("CRABBOX_OS").flag("os");
pub static TARGET: Setting = Setting::new("target", Text, "The runner's operating system")
    .alias("targetOS")
    .default("linux")
    .variable("CRABBOX_TARGET")
    .flag("target");
pub static NETWORK: Setting = Setting::new("network", Text, "How the runner is reached")
    .choices(&["auto", "public", "tailscale"])
    .default("auto")
    .variable("CRABBOX_NETWORK")
    .flag("network");

/// Those that only a new lease has a use for.
pub static SHAPE: [&Setting; 3] = [&TYPE, &ARCH, &OS];

/// The type that is asked for in place of a class. One from a file or a variable yields to `--class`.
pub fn asked_type(settings: &Settings) -> Result<Option<&str>> {
    Ok(settings
        .text(&TYPE)?
        .filter(|it| !it.is_empty() && (settings.is_flag(&TYPE) || !settings.is_flag(&CLASS))))
}

impl Adapter {
    /// Refuses a machine that it cannot give, and returns the target.
    ///
    /// One file serves several providers, so there a wish that means nothing to this one is passed over.
    pub fn admit(&self, settings: &Settings) -> Result<&'static str> {
        for (setting, feature) in [
            (&TYPE, Feature::Sizes),
            (&CLASS, Feature::Sizes),
            (&ARCH, Feature::Platforms),
            (&OS, Feature::Platforms),
        ] {
            if let Some(source @ Source::Flag(_)) = settings.source(setting)
                && !self.features.contains(&feature)
            {
                return Err(self.lacks(source));
            }
        }
        let one_of = |setting: &Setting, known: &[&'static str]| {
            let (given, source) = (settings.text(setting)?.unwrap_or_default(), settings.source(setting));
            let refusal =
                || self.lacks(format!("{} {given:?} ({})", setting.key, source.unwrap_or(&Source::Default)));
            known.iter().copied().find(|known| known.eq_ignore_ascii_case(given)).ok_or_else(refusal)
        };
        one_of(&NETWORK, &["auto", "public"])?;
        if settings.source(&TARGET) == Some(&Source::Default) {
            Ok(self.targets[0])
        } else {
            one_of(&TARGET, self.targets)
        }
    }
}
