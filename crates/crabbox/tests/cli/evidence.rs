//! What is kept of a run: history, test results, artifacts and receipts.
