"""Turns a worker's events (`Measurements`) into the figures and warnings of a result.

Start at `figures.generation_info`, which draws on `raw` and `stages`. `training`, `load` and
`highest_rates` fill other sections, and `warnings` adds the warnings. `headline` and most of
`memory` read a finished result instead. The estimators themselves are in `stats`.
"""
