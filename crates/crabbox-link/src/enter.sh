# shellcheck shell=sh disable=SC2088
# enter_lease WORK_ROOT LEASE: goes to the lease's folder, which is private to this user.
enter_lease() {
  case $1 in
    '') if [ -d /work/crabbox ] && [ -w /work/crabbox ]; then set -- /work/crabbox "$2"; else set -- ~/crabbox "$2"; fi ;;
    /*) ;;
    '~' | '~/'*) set -- ~/"${1#'~'}" "$2" ;;
    *) set -- ~/"$1" "$2" ;;
  esac
  [ -d "$1/$2" ] || { mkdir -p "$1" && mkdir -m 700 "$1/$2"; } || [ -d "$1/$2" ] && cd -P "$1/$2" || return
}
