"""An experiment's prompts, as requests to a server."""

import math
import sys
from collections.abc import Iterable, Iterator

from adapterbench.answers.questions import LEAST_LIMIT
from adapterbench.engines.servers.answers import questions_for
from adapterbench.engines.servers.interface import Completion, Text
from adapterbench.engines.transformers.tasks.pretrained import Checkpoint
from adapterbench.engines.transformers.tasks.prompting import Prompter
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import Note, Report
from adapterbench.schema.generation import Prompt
from adapterbench.worker.timing.turns import Request, Requests

# The room allowed for a chat template, where there is no tokenizer to count it.
_TEMPLATE_TOKENS = 256
_SPARE_TOKENS = 2
# A check against PEFT asks short prompts of its own, which must fit too.
_LEAST_CONTEXT = 192


def as_tokens(experiment: Experiment, prompter: Prompter, context: int, report: Report) -> Requests:
    """Returns the requests with their prompts as token ids, to fit the model's `context`."""

    def room(category: str) -> int:
        left = context - _new_tokens(experiment, category) - _SPARE_TOKENS
        if left < 1:
            problem = f"leaves no room for a prompt in the model's context of {context}."
            raise experiment.error("max_new_tokens", problem)
        return left

    batches = prompter.batches(size=1, room=room, has_encoder=False, device="cpu", report=report)
    return {
        name: _requests(
            experiment, name, ((b.inputs["input_ids"][0].tolist(), b.prompt) for b in group)
        )
        for name, group in batches.items()
    }


def as_text(experiment: Experiment, report: Report) -> Requests:
    """Returns the requests with their prompts as text.

    The tokenizer of `model_id` is loaded only if a setting needs one.
    """
    settings = experiment.settings
    texts = {name: list(map(str, group)) for name, group in experiment.prompts.items()}
    if settings.prompt_tokens or settings.chat_template or settings.dataset:
        prompter = Prompter(Checkpoint(experiment), sys.maxsize)
        encoded = prompter.by_category()
        for warning in prompter.warnings():
            report(Note(warning))
        texts = {name: [prompt.text for prompt in group] for name, group in encoded.items()}
        report(
            Note(f"The prompts were shaped with the tokenizer of model_id, {settings.model_id}.")
        )
    return {
        name: _requests(experiment, name, ((text, Prompt(prompt=text)) for text in group))
        for name, group in texts.items()
    }


def longest_request(experiment: Experiment, prompter: Prompter | None) -> int:
    """Returns the length in tokens of the longest request, with its output.

    Without a tokenizer it is an upper bound, since no token is shorter than a byte.
    """
    settings = experiment.settings
    if prompter:
        longest_prompt = max(
            len(each.ids) for group in prompter.by_category().values() for each in group
        )
    elif settings.prompt_tokens:
        longest_prompt = settings.prompt_tokens
    else:
        texts = (str(prompt) for group in experiment.prompts.values() for prompt in group)
        longest_prompt = _TEMPLATE_TOKENS + max(len(text.encode()) for text in texts)
    # The empty name stands for a category that has no parameters of its own.
    categories = ["", *settings.category_generation_params]
    timed = longest_prompt + max(_new_tokens(experiment, name) for name in categories)
    return max(timed, _LEAST_CONTEXT, *_question_lengths(experiment, prompter)) + _SPARE_TOKENS


def _question_lengths(experiment: Experiment, prompter: Prompter | None) -> Iterator[int]:
    """Yields the tokens that each scored question needs, with room for its answer."""
    chosen = experiment.settings.answer_max_tokens
    if prompter:
        for question in questions_for(experiment, prompter, math.inf, lambda event: None):
            layout = question.layout
            may_think = layout.starts_in_thought or layout.thought is not None
            yield len(question.asked) + question.limit(chosen, is_thinking=may_think)
    elif experiment.scores_answers:
        for example in experiment.examples:
            size = len(f"{example.prompt}{example.answer}{example.answer}".encode())
            yield _TEMPLATE_TOKENS + size + (chosen or LEAST_LIMIT)


def _new_tokens(experiment: Experiment, category: str) -> int:
    return int(experiment.settings.generation_params(category)["max_new_tokens"])


def _requests(
    experiment: Experiment, category: str, prompts: Iterable[tuple[Text, Prompt]]
) -> list[Request]:
    new_tokens = _new_tokens(experiment, category)
    return [
        Request(
            category, index, size=len(text), payload=Completion(text, new_tokens), prompt=described
        )
        for index, (text, described) in enumerate(prompts)
    ]
