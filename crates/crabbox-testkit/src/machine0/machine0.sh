#!/bin/sh
# The stand-in for Machine0's CLI. The test has the account, and answers with shell text to run here.
call=$(mktemp -d "FOLDER/call.XXXXXX") || exit
printf '%s\0' "$@" >"$call/words"
mkfifo "$call/answer"
echo "$call" >"FOLDER/calls"
# As the real one, it can exit before all that it wrote to a pipe has arrived.
say() { if [ -p /dev/stdout ]; then printf %.9s "$1"; else printf '%s\n' "$1"; fi; }
eval "$(cat "$call/answer")"
