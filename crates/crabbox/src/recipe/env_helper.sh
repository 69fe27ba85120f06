# shellcheck shell=sh
# install_helper WORKSPACE NAME EXPORTS: leaves a command that runs others with these variables.
# Only builtins see the values, so they are in no process's arguments.
install_helper() {
  umask 077
  # A link from the checkout could send the values anywhere.
  # shellcheck disable=SC2016
  if cd "$1" && ! [ -L .crabbox ] && ! [ -L .crabbox/env ] && mkdir -p .crabbox/env && cd .crabbox/env &&
    rm -f -- "$2" "$2.env" .gitignore && echo '*' >.gitignore && printf %s "$3" >"$2.env" &&
    printf '%s\n' '#!/bin/sh' \
      '[ $# -gt 0 ] || { echo "usage: $0 COMMAND [ARGUMENT]..." >&2; exit 64; }' \
      'cd -- "$(dirname -- "$0")/../.." || exit' \
      ". .crabbox/env/$2.env" \
      'exec "$@"' >"$2" && chmod 700 "./$2"
  then
    echo "env helper remote=.crabbox/env/$2 usage='./.crabbox/env/$2 <command>'" >&2
  else
    printf 'cannot write .crabbox/env/%s\nhint: .crabbox must be a folder that can be written, and not a link\n' "$2" >&2
    return 7
  fi
}
