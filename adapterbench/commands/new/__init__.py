"""`new`: writes an experiment folder.

Start with `create` in `command.py`. `origin.py` is what `--from` takes over from another folder.
"""
