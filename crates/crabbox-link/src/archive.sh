# shellcheck shell=sh disable=SC2317,SC2329
# A checkpoint's work on the runner. Each part of the output ends with the mark, a status and any complaints.

# checkpoint ACTION MARK NAME FOLDER PATIENCE ARGUMENT [HELPER]...
checkpoint() {
  action=$1 mark=$2 lease=$PWD state=$PWD/.crabbox/$3 workspace=$PWD/$3 patience=$5 argument=$6
  aim "$4"
  shift 6
  helper=
  for digest; do
    digest=${XDG_CACHE_HOME:-$HOME/.cache}/crabbox/runner/$digest
    [ ! -x "$digest" ] || helper=$digest
  done
  echo "${mark}0"
  part mkdir -p "$state"
  exec 9>>"$state/lock"
  part await_lock
  trap 'rm -f "$state/holder"' EXIT
  "$action"
}

# aim FOLDER: sets $path. A relative one is from the workspace, and an empty one is that.
aim() {
  # shellcheck disable=SC2088
  case $1 in '') path=$workspace ;; /*) path=$1 ;; '~' | '~/'*) path=$HOME${1#'~'} ;; *) path=$workspace/$1 ;; esac
}

part() {
  { words=$("$@" 2>&1 >&3); } 3>&1
  set -- $?
  printf '%s%s %s\n' "$mark" "$1" "$(printf %s "$words" | head -c 1000 | tr '\n' ' ')"
  [ "$1" = 0 ] || exit "$1"
}

fail() { echo "$1" >&2; return 1; }
await_lock() {
  until try_lock; do
    [ "$patience" -gt 0 ] || fail 'a run has the workspace' || return
    patience=$((patience - 1))
    sleep 1
  done
}

deflate() { if [ -n "$helper" ]; then "$helper" gzip; else gzip -1; fi; }
inflate() { if [ -n "$helper" ]; then "$helper" gunzip; else gzip -d; fi; }
# both FIRST SECOND: a pipe that fails if either does.
both() {
  rm -f "$state/piped"
  { ("$1") && : >"$state/piped"; } | "$2" && rm "$state/piped" 2>/dev/null
}

locate() { part echo "$path"; }

pack() {
  locate
  part pack_ledger
  part both pack_files deflate
}
pack_ledger() { [ "$path" != "$workspace" ] || [ ! -f "$state/ledger" ] || deflate <"$state/ledger"; }
pack_files() {
  cd "$path" 2>/dev/null || fail "there is no folder $path yet" || return
  # Whole seconds could make a build's output look as new as a later edit.
  set -- --format=posix --pax-option=delete=atime,delete=ctime
  tar "$@" -cf /dev/null -T /dev/null 2>/dev/null || set --
  [ -e .crabbox/env ] || [ -e .crabbox/scripts ] || [ -e .crabbox-restore ] || exec tar "$@" -cf - .
  # Forwarded variables and uploaded scripts stay behind, and not every tar can exclude.
  for name in ./* ./.[!.]* ./..?* ./.crabbox/* ./.crabbox/.[!.]*; do
    case $name in ./.crabbox | ./.crabbox/env | ./.crabbox/scripts | ./.crabbox-restore) continue ;; esac
    if [ -e "$name" ] || [ -L "$name" ]; then set -- "$@" "$name"; fi
  done
  tar -cf - "$@"
}

# The stream may start with the ledger, as .crabbox-ledger. Nothing changes until all of it is here.
unpack() {
  stage=$path/.crabbox-restore
  [ "$path" != "$workspace" ] || stage=$state/stage
  locate
  part receive
  part adopt_ledger
  part "$argument"
}
receive() {
  mkdir -p "$path" || return
  # Not what holds the home or the lease's own folder.
  inside=$(cd -P "$path" && pwd) || return
  for own in "$lease" "$(cd -P "$HOME" && pwd)"; do
    case $argument$own/ in replace"${inside%/}"/*) fail "refusing to clear $inside" || return ;; esac
  done
  erase "$stage" && mkdir "$stage" && both inflate extract && return
  erase "$stage"
  return 1
}
extract() { tar -xpof - -C "$stage" && cat >/dev/null; }

# Until the files are in place, the ledger must know both what was synced here and what comes.
adopt_ledger() {
  [ -f "$stage/.crabbox-ledger" ] && mv -f "$stage/.crabbox-ledger" "$state/restored" || return 0
  erase "$state/plain"
  if [ -f "$state/ledger" ]; then cat "$state/ledger" && tail -n +2 "$state/restored"; else cat "$state/restored"; fi \
    >"$state/ledger.new" && mv -f "$state/ledger.new" "$state/ledger"
}
replace() {
  for old in "$path"/* "$path"/.[!.]* "$path"/..?*; do [ "$old" = "$stage" ] || erase "$old" || return; done
  for new in "$stage"/* "$stage"/.[!.]* "$stage"/..?*; do
    # A folder must be writable to move.
    if is_folder "$new" && [ ! -w "$new" ]; then chmod u+w "$new" && mv "$new" "$path" && chmod u-w "$path/${new##*/}"
    elif [ -e "$new" ] || [ -L "$new" ]; then mv "$new" "$path"
    fi || return
  done
  [ ! -f "$state/restored" ] || mv -f "$state/restored" "$state/ledger"
  rmdir "$stage"
}
overlay() {
  (cd "$stage" && find . -type d ! -perm -200 -exec sh -c 'chmod u+w "$0/$1"' "$path" {} \;) 2>/dev/null
  from() { tar -cf - -C "$stage" .; }
  into() { tar -xpof - -C "$path"; }
  both from into && rm -f "$state/restored" && erase "$stage"
}

# On a machine made from an image, moves the source's folder to this lease, with what sync knows of it.
relocate() {
  locate
  to=$path
  aim "$argument"
  part move
}
move() {
  [ -d "$path" ] && [ ! -e "$to" ] || return 0
  mkdir -p "${to%/*}" && mv "$path" "$to" || return
  known=${path%/*}/.crabbox/${path##*/}/ledger
  [ "$to" != "$workspace" ] || [ ! -f "$known" ] || mv "$known" "$state/ledger"
}
