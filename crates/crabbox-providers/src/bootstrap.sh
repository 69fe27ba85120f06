#!/bin/sh
# bootstrap USER KEY WORK_ROOT: root runs this once on each new machine, one from a snapshot too.
set -eu
user=$1 key=$2 work_root=$3

cd "$(getent passwd "$user" | cut -d: -f6)"
# A snapshot still lets in the lease that it was made from.
printf '%s\n' "$key" >.ssh/authorized_keys
runuser -u "$user" -- mkdir -p -- "$work_root" 2>/dev/null || install -d -o "$user" -- "$work_root"

systemctl daemon-reload
if systemctl is-active --quiet ssh.socket; then
  systemctl stop ssh.socket ssh.service
  systemctl start ssh.socket
else
  systemctl restart ssh.service || systemctl restart sshd.service
fi

# Only openclaw/crabbox needs rsync.
set --
for program in git tar rsync; do
  command -v "$program" >/dev/null || set -- "$@" "$program"
done
export DEBIAN_FRONTEND=noninteractive
tries=1
# A new machine's own updates can hold the package lists.
until [ $# = 0 ] || { apt-get update -q && apt-get install -qy --no-install-recommends ca-certificates "$@"; }; do
  [ "$tries" -lt 10 ] || exit 1
  sleep $((tries * 2))
  tries=$((tries + 1))
done

date >/var/lib/crabbox/bootstrapped
