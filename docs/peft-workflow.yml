# For .github/workflows/ in PEFT's repository. Replace OWNER below with the owner of your copy of
# adapterbench. A repository variable would not do, since a fork's pull request gets none.
name: Speed, memory and outputs

on:
  pull_request:
    paths: ["src/peft/**"]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  versions:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v5
        with:
          # The checkout is the pull request merged into its base, which is the first parent.
          path: peft
          fetch-depth: 2
          persist-credentials: false
      - uses: actions/checkout@v5
        with:
          repository: OWNER/adapterbench
          path: adapterbench
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: adapterbench/constraints.txt
      - run: make -C adapterbench setup
      - name: Compare the pull request with its base
        working-directory: adapterbench
        run: >-
          .venv/bin/python run.py versions experiments --old ../peft@HEAD^ --new ../peft
          --affected --set time_budget_s=30 --markdown >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: results
          path: adapterbench/temporary_results/
          if-no-files-found: ignore
