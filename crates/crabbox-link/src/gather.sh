# shellcheck shell=sh
# Sends the files that a run has left. It needs only the shell, `head` and `readlink`, as an image may lack find and tar.
IFS=

# Whether no other run has had the workspace since.
is_ours() { read -r last <"$state/began" && [ "$last" = "$run" ]; }
say() { printf '%s%s\n' "$mark" "$1"; }

# begin MARK RUN_ID NAME
begin() {
  mark=$1 run=$2 state=$PWD/.crabbox/$3
  is_ours || { say taken; exit; }
  cd "./$3" || exit
}
finish() { if is_ours; then say end; else say taken; fi; }

# want NUMBER KIND MOST_BYTES PATH
want() {
  number=$1 kind=$2 limit=$3
  case $kind:$4 in
    file:/*) offer "$4" ;;
    file:*) offer "./$4" ;;
    *) walk ./ "$4" ;;
  esac
}

offer() {
  [ "$kind" != reports ] || case ${1##*/} in junit*.xml | TEST-*.xml | results.xml) ;; *) return ;; esac
  [ -f "$1" ] || return
  age=new mode=plain
  # shellcheck disable=SC3013
  [ ! "$state/started" -nt "$1" ] || age=old
  [ "$kind:$age" != reports:old ] || return
  [ ! -x "$1" ] || mode=program
  say "$number $age $mode"
  printf '%s\0' "$1"
  if stays_inside "$1"; then head -c "$limit" "$1"; say $?; else say outside; fi
}

# Only the user can name an absolute path, and a repository can bring links.
stays_inside() {
  case $1 in /*) return ;; esac
  part=$1
  while [ ! -L "$part" ]; do case $part in */*) part=${part%/*} ;; *) return 0 ;; esac; done
  case $(readlink -f "$1") in "$(pwd -P)"/*) ;; *) return 1 ;; esac
}

is_hidden() {
  case $kind:${1##*/} in *:. | *:.. | *:.git | *:.crabbox | reports:node_modules) ;; *) return 1 ;; esac
}

# walk FOLDER/ GLOB. A leading star matches a dot too, and ** follows no link.
walk() {
  case $2 in
    '**') walk "$1" '**/*' ;;
    '**/'*)
      walk "$1" "${2#*/}"
      for entry in "$1"*/ "$1".*/; do
        is_hidden "${entry%/}" || [ -L "${entry%/}" ] || [ ! -d "$entry" ] || walk "$entry" "$2"
      done ;;
    *)
      step=${2%%/*} dotted=.
      case $step in '*'*) dotted=.$step ;; esac
      for entry in "$1"$step "$1"$dotted; do
        is_hidden "$entry" || case $2 in
          */*) [ ! -d "$entry" ] || walk "$entry/" "${2#*/}" ;;
          *) offer "$entry" ;;
        esac
      done ;;
  esac
}
