# shellcheck shell=sh
# What a user does on a runner by hand. Each step of a copy ends with a mark and its status.
say() { printf '\036crabbox:%s\n' "$*"; }
enter_workspace() { [ ! -d "./$1" ] || cd "./$1" || exit; }
login_shell() { exec "${SHELL:-$(command -v bash || echo sh)}" -l; }

# resolve PATH: sets $path to one that no tool mistakes for an option.
resolve() {
  # shellcheck disable=SC2088
  case $1 in /*) path=$1 ;; '~' | '~/'*) path=$HOME${1#'~'} ;; *) path=./$1 ;; esac
}
aim() { resolve "$1"; [ ! -d "$path" ] || path=$path/$2; }

# step COMMAND...: its complaints follow its status, since stderr can arrive late or not at all.
step() {
  { words=$("$@" 2>&1 >&3); } 3>&1
  set -- $?
  say "$1" "$(printf %s "$words" | head -c 1000 | tr '\n' ' ')"
  return "$1"
}

# take_folder TO NAME
take_folder() {
  aim "$1" "$2"
  step mkdir -p "$path" && step tar -xmof - -C "$path"
}

# take_file TO NAME SIZE MODE
take_file() {
  aim "$1" "$2"
  draft=$path.crabbox-$$
  step begin_draft && step place_draft "$3" "$4"
  rm -f "$draft"
}
begin_draft() { umask 077 && true >"$draft"; }
place_draft() {
  cat >"$draft" && [ "$(wc -c <"$draft")" -eq "$1" ] &&
    if [ -e "$path" ]; then cat "$draft" >"$path"; else chmod "$2" "$draft" && mv -f "$draft" "$path"; fi
}

give() {
  resolve "$1"
  if [ -d "$path" ]; then say folder && step tar -cf - -C "$path" .; else step give_file; fi
}
give_file() {
  size=$(wc -c <"$path") && say file "$size" "$(stat -Lc %a "$path" 2>/dev/null || stat -Lf %Lp "$path")" &&
    head -c $((size)) "$path" && [ "$(wc -c <"$path")" -ge "$size" ]
}
