# shellcheck shell=sh
# The three loads, the uptime, and in KiB the total and available memory and the total and used disk.
sample() {
  read -r load1 load5 load15 _ </proc/loadavg && read -r uptime _ </proc/uptime &&
    { read -r _ memory _ && read -r _ && read -r _ available _; } </proc/meminfo &&
    df -Pk . | { read -r _ && read -r _ disk used _ && echo "$load1 $load5 $load15 $uptime $memory $available $disk $used"; }
}

# run_shell MARK RUN_ID LAUNCHER [terminal]: brackets the login shell's output with marks on both streams.
# ssh's own status cannot tell the command's 255 from a lost link, so the last mark carries the true one.
run_shell() {
  if [ -n "$4" ]; then
    # The shell's one line must be neither echoed nor cut short. It restores these settings itself.
    crabbox_stty=$(stty -g) && export crabbox_stty && stty raw -echo
  fi
  trap : HUP INT QUIT TERM
  # What this shell would say about a signal is not the command's output.
  exec 5>&2 2>/dev/null
  [ -n "$4" ] || printf '%s\n' "$1" >&5
  printf '%s%s\n' "$1" $$
  before=$(sample)
  (export CRABBOX_FAMILY="$2"; exec sh -c "$3" 3<&0 4>&1 2>&5 5>&-)
  status=$?
  printf '%s%s;%s;%s\n' "$1" "$status" "$before" "$(sample)"
  [ -n "$4" ] || printf '%s\n' "$1" >&5
}
