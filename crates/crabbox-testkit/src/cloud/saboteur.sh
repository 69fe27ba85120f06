#!/bin/sh
# saboteur FOLDER PROGRAM...: runs a provider's program, and spoils the call as the files in FOLDER say.
folder=$1 input=
shift
case $2 in
  run | new) step=create ;;
  rm) step=delete ;;
  ps | ls) step=list ;;
  '') input=$(cat) step=$(printf '%s' "$input" | jq -r '{acquire: "create", release: "delete"}[.operation] // .operation') ;;
  *) exec "$@" ;;
esac
echo "$step" >>"$folder/calls"
fault=$(cat "$folder/$step" 2>/dev/null)
case $fault in *once) rm "$folder/$step" ;; esac
call() { printf '%s' "$input" | "$@"; }
case $fault in
  refuse*) echo 'the provider says no' >&2; exit 1 ;;
  lose-reply*) call "$@" >/dev/null; kill -KILL $$ ;;
  fail-late*) call "$@" >/dev/null; exit 1 ;;
  crash-before*) kill -KILL "$PPID" ;;
  crash-after*) call "$@" >/dev/null; kill -KILL "$PPID" ;;
  crash-during*) kill -KILL "$PPID"; sleep 1; call "$@" ;;
  slow*) sleep 1; call "$@" ;;
  *) call "$@" ;;
esac
