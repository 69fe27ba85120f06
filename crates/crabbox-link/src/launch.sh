# shellcheck shell=sh
# Becomes the helper, installing it on a miss, or else hands the stream to plain mode.
say() { printf '\036crabbox:%s\n' "$*"; }

# The laptop has sent its first request already, hoping for the helper. Its mark follows that.
skip_to_mark() {
  while LC_ALL=C IFS='' read -r line; do [ "$line" = "$mark" ] && return; done
  exit 1
}

# install_helper PLATFORM SIZE: fails with the reason in $unfit.
install_helper() {
  draft=$helper.$$
  unfit="programs cannot be stored and run in $helpers"
  mkdir -p "$helpers" && echo >"$draft" && chmod 700 "$draft" && "$draft" </dev/null || return
  find "$helpers" -type f -mtime +30 -exec rm -f {} +
  if command -v gunzip >/dev/null; then say "upload-gzip $1"; else say "upload $1"; fi
  skip_to_mark
  read -r unpack length
  head -c "$length" | { "$unpack" >"$draft" || cat >/dev/null; }
  [ "$(wc -c <"$draft")" -eq "$2" ] || return
  unfit=$refusal
  case $("$draft" </dev/null) in *crabbox:helper*) mv -f "$draft" "$helper" ;; *) : >"$helper.unfit"; return 1 ;; esac
}

# launch MARK [PLATFORM DIGEST SIZE]...
launch() {
  mark=$1 helpers=${XDG_CACHE_HOME:-$HOME/.cache}/crabbox/runner refusal='the helper does not run there'
  platform=$(uname -sm)
  unfit="there is no helper for $platform"
  shift
  while [ $# -gt 0 ] && [ "$1" != "$platform" ]; do shift 3; done
  if [ $# -gt 0 ]; then
    helper=$helpers/$2 unfit=$refusal
    [ -x "$helper" ] && [ -s "$helper" ] && exec "$helper"
    [ ! -e "$helper.unfit" ] && install_helper "$1" "$3" 2>/dev/null && exec "$helper"
    rm -f "$helper.$$"
  fi
  say "plain $unfit"
  skip_to_mark
  # shellcheck disable=SC2034
  crabbox_newline='
'
  LC_ALL=C IFS='' read -r line && eval "$line"
}
