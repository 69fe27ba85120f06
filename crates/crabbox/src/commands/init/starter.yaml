# Crabbox's settings for this repository. `crabbox config show` prints those in effect,
# and `crabbox providers` lists where commands can run. Hosts and keys belong in your
# own file, which `crabbox config path` names.

sync:
  # What Git ignores stays behind already. These do too, even if tracked.
  exclude: []

env:
  # The only variables of yours that reach a command. A final * matches a prefix.
  allow: [CI, NODE_OPTIONS]
