# shellcheck shell=sh
# What the runner has. Each probe prints one line, and fails if the tool is missing or does not work.

has() { command -v "$1" >/dev/null 2>&1; }

# Prints the first line that a program says.
ask() {
  has "$1" || { echo missing; return 1; }
  if has timeout; then set -- timeout 30 "$@"; fi
  said=$("$@" 2>&1)
  status=$?
  printf '%s\n' "${said:-present}" | sed -n '/./{p;q;}'
  return $status
}

raw_socket() {
  python=$(command -v python3 || command -v python) || { echo probe_missing; return 1; }
  open='import socket as s; s.socket(s.AF_INET, s.SOCK_RAW, s.IPPROTO_RAW)'
  # From the root folder, and for sudo from the system's own folders, so that nothing of the checkout is loaded.
  if (cd / && "$python" -E -S -c "$open") >/dev/null 2>&1; then echo direct
  elif (cd / && PATH=/usr/local/bin:/usr/bin:/bin && sudo -n "${python##*/}" -E -S -c "$open") >/dev/null 2>&1; then echo sudo
  else echo unavailable; return 1
  fi
}

probe() {
  case $1 in
    apt) ask apt-get --version ;;
    bubblewrap) ask bwrap --version ;;
    go) ask go version ;;
    bun | bwrap | cargo | cmake | corepack | docker | git | make | node | npm | pnpm | python | python3 | tar | uv | yarn)
      ask "$1" --version ;;
    docker-compose) ask docker compose version ;;
    docker-daemon) ask docker version --format '{{.Server.Version}}' ;;
    raw_socket) raw_socket ;;
    sudo)
      has sudo || { echo missing; return 1; }
      sudo -n true >/dev/null 2>&1 || { echo no-password-required-failed; return 1; }
      echo yes ;;
    node=*)
      got=$(ask node --version)
      case $got in "v${1#*=}".*) echo "$got" ;; *) echo "got=$got want_major=${1#*=}"; return 1 ;; esac ;;
    disk=*)
      df -Pk . | awk -v least="${1#*=}" 'NR == 2 { free = int($4 / 1048576) }
        END { print "free_gb=" free + 0 " want>=" least; exit free < least + 0 }' ;;
    # Nobody knows what another program would do with --version, so it is only looked for.
    *) command -v "$1" || { echo missing; return 1; } ;;
  esac
}

preflight() {
  printf 'remote preflight workspace=raw workdir=%s hydrate_supported=false\n' "${crabbox_root-$PWD}"
  printf 'remote preflight user=%s\nremote preflight cwd=%s\n' "$(id -un 2>/dev/null || id -u)" "$(pwd -P)"
  for tool; do printf 'remote preflight %s=%s\n' "$tool" "$(probe "$tool")"; done
}

# doctor PROFILE CHECK...
doctor() {
  profile=$1 failed=
  shift
  printf 'profile doctor profile=%s\n' "$profile"
  for check; do
    if found=$(probe "$check"); then verdict=ok; else verdict=failed failed="$failed ${check%=*}"; fi
    printf '%-7s %-16s %s\n' "$verdict" "${check%=*}" "$found"
  done
  [ -z "$failed" ] && return
  printf 'profile doctor failed for %s: image_prereq_missing:%s\n' "$profile" "$failed"
  echo 'hint: the command did not start; give the runner what it lacks, and look around with --keep-on-failure'
  return 1
}
