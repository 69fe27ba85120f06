#!/bin/sh
# Makes a real machine on each provider in CRABBOX_LIVE_PROVIDERS, if CRABBOX_LIVE=1. See docs/providers.md.
set -eu
cd "$(dirname "$0")/.."
exec cargo xtask smoke
