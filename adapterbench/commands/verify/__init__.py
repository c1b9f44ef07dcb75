"""`verify`: says whether a running server, a merged folder or a GGUF file is the trained model.

`command.py` reads the arguments and shows the verdict. `passes.py` opens what is to be checked, and
hands it to `adapterbench.engines.verifying`.
"""
