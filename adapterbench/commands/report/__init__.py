"""`report`: stored results as one page, or as Markdown, CSV or a chart."""
