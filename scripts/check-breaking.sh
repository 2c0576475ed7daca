#!/bin/sh
# Hold protos/ against what is committed: first any uncommitted edit, and then the last commit that
# changed them against the one before. AGAINST=<commit> names another base, such as a release.
set -eu

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

check() {
    git cat-file -e "$1:protos" 2>/dev/null || return 0
    base=$(mktemp -d "$scratch/base.XXXXXX")
    git archive "$1" buf.yaml protos | tar -x -C "$base"
    buf breaking --against "$base"
}

if ! git rev-parse -q --verify HEAD >/dev/null 2>&1; then
    echo "Not a git checkout, so there are no earlier protos to compare with."
elif [ -n "${AGAINST:-}" ]; then
    git rev-parse --verify "$AGAINST^{commit}" >/dev/null
    check "$AGAINST"
else
    check HEAD
    check "$(git log -1 --format=%H -- protos)^"
fi
