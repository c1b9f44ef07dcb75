"""`report`: stored results as one page, or as Markdown, CSV or a chart.

Start with `leaderboards.py`, which sorts the results by the figures of `ranking.py`. `sections.py`
lays them out, with words from `overview.py` and with `tables.py` and `charts.py`. `formats.py`
renders that, for HTML with the `page.*` files. `published.py` and `published_view.py` add the
accuracies that PEFT publishes.
"""
