"""Pure functions, with no clock or torch, that turn samples into estimates and verdicts.

Start with `samples`, which defines the words. Times then pass through `disturbance` (which pairs
count), `pairs` (their sums), `overhead` (the ratio and its variance), `estimate` (its interval) and
`change` (the verdict). `stopping` says when there are enough samples, and `trends` finds drift in
them. `answers` and `energy` estimate the figures that are not times.
"""
