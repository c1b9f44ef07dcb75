"""The settings of an experiment, and how they are merged from files and options.

Start at `BenchmarkConfig` in `config.py`, which lists every setting. `layers.py` merges their
sources. `forms.py` names the forms that the setting `arms` may ask for, and `servers.py` holds the
options that only the command line may give.
"""
