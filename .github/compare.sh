#!/usr/bin/env bash
# Runs the experiments that differ from a git ref, and prints their diff as Markdown. The results
# on main are from another machine, so each one's old form is measured here too.
set -uo pipefail
base=$(git rev-parse --verify "$1^{commit}") || exit 2
python=${PYTHON:-$PWD/.venv/bin/python}
program=$PWD/run.py
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

git clone --quiet --shared --no-checkout . "$scratch/old"
git -C "$scratch/old" checkout --quiet --detach "$base"
# For the old checkout, the changed folders are those that differ from the new commit.
new=$(git rev-parse HEAD)
(cd "$scratch/old" && "$python" "$program" --changed "$new" --force >&2)
"$python" "$program" --changed "$base" --force >&2
ran=$?

mkdir -p "$scratch/old/temporary_results" temporary_results
if ! compgen -G 'temporary_results/*.json' >/dev/null; then
  echo "No experiment was run."
  exit "$ran"
fi
ln -s "$scratch/old/temporary_results" "$scratch/the base"
ln -s "$PWD/temporary_results" "$scratch/this change"
(cd "$scratch" && "$python" "$program" diff --markdown "the base" "this change") || exit
exit "$ran"
