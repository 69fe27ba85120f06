# shellcheck shell=sh disable=SC2154
# try_lock: the helper's own kind of lock on file 9 where a tool can take it, and else a link in $state to our process id.
try_lock() {
  if command -v flock >/dev/null; then flock -n 9
  elif command -v perl >/dev/null; then perl -e 'open(LOCK, ">>&=9"); exit !flock(LOCK, 6)'
  else
    holder=$(readlink "$state/holder") && ! kill -0 "$holder" && rm -f "$state/holder"
    ln -s $$ "$state/holder"
  fi 2>/dev/null
}

is_folder() { [ -d "$1" ] && [ ! -L "$1" ]; }

erase() {
  [ -e "$1" ] || [ -L "$1" ] || return 0
  rm -rf "$1" 2>/dev/null || { is_folder "$1" && chmod -R u+rwx "$1"; rm -rf "$1"; }
}
