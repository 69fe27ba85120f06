//! What a checkout holds, and the changes that make a workspace equal to it.

mod delta;
mod git;
mod mirror;
mod pull;
mod rules;
mod scan;
mod summary;
mod transfer;
mod why;

pub use delta::Cuts;
pub use git::{Checkout, Facts};
pub use pull::Pulled;
pub use rules::{Rule, Rules};
pub use scan::{Scan, Signature};
pub use summary::{Breach, Guardrail, Limits, Size};
pub use transfer::{Destination, Options, Sent, Transfer};
pub use why::{Verdict, why};
