#!/bin/sh
# A vendor's tool that knows only names. Its machines are files in $BOXES.
set -eu
case $1 in
  new) : >"$BOXES/$2" ;;
  rm) rm "$BOXES/$2" ;;
  ls) find "$BOXES" -type f | jq -Rn '[inputs | split("/") | last]' ;;
esac
