# shellcheck shell=sh
# What a user does on a runner by hand. Each copy ends with a mark and its status.
say() { printf '\036crabbox:%s\n' "$*"; }
enter_workspace() { [ ! -d "./$1" ] || cd "./$1" || exit; }
login_shell() { exec "${SHELL:-$(command -v bash || echo sh)}" -l; }

# resolve PATH: sets $path to one that no tool mistakes for an option.
resolve() {
  # shellcheck disable=SC2088
  case $1 in /*) path=$1 ;; '~' | '~/'*) path=$HOME${1#'~'} ;; *) path=./$1 ;; esac
}
aim() { resolve "$1"; [ ! -d "$path" ] || path=$path/$2; }

# take_folder TO NAME
take_folder() {
  aim "$1" "$2"
  mkdir -p "$path" && tar -xmof - -C "$path"
  say $?
}

# take_file TO NAME SIZE MODE
take_file() {
  aim "$1" "$2"
  draft=$path.crabbox-$$
  (umask 077 && cat >"$draft") && [ "$(wc -c <"$draft")" -eq "$3" ] &&
    if [ -e "$path" ]; then cat "$draft" >"$path"; else chmod "$4" "$draft" && mv -f "$draft" "$path"; fi
  say $?
  rm -f "$draft"
}

give() {
  resolve "$1"
  if [ -d "$path" ]; then
    say folder && tar -cf - -C "$path" .
  else
    size=$(wc -c <"$path") && say file "$size" "$(stat -Lc %a "$path" 2>/dev/null || stat -Lf %Lp "$path")" &&
      head -c $((size)) "$path" && [ "$(wc -c <"$path")" -ge "$size" ]
  fi
  say $?
}
