"""The measuring loop. It knows nothing of models: an arm is whatever gives it `Turns`.

Start at `time_arms` in `loop.py`. `plan.py` decides what is timed next, by the stopping rule of
`rule.py` and `goals.py`. `lockstep.py` has the arms take turns, through the interface in
`turns.py`, which `in_process.py` implements for torch.

- An arm is a model under comparison. The first is the reference, with which the others are paired.
- A generation is one input, run once by each arm. A round is one generation per category of inputs.
- A step is one unit of output, such as a token, in a phase, such as prefill or decode.
- A slice is a part of a step that is timed on its own. A turn is the slices that an arm runs
  before the next arm does.
- A pair is the same slice in an arm and in the reference.
- A slice is disturbed if other work kept it from a core for too long. `evidence.py` measures that.
- A member is one experiment of a group that is timed together and shares its reference.
"""
