# shellcheck shell=sh disable=SC2016,SC2329
# Plain mode's control session. It holds the workspace's lock, and runs each line that the laptop sends.

unlock_folder() { { [ -r "$1" ] && [ -w "$1" ] && [ -x "$1" ]; } || chmod u+rwx "$1"; }

# Whether only real folders lead to this one, which starts with a dot.
is_reachable() {
  way=. rest=${1#.}
  while is_folder "$way" && unlock_folder "$way"; do
    [ -n "$rest" ] || return 0
    rest=${rest#/}
    step=${rest%%/*}
    way=$way/$step rest=${rest#"$step"}
  done
  return 1
}

end_marked_run() {
  [ -f "$state/running" ] || return 0
  read -r run group <"$state/running"
  [ -z "$run" ] || end_run "$run" ${1:+"$group"}
  rm -f "$state/running"
}

# open_workspace survey|skip RUN_ID
# Prints the token, the ledger's size and the last run, the workspace's path, and the paths that have changed.
open_workspace() {
  end_marked_run || :
  erase "$state/stage" || :
  erase "$state/trash"
  is_folder "$root" || { erase "$root" && mkdir "$root"; }
  unlock_folder "$root"
  cd "$root" || return
  previous=
  [ ! -f "$state/began" ] || read -r previous <"$state/began" || :
  [ "$previous" = "$2" ] || echo "$2" >"$state/began" || :
  token=none size=0
  [ ! -f "$state/ledger" ] || size=$(wc -c <"$state/ledger")
  [ ! -f "$state/plain/token" ] || read -r token <"$state/plain/token" || token=none
  [ -f "$state/plain/seen" ] || token=none
  printf '%s %s\0%s\0%s\0' "$token" "$size" "$previous" "$root"
  [ "$1" = survey ] && [ "$token" != none ] || return 0
  sed 's/^[^|]*|//' "$state/plain/seen" | look |
    awk 'seen { if (!($0 in now)) print substr($0, index($0, "|") + 1); next } { now[$0] }' - seen=1 "$state/plain/seen"
}

# Turns paths into lines that any write changes. Folders show only their type, and packs their size.
look() {
  tr '\n' '\0' | xargs -0 stat "$stat_option" "$stat_format" 2>/dev/null |
    sed -e 's/^d[^|]*|/d|/' -e 's/^-[^ ]* \([0-9]*\) [^|]*\(|.*\/\.git\/objects\/pack\/\)/\1\2/'
}

# Waits for the disk's clock, so that no later write can get the timestamp of an earlier one.
await_tick() {
  tick() { echo >"$state/plain/tick" && stat "$stat_option" "$stat_format" "$state/plain/tick"; }
  first=$(tick)
  while [ "$(tick)" = "$first" ]; do sleep 0.002 2>/dev/null || sleep 1; done
}

# remove FOLDER NAME...
remove() {
  is_reachable "$1" || return 0
  (cd "$1" && shift && rm -f -- "$@") 2>/dev/null && return
  folder=$1
  shift
  for name; do is_folder "$folder/$name" || rm -f "$folder/$name"; done
}

prune() { ! is_reachable "$1" || rmdir "$1" 2>/dev/null || :; }

# A folder that the workspace lacks moves in whole, and the calls for what is inside it find nothing left.
place_folder() {
  [ -d "$stage/files/$1" ] || return 0
  if is_folder "$1"; then unlock_folder "$1"; else erase "$1" && mv "$stage/files/$1" "$1"; fi
}

# place FOLDER NAME...
place() {
  folder=$1
  shift
  [ -d "$stage/files/$folder" ] || return 0
  for name; do [ ! -d "$folder/$name" ] || erase "$folder/$name"; done
  (cd "$stage/files/$folder" && mv -f -- "$@" "$root/$folder/")
}

# The index arrives without this disk's metadata.
refresh_index() { ! command -v git >/dev/null || (cd "$1" && git update-index -q --refresh) >/dev/null 2>&1 || :; }

# tidy_git FOLDER NAME...
tidy_git() {
  cd "$root" && is_reachable "$1" || return 0
  folder=$1
  shift
  for name; do erase "$folder/$name"; done
}

# Every file, then an empty name, and what has changed since the last command's sync.
# Not every find can go by the change time.
list_fresh() {
  cd "$root" && newer=-cnewer || return
  find . -prune -cnewer . >/dev/null 2>&1 || newer=-newer
  find . -name .git -prune -o ! -type d -print0 2>/dev/null || :
  printf '\0'
  find . -name .git -prune -o "$newer" "$state/began" -print0 2>/dev/null || :
}

# show FOLDER NAME: a line with a file's permissions or `link`, and then its content.
show() {
  cd "$root" && is_reachable "$1" || return 0
  if [ -L "$1/$2" ]; then echo link && readlink -n "$1/$2"
  elif [ -f "$1/$2" ]; then { stat -c %a "$1/$2" 2>/dev/null || stat -f %Lp "$1/$2"; } && cat "$1/$2"
  fi
}

# commit RUN_ID FILE_COUNT TOKEN [whole|discard]
commit() {
  stage=$state/stage/$1
  [ "$(find "$stage/files" ! -type d -print0 | tr -dc '\0' | wc -c)" -eq "$2" ] ||
    { echo "the runner's disk cannot tell two synced names apart"; return 1; }
  mkdir -p "$state/plain"
  [ -f "$state/plain/token" ] || : >"$state/plain/seen"
  rm -f "$state/plain/token"
  # The ledger first says that the sync is under way, and names every path that it may leave.
  if [ -n "$4" ]; then cat "$stage/before"; else cat "$state/ledger" "$stage/before"; fi >"$stage/ledger"
  cat "$stage/ledger" "$stage/after" >"$stage/finished"
  mv -f "$stage/ledger" "$state/ledger"
  if [ "$4" = discard ]; then mv "$root" "$state/trash" && mkdir "$root" && : >"$state/plain/seen"; fi
  cd "$root" || return
  # shellcheck disable=SC1091
  . "$stage/plan"
  look <"$stage/placed" >"$stage/seen"
  [ "$(wc -l <"$stage/seen")" -eq "$(wc -l <"$stage/placed")" ] ||
    { echo "stat cannot see every synced file"; return 1; }
  awk 'seen { if (!(substr($0, index($0, "|") + 1) in gone)) print; next } { gone[$0] }' \
    "$stage/placed" "$stage/dropped" seen=1 "$state/plain/seen" >>"$stage/seen"
  mv -f "$stage/seen" "$state/plain/seen"
  mv -f "$stage/finished" "$state/ledger"
  await_tick
  echo "$3" >"$state/plain/token"
  erase "$state/stage"
  erase "$state/trash"
}

# control MARK NAME
control() {
  mark=$1 root=$PWD/$2 state=$PWD/.crabbox/$2
  export LC_ALL=C TZ=UTC
  stat_option=-c stat_format='%A %s %i %z|%n'
  stat -c %z . >/dev/null 2>&1 || stat_option=-f stat_format='%Sp %z %i %Fc|%N'
  answer() { printf '%s%s\n' "$mark" "$1"; }
  mkdir -p "$state" && exec 9>>"$state/lock" || exit
  # Each answer also finds out whether the laptop is still there.
  until try_lock; do answer queued || exit; sleep 0.05 2>/dev/null || sleep 1; done
  answer 0
  trap : PIPE
  while IFS='' read -r line; do
    (set -e; eval "$line") </dev/null 2>&1 9>&-
    answer $?
  done
  end_marked_run group
  rm -f "$state/holder"
}
