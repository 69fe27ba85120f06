# shellcheck shell=sh disable=SC2317,SC2329
# A checkpoint's work on the runner. Each part of the output ends with the mark, a status and any complaints.

# checkpoint ACTION MARK NAME FOLDER PATIENCE ARGUMENT [HELPER]...
checkpoint() {
  action=$1 mark=$2 state=$PWD/.crabbox/$3 workspace=$PWD/$3 patience=$5 argument=$6
  aim "$4"
  shift 6
  # Fewer and longer reads and writes, for GNU tar.
  export TAR_OPTIONS=--blocking-factor=256
  helper=
  for digest; do
    digest=${XDG_CACHE_HOME:-$HOME/.cache}/crabbox/runner/$digest
    [ ! -x "$digest" ] || [ ! -s "$digest" ] || helper=$digest
  done
  echo "${mark}0"
  part mkdir -p "$state"
  exec 9>>"$state/lock"
  part await_lock
  trap 'rm -f "$state/holder"' EXIT
  [ "$action" != unpack ] || mkdir -p "$path" 2>/dev/null
  path=$(physical "$path")
  part printf '%s\0' "$path" "$workspace" "$(physical "$HOME")" "$helper"
  "$action"
}

# aim FOLDER: sets $path. A relative one is from the workspace, and an empty one is that.
aim() {
  # shellcheck disable=SC2088
  case $1 in '') path=$workspace ;; /*) path=$1 ;; '~' | '~/'*) path=$HOME${1#'~'} ;; *) path=$workspace/$1 ;; esac
}
physical() { (cd -P "$1" 2>/dev/null && pwd) || printf %s "$1"; }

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
inflate() { if [ -n "$helper" ]; then "$helper" gunzip "$length"; else head -c "$length" | gzip -d; fi; }
# both FIRST SECOND: a pipe that fails if either does.
both() {
  rm -f "$state/piped"
  { ("$1") && : >"$state/piped"; } | "$2" && rm "$state/piped" 2>/dev/null
}
show_ledger() { [ ! -f "$state/ledger" ] || deflate <"$state/ledger"; }

locate() { :; }

pack() {
  part show_ledger
  read -r _ && part both pack_files deflate
}
pack_files() {
  cd "$path" 2>/dev/null || fail "there is no folder $path yet" || return
  # Whole seconds could make a build's output look as new as a later edit.
  set -- --format=posix --pax-option=delete=atime,delete=ctime
  # GNU tar's status for a file that changed while it was read, such as a log.
  tolerated=1
  tar "$@" -cf /dev/null -T /dev/null 2>/dev/null || { tolerated=0 && set --; }
  if [ -e .crabbox/env ] || [ -e .crabbox/scripts ] || [ -e .crabbox-restore ]; then
    # Forwarded variables and uploaded scripts stay behind, and not every tar can exclude.
    for name in ./* ./.[!.]* ./..?* ./.crabbox/* ./.crabbox/.[!.]*; do
      case $name in ./.crabbox | ./.crabbox/env | ./.crabbox/scripts | ./.crabbox-restore) continue ;; esac
      if [ -e "$name" ] || [ -L "$name" ]; then set -- "$@" "$name"; fi
    done
  elif [ "$tolerated" = 1 ] && [ -d .git ]; then
    # Its large packs go last, so that they travel while a restore still writes the small files.
    set -- "$@" --anchored --exclude=./.git . .git
  else
    set -- "$@" .
  fi
  tar -cf - "$@" || [ $? = "$tolerated" ]
}

# Nothing changes until the laptop says that what has arrived was all.
unpack() {
  stage=$path/.crabbox-restore
  [ "$path" != "$workspace" ] || stage=$state/stage
  part show_ledger
  read -r length || exit
  trap 'erase "$stage"; rm -f "$state/holder"' EXIT
  part receive
  read -r _ && part place
}
receive() { erase "$stage" && mkdir "$stage" && both inflate extract; }
extract() { tar -xpof - -C "$stage" && cat >/dev/null; }

# The stream may have begun with the ledger as it will be, and with what that lacks until the files are in place.
place() {
  [ -f "$stage/.crabbox-ledger" ] || { "$argument"; return; }
  mv -f "$stage/.crabbox-ledger" "$state/restored" && erase "$state/plain" &&
    cat "$state/restored" "$stage/.crabbox-meanwhile" >"$state/ledger.new" && rm "$stage/.crabbox-meanwhile" &&
    mv -f "$state/ledger.new" "$state/ledger" && "$argument" && mv -f "$state/restored" "$state/ledger"
}
replace() {
  for old in "$path"/* "$path"/.[!.]* "$path"/..?*; do [ "$old" = "$stage" ] || erase "$old" || return; done
  for new in "$stage"/* "$stage"/.[!.]* "$stage"/..?*; do
    # A folder must be writable to move.
    if is_folder "$new" && [ ! -w "$new" ]; then chmod u+w "$new" && mv "$new" "$path" && chmod u-w "$path/${new##*/}"
    elif [ -e "$new" ] || [ -L "$new" ]; then mv "$new" "$path"
    fi || return
  done
  rmdir "$stage"
}
overlay() {
  # What tar would stop at: a folder that cannot be written, and one where a file goes.
  # shellcheck disable=SC2016
  (cd "$stage" && find . -type d ! -perm -200 -exec sh -c 'for it; do chmod u+w "$0/$it"; done' "$path" {} +
    find . ! -type d -exec sh -c 'for it; do [ ! -d "$0/$it" ] || rm -rf "$0/$it"; done' "$path" {} +) 2>/dev/null
  from() { tar -cf - -C "$stage" .; }
  into() { tar -xpof - -C "$path"; }
  both from into && erase "$stage"
}

# On a machine made from an image, moves the source's folder to this lease, with what sync knows of it.
relocate() {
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
