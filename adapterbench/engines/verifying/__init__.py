"""Checks whether a server or a folder runs the model that it should. It is no engine.

`probes.py` chooses a few prompts, and `responses.py` says what a model gives back for one.
`in_torch.py` asks a model that is loaded here, and `engines/servers/served.py` one in a server.

There are two references. `diagnosis.py` sets a model against the adapter in plain PEFT
(`trained.py`), with a tolerance from `rounding.py`, and is the place to start. `record.py` sets a
written folder against the responses that were recorded when its form was measured. Both use the
checks in `comparison.py`.
"""
