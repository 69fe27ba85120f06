-- For both SQLite and PostgreSQL. Times are Unix milliseconds, and `doc` is JSON.
CREATE TABLE replicas (id TEXT PRIMARY KEY, seen_at BIGINT NOT NULL);

CREATE TABLE leases (
  id TEXT PRIMARY KEY, owner TEXT NOT NULL, org TEXT NOT NULL, provider TEXT NOT NULL, state TEXT NOT NULL,
  live_slug TEXT, created_at BIGINT NOT NULL, due_at BIGINT NOT NULL, doc TEXT NOT NULL
);
CREATE INDEX leases_by_age ON leases (created_at);
CREATE INDEX leases_by_state ON leases (state, created_at);
CREATE INDEX leases_by_owner ON leases (owner, created_at);
CREATE INDEX leases_by_owner_and_state ON leases (owner, state, created_at);
CREATE INDEX leases_by_org ON leases (org, created_at);
CREATE INDEX leases_by_org_and_state ON leases (org, state, created_at);
CREATE INDEX leases_by_provider ON leases (provider, created_at);
CREATE INDEX leases_by_provider_and_state ON leases (provider, state, created_at);
CREATE INDEX leases_by_slug ON leases (live_slug, owner) WHERE live_slug IS NOT NULL;
CREATE INDEX leases_by_due ON leases (due_at);

CREATE TABLE shares (
  lease_id TEXT NOT NULL, grantee TEXT NOT NULL, state TEXT NOT NULL, created_at BIGINT NOT NULL, PRIMARY KEY (lease_id, grantee)
);
CREATE INDEX shares_by_grantee ON shares (grantee, created_at);
CREATE INDEX shares_by_grantee_and_state ON shares (grantee, state, created_at);

-- Sums over the leases, kept with each change, so that no cap or report reads them all.
CREATE TABLE counters (name TEXT PRIMARY KEY, amount BIGINT NOT NULL);
CREATE TABLE tallies (
  month TEXT NOT NULL, owner TEXT NOT NULL, org TEXT NOT NULL, provider TEXT NOT NULL, server_type TEXT NOT NULL,
  leases BIGINT NOT NULL, active BIGINT NOT NULL, running BIGINT NOT NULL, seconds BIGINT NOT NULL,
  rate BIGINT NOT NULL, cost BIGINT NOT NULL, committed BIGINT NOT NULL,
  PRIMARY KEY (month, owner, org, provider, server_type)
);

CREATE TABLE runs (
  id TEXT PRIMARY KEY, owner TEXT NOT NULL, org TEXT NOT NULL, lease_id TEXT NOT NULL, lease_owner TEXT NOT NULL,
  state TEXT NOT NULL, started_at BIGINT NOT NULL, doc TEXT NOT NULL
);
CREATE INDEX runs_by_age ON runs (started_at);
CREATE INDEX runs_by_state ON runs (state, started_at);
CREATE INDEX runs_by_owner ON runs (owner, started_at);
CREATE INDEX runs_by_owner_and_state ON runs (owner, state, started_at);
CREATE INDEX runs_by_org ON runs (org, started_at);
CREATE INDEX runs_by_org_and_state ON runs (org, state, started_at);
CREATE INDEX runs_by_lease ON runs (lease_id, started_at);
CREATE INDEX runs_by_lease_and_state ON runs (lease_id, state, started_at);
CREATE INDEX runs_by_lease_owner ON runs (lease_owner, started_at);
CREATE INDEX runs_by_lease_owner_and_state ON runs (lease_owner, state, started_at);
CREATE TABLE events (run_id TEXT NOT NULL, seq BIGINT NOT NULL, doc TEXT NOT NULL, PRIMARY KEY (run_id, seq));
CREATE TABLE logs (run_id TEXT PRIMARY KEY, doc TEXT NOT NULL);

-- What matters only for a while: logins under way, revoked tokens and canceled creates.
CREATE TABLE notes (
  kind TEXT NOT NULL, name TEXT NOT NULL, source TEXT NOT NULL, expires_at BIGINT NOT NULL, doc TEXT NOT NULL,
  PRIMARY KEY (kind, name)
);
CREATE INDEX notes_by_expiry ON notes (expires_at);
