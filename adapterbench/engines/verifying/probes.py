"""Chooses the prompts of a check: the user's own if there are any, and else a few of ours."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

from adapterbench.answers.questions import Layout
from adapterbench.data.prompts import Conversation
from adapterbench.engines.transformers.tasks.answering import AnsweringInText
from adapterbench.engines.transformers.tasks.prompting import Prompter, messages_and_tools
from adapterbench.engines.verifying.responses import Probe
from adapterbench.errors import InputError
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.experiment import Experiment

_COUNT = 12
_ANSWER_TOKENS = 24
# These differ in topic and in layout, since a tokenizer goes wrong on digits, spaces or accents.
_OWN_PROMPTS = (
    "Why does bread rise?",
    "What is 1284 plus 377?",
    "Name three rivers in Peru.",
    "Finish this:\n\ndef area(width, height):\n    return",
    "My parcel hasn't come. What should I do?",
    "Translate to English: le café est fermé.",
    'Is this valid JSON? {"id": 7, "tags": ["a", "b"]}',
    "Write one line about the sea.",
    "SELECT name FROM users WHERE age > 30; What does it do?",
    "Say yes or no: is a whale a fish?",
    "Summarise: The meeting was moved from Monday to Friday, at 10:45.",
    "How do I boil an egg?",
)


@dataclass(frozen=True)
class Probes:
    """The probes of a check, with what is needed to read the responses."""

    items: list[Probe]
    tokenizer: Any = None
    ends: frozenset[int] = frozenset()
    """The tokens at which the trained model has finished its answer."""
    layout: Layout = field(default_factory=Layout)

    @property
    def unforced(self) -> list[Probe]:
        return [probe for probe in self.items if probe.forced_end is None]

    def shortened(self, count: int, tokens: int) -> list[Probe]:
        """Returns the `count` shortest probes, each for at most this many new tokens."""
        shortest = sorted(self.unforced, key=lambda probe: len(probe.ids))[:count]
        return [replace(probe, limit=tokens) for probe in shortest]


def probes_for_generating(workload: AnsweringInText, adapter: AdapterSpec | None) -> Probes:
    """Returns the probes for a model that writes text. The last one forces an end token."""
    prompter = workload.prompter
    items = text_probes(workload.experiment, prompter, workload.context)
    first = items[0]
    layout = workload.questioner.layout_of_chats() if first.messages else Layout()
    ends = workload.end_tokens(adapter, in_chat=first.messages is not None)
    if ends:
        items.append(replace(first, limit=2, forced_end=ends[0]))
    return Probes(items, prompter.tokenizer, frozenset(ends), layout)


def text_probes(
    experiment: Experiment, prompter: Prompter, context: float, limit: int = _ANSWER_TOKENS
) -> list[Probe]:
    """Returns the first prompts that fit the context, with `limit` tokens for an answer."""
    candidates = _candidates(experiment, prompter)
    usable = (replace(p, limit=limit) for p in candidates if len(p.ids) + limit < context)
    if chosen := list(islice(usable, _COUNT)):
        return chosen
    raise InputError("None of the prompts fits the model's context, with room for an answer.")


def _candidates(experiment: Experiment, prompter: Prompter) -> Iterator[Probe]:
    settings = experiment.settings
    prompts: list[str | Conversation] = [example.prompt for example in experiment.examples]
    if settings.dataset or settings.prompts_file:
        prompts += chain.from_iterable(experiment.prompts.values())
    elif settings.task == "text-generation" and _is_chat_model(experiment, prompter):
        prompts += ([{"role": "user", "content": text}] for text in _OWN_PROMPTS)
    else:
        prompts += _OWN_PROMPTS
    seen = set()
    for prompt in prompts:
        # The scoring and the timing say which rows a template refuses.
        with suppress(InputError):
            probe = probe_of(prompt, prompter)
            if probe.text not in seen:
                seen.add(probe.text)
                yield probe


def _is_chat_model(experiment: Experiment, prompter: Prompter) -> bool:
    if experiment.was_given("chat_template"):
        return experiment.settings.chat_template
    return bool(getattr(prompter.tokenizer, "chat_template", None))


def probe_of(prompt: str | Conversation, prompter: Prompter) -> Probe:
    encoded = prompter.encode_prompt(prompt)
    probe = Probe(encoded.text, encoded.ids, limit=_ANSWER_TOKENS)
    if not prompter.is_chat(prompt):
        return probe
    messages, tools = messages_and_tools(prompt)
    return replace(probe, messages=messages, tools=tools)
