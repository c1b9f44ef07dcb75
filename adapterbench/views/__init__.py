"""What people read on the screen and the page. All but `progress` is made from results alone.

A view turns a result into blocks, such as paragraphs and tables. `document` defines the blocks, and
`terminal`, `markdown` and `html` draw them. Start with `document`, and then read `summary`, which
puts a run's screen together from `findings`, `grids`, `models` and `load`. `text` formats single
figures, and `charts` builds on `drawing`.
"""
