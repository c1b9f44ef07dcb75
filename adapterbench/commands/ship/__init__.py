"""`ship`: measures each form of one adapter, says which to deploy, and can write it to a folder.

A form is a way to deploy an adapter, such as merged or in 4 bits. Start at `command.py`, which
lists the forms, and then read `conduct.py`, which starts the workers.

- To measure: `passes.py` runs the forms in transformers, and `served.py` those in a server.
  `in_llama_cpp.py` and `in_vllm.py` build and start the latter, each as a `Host` of `host.py`.
  `first_look.py` has every form answer a few rows, so that only some need answer all.
- To write: `writing.py` fills the folder. `saving.py` saves a form, `recipe.py` writes the code
  that loads it, and `readme.py` puts that into a README. `reloading.py` runs the README's code,
  and checks what it gives.

From the workers' `events.py`, `analysis.py` works out the figures, `quality.py` judges them,
`advice.py` chooses, and `view.py` shows it all.
"""
