#!/bin/sh
# An external provider whose "machines" are all one SSH host. It shows the protocol, and needs jq.
# A real one would create, list and delete machines where this makes, lists and removes files.
set -eu
request=$(cat)
field() { printf '%s' "$request" | jq -r "$1 // empty"; }
inventory=$(field .config.inventory)
mkdir -p "$inventory"

case $(field .operation) in
  acquire)
    file=$inventory/$(field .desired.leaseId)
    # Acquiring one lease id twice gives the same lease.
    [ -e "$file" ] || printf '%s' "$request" |
      jq '.desired + {cloudId: "one-host/\(.desired.leaseId)", status: "ready", ssh: .config.ssh}' >"$file"
    jq '{protocolVersion: 1, lease: .}' "$file"
    ;;
  resolve) jq '{protocolVersion: 1, lease: .}' "$inventory/$(field .id)" ;;
  list) find "$inventory" -type f -exec cat {} + | jq -s '{protocolVersion: 1, leases: .}' ;;
  release)
    cloud_id=$(field .expected.cloudId)
    rm -f "$inventory/${cloud_id#one-host/}"
    echo '{"protocolVersion": 1}'
    ;;
  *) echo '{"protocolVersion": 1}' ;;
esac
