//! The keys of openclaw/crabbox that may have no declaration here. None is ever taken for a typo.
//!
//! A key that has a declaration is read by that, whatever stands here.

/// These matter only to a provider or a command that refuses by itself, so they pass in silence.
const WITHOUT_BEARING: &str = "
    agentSandbox anthropicSandboxRuntime appleContainer appleVM appleVZ asciiBox aws awsLambdaMicroVM azure
    azureDynamicSessions blacksmith blaxel cloudRunSandbox cloudflare cloudflareDynamicWorkers cloudflareSandbox
    codeSandbox coder crownest cua cubeSandbox daytona digitalocean dockerSandbox e2b exeDev fastapiCloud
    firecracker freestyle gcp githubCodespaces hostinger hyperv incus islo kubevirt lambda linode lume
    modal morph multipass mxc namespace namespaceInstance nebius nomad nvidiaBrev openComputer
    openSandbox orgo ovh parallels phala proxmox railway runpod scaleway sealosDevbox semaphore smolvm sprites
    superserve tart tencentcloud tenki tensorlake unikraftCloud upstashBox vast vercelSandbox vultr wandb
    windowsSandbox xcpNg
    cache desktopEnv hostId shard external.routingFile
    capacity.availabilityZones capacity.fallback capacity.hints capacity.market capacity.regions
    capacity.strategy windows.mode
    broker.autoWebVNC broker.loginRedirectOrigins
    actions.ephemeral actions.fields actions.job actions.ref actions.repo actions.runnerLabels
    actions.runnerVersion
    tailscale.authKeyEnv tailscale.exitNode tailscale.exitNodeAllowLanAccess tailscale.hostnameTemplate
    tailscale.tags
    jobs.*.actions jobs.*.desktopEnv jobs.*.hydrate.githubRunner jobs.*.hydrate.keepAliveMinutes
    jobs.*.hydrate.waitTimeout
    jobs.*.capacity.availabilityZones jobs.*.capacity.fallback jobs.*.capacity.hints jobs.*.capacity.regions
    jobs.*.capacity.strategy";

/// A run differs for the lack of these, so the user is told.
const MISSED: &str = "
    actions.workflow browser code desktop tailscale.enabled tailscale.network
    jobs.*.browser jobs.*.code jobs.*.desktop jobs.*.hydrate.actions";

pub const VARIABLES: [&str; 5] =
    ["CRABBOX_ACTIONS_WORKFLOW", "CRABBOX_BROWSER", "CRABBOX_CODE", "CRABBOX_DESKTOP", "CRABBOX_TAILSCALE"];

/// Each key below `prefix`, and whether it is missed.
pub fn below(prefix: &str) -> impl Iterator<Item = (&'static str, bool)> {
    let keys = |list: &'static str, is_missed| list.split_ascii_whitespace().map(move |key| (key, is_missed));
    let all = keys(MISSED, true).chain(keys(WITHOUT_BEARING, false));
    all.filter_map(move |(key, is_missed)| {
        Some((key.strip_prefix(prefix).filter(|it| !it.contains('*'))?, is_missed))
    })
}
