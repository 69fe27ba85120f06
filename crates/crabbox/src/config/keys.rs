//! The settings that belong to no provider.

use crabbox_core::settings::Setting;
use crabbox_core::settings::Shape::{Count, Duration, GrowingList, List, Switch, Text};
pub use crabbox_providers::CLASS;

macro_rules! declare {
    ($($name:ident = $setting:expr;)*) => {
        $(pub static $name: Setting = $setting;)*

        /// Every setting, the providers' too.
        pub fn all() -> impl Iterator<Item = &'static Setting> {
            crabbox_providers::settings().chain(crabbox_providers::SHAPE).chain([&CLASS]).chain([$(&$name),*]).chain(crate::commands::evidence::SETTINGS.iter().copied())
        }
    };
}

pub fn names_more_than_the_default(list: &str) -> bool {
    let mut names = list.split(['[', ']', ',', ' ', '"']).filter(|name| !name.is_empty());
    names.any(|name| !ENV_ALLOW.default.split(',').any(|usual| usual == name))
}

declare! {
    PROFILE = Setting::new("profile", Text, "The entry of `profiles` to use; any other name is only a label")
        .default("default").variable("CRABBOX_PROFILE").flag("profile");
    TTL = Setting::new("ttl", Duration, "How long a new lease lasts at most")
        .alias("lease.ttl").default("90m").variable("CRABBOX_TTL").flag("ttl");
    IDLE_TIMEOUT = Setting::new("idleTimeout", Duration, "How long a lease lasts unused")
        .alias("lease.idleTimeout").default("30m").variable("CRABBOX_IDLE_TIMEOUT").flag("idle-timeout");
    READY_TIMEOUT = Setting::new("lease.readyTimeout", Duration, "How long a new machine may take to become ready")
        .default("10m").variable("CRABBOX_READY_TIMEOUT");
    EXCLUDE = Setting::new("sync.exclude", GrowingList, "Patterns that do not sync").alias("sync.excludes");
    INCLUDE = Setting::new("sync.include", GrowingList, "If set, only these paths sync").alias("sync.includes");
    DELETE = Setting::new("sync.delete", Switch, "Remove synced files that the checkout no longer has")
        .default("true").variable("CRABBOX_SYNC_DELETE");
    CHECKSUM = Setting::new("sync.checksum", Switch, "Read every file on both sides to find changes")
        .default("false").variable("CRABBOX_SYNC_CHECKSUM").flag("checksum");
    GIT_SEED = Setting::new("sync.gitSeed", Switch, "Give the workspace a Git repository")
        .default("true").variable("CRABBOX_SYNC_GIT_SEED");
    FINGERPRINT = Setting::new("sync.fingerprint", Switch, "Use this side's record of the last sync")
        .default("true").variable("CRABBOX_SYNC_FINGERPRINT");
    BASE_REF = Setting::new("sync.baseRef", Text, "The ref whose merge base is sent, in place of origin's HEAD")
        .variable("CRABBOX_SYNC_BASE_REF");
    SYNC_TIMEOUT = Setting::new("sync.timeout", Duration, "How long a sync may take")
        .default("15m").variable("CRABBOX_SYNC_TIMEOUT");
    WARN_FILES = Setting::new("sync.warnFiles", Count, "Warn at this many files")
        .default("50000").variable("CRABBOX_SYNC_WARN_FILES");
    WARN_BYTES = Setting::new("sync.warnBytes", Count, "Warn at this many bytes")
        .default("5368709120").variable("CRABBOX_SYNC_WARN_BYTES");
    FAIL_FILES = Setting::new("sync.failFiles", Count, "Refuse at this many files")
        .default("150000").variable("CRABBOX_SYNC_FAIL_FILES");
    FAIL_BYTES = Setting::new("sync.failBytes", Count, "Refuse at this many bytes")
        .default("21474836480").variable("CRABBOX_SYNC_FAIL_BYTES");
    ALLOW_LARGE = Setting::new("sync.allowLarge", Switch, "Sync even past the size limits")
        .default("false").variable("CRABBOX_SYNC_ALLOW_LARGE").flag("force-sync-large");
    ENV_ALLOW = Setting::new("env.allow", List, "The variables that reach the command")
        .default("CI,NODE_OPTIONS").variable("CRABBOX_ENV_ALLOW").needs_trust(names_more_than_the_default);
    PREFLIGHT_TOOLS = Setting::new("run.preflightTools", List, "The tools that --preflight looks for")
        .default("default").variable("CRABBOX_PREFLIGHT_TOOLS").flag("preflight-tools");
    QUEUE_TIMEOUT = Setting::new("run.queueTimeout", Duration, "How long to wait for a busy workspace")
        .default("2m").variable("CRABBOX_RUN_QUEUE_TIMEOUT");
    GRACE = Setting::new("run.grace", Duration, "How long a foreground run outlasts its connection")
        .default("15m").variable("CRABBOX_RUN_GRACE");
    LINK = Setting::new("link.enabled", Switch, "Keep a background link between runs")
        .default("true").variable("CRABBOX_LINK_ENABLED");
    LINK_IDLE_TIMEOUT = Setting::new("link.idleTimeout", Duration, "How long an unused link stays")
        .default("30m").variable("CRABBOX_LINK_IDLE_TIMEOUT");
    HELPER = Setting::new("runner.helper", Switch, "Use the helper; false forces plain mode")
        .default("true").variable("CRABBOX_RUNNER_HELPER");
}
