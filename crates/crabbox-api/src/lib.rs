//! The coordinator's `/v1` contract and its client, and the HTTP that every client of ours shares.

pub mod http;
