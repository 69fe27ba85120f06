//! Who is asking, and what that has cost.

use crate::Time;

wire! { Identity { owner: String, org: String, auth: String, admin: bool; token_expires_at: Time } }

wire! { LoginStart { poll_secret_hash: String, #[serde(rename = "loopbackRedirectURI")] loopback_redirect_uri: String, provider: String } }
wire! { LoginStarted { #[serde(rename = "loginID")] login_id: String, url: String, expires_at: Time } }
wire! { LoginPoll { #[serde(rename = "loginID")] login_id: String, poll_secret: String, browser_confirmation: String } }
wire! { LoginState {
    /// `pending`, `confirmation_required`, `complete`, `failed` or `expired`.
    status: String;
    token: String, owner: String, org: String, login: String, provider: String, token_expires_at: Time, error: String,
}}

wire! { Totals {
    leases: i64, active_leases: i64, runtime_seconds: i64,
    #[serde(rename = "estimatedUSD")] estimated_usd: f64, #[serde(rename = "reservedUSD")] reserved_usd: f64,
}}
wire! { Group { key: String, #[serde(flatten)] totals: Totals } }
wire! { Usage {
    month: String, scope: String, #[serde(flatten)] totals: Totals,
    by_owner: Vec<Group>, by_org: Vec<Group>, by_provider: Vec<Group>, by_server_type: Vec<Group>;
    owner: String, org: String,
}}
wire! {
    /// Zero is no limit.
    Limits {
        max_active_leases: i64, max_active_leases_per_owner: i64, max_active_leases_per_org: i64,
        capacity_admin_owners: Vec<String>, max_active_leases_per_capacity_admin: i64,
        #[serde(rename = "maxMonthlyUSD")] max_monthly_usd: f64,
        #[serde(rename = "maxMonthlyUSDPerOwner")] max_monthly_usd_per_owner: f64,
        #[serde(rename = "maxMonthlyUSDPerOrg")] max_monthly_usd_per_org: f64,
    }
}
wire! { UsageReport { usage: Usage, limits: Limits } }

wire! { Problem { error: String; message: String } }
