# shellcheck shell=sh disable=SC1090,SC1091
# Reads the login files as `bash -l` would, but cut off from the command's streams. Then says so on
# descriptor 4, and runs the one line that arrives on descriptor 3, so that no variable is in argv.
crabbox_path=$PATH
{
  if [ "$1" = login ]; then
    shift
    [ -r /etc/profile ] && . /etc/profile
    if [ -n "$BASH_VERSION" ] && [ -r ~/.bash_profile ]; then . ~/.bash_profile
    elif [ -n "$BASH_VERSION" ] && [ -r ~/.bash_login ]; then . ~/.bash_login
    elif [ -r ~/.profile ]; then . ~/.profile
    fi
  fi
  set +aeuvx --
  trap - EXIT HUP INT QUIT PIPE TERM
} </dev/null >/dev/null 2>&1 3>&- 4>&-
# /etc/profile may have dropped what zsh, fish or the caller put on the path.
case $PATH in *"$crabbox_path"*) ;; *) PATH=$PATH:$crabbox_path ;; esac
# shellcheck disable=SC2034
crabbox_newline='
'
printf '\036crabbox:ready;' >&4
{ LC_ALL=C IFS='' read -r crabbox_line <&3 || exit; } 2>/dev/null
exec 3>&- 4>&-
eval "$crabbox_line"
