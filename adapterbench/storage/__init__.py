"""Where results are kept, where they came from, and whether they are current and comparable.

- To write one, start at `routing.py`. `naming.py` names it, and `provenance.py` and
  `fingerprint.py` record what was measured.
- To read one, start at `reading.py`, which applies `migrations.py`. `result_sets.py` gathers many,
  from folders or, through `repository.py`, from git.
- `staleness.py` judges a result against its folder, and `comparability.py` against another result.
- `allowances.py` keeps what `calibrate` measured on this machine.
"""
