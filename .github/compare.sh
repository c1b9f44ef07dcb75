#!/usr/bin/env bash
# Times the old and the new form of each experiment that differs from a git ref in one lockstep,
# and prints Markdown. One that is new, whose work changed, or whose old form does not work, is run
# on its own.
set -uo pipefail
base=$(git rev-parse --verify "$1^{commit}") || exit 2
python=${PYTHON:-$PWD/.venv/bin/python}
program=$(dirname "$0")/../run.py
worst=0

keep_worst() {
  if (($1 > worst)); then worst=$1; fi
}

changed=$("$python" "$program" check --changed "$base" --json |
  "$python" -c 'import json, sys; print(*json.load(sys.stdin)["checked"], sep="\n")')
keep_worst $?

alone=()
while IFS= read -r folder; do
  [[ -n $folder ]] || continue
  table=$("$python" "$program" compare "$base:$folder" "$folder" --threshold 1 --markdown </dev/null)
  status=$?
  if ((status == 2)) || [[ $table == *"there is no reference"* ]]; then
    alone+=("$folder")
  else
    printf '%s\n\n' "$table"
    keep_worst "$status"
  fi
done <<<"$changed"

if ((${#alone[@]})); then
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  mkdir "$scratch/no like form" "$scratch/this change"
  "$python" "$program" "${alone[@]}" --force --json |
    "$python" -c 'import json, shutil, sys
for result in json.load(sys.stdin)["results"]: shutil.copy(result["path"], sys.argv[1])' \
      "$scratch/this change"
  keep_worst $?
  program=$(realpath "$program")
  (cd "$scratch" && "$python" "$program" diff --markdown "no like form" "this change")
elif [[ -z $changed ]]; then
  echo "No experiment changed."
fi
exit "$worst"
