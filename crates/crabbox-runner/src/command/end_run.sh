# shellcheck shell=sh
# end_run FAMILY [GROUP]: ends a process group and, where /proc shows them, the run's other processes.
end_run() {
  for signal in TERM TERM KILL; do
    members=$(grep -ls "CRABBOX_FAMILY=$1" /proc/[0-9]*/environ | cut -d/ -f3)
    alive=
    for member in ${2:+"-$2"} $members; do
      kill -s "$signal" -- "$member" 2>/dev/null || kill "-$signal" "$member" 2>/dev/null && alive=yes
    done
    [ -n "$alive" ] || return 0
    [ "$signal" = KILL ] || sleep 0.15 2>/dev/null || sleep 1
  done
}
