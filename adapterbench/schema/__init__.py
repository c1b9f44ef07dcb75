"""The result format, and the events from which a result is made.

Start at `result.Result`. Its parts are in `generation` (the figures of a run), `commands` (each
command's own section) and `concurrency` (a server under load), and all build on `sections`.
`events` holds what a worker reports while it measures.
"""
