"""Which form to ship, in a few sentences. It claims only what the evidence supports."""

from collections.abc import Collection, Iterator, Sequence

from adapterbench.answers.scores import beats_the_base, examples_in, main_measure
from adapterbench.commands.ship.quality import (
    at_first_look,
    gain_in_loss,
    gained_far_more_than_the_margin,
)
from adapterbench.experiment.arms import ADAPTER
from adapterbench.files import MIB
from adapterbench.schema.commands import ShippedForm, Shipping
from adapterbench.schema.generation import ArmResult, GenerationInfo
from adapterbench.stats.change import Change, Verdict, judge
from adapterbench.stats.estimate import difference
from adapterbench.stats.samples import BASE
from adapterbench.views.text import binary, counted, some


def advise(found: Shipping, info: GenerationInfo, named: Sequence[str] = ()) -> None:
    """Fills in the choice, the smallest form and the advice. Forms that were named come first."""
    if info.quality_of(ADAPTER).is_not_finite:
        found.advice = "Ship nothing: the adapter's outputs are not finite. Check its weights."
        return
    if info.rows_to_score and not main_measure(info, ADAPTER):
        found.advice = "Could not tell what to ship: the adapter's answers could not be scored."
        return
    limit = found.memory_gib
    sound = [f for f in found.forms if f.keeps_quality and (f.fits or limit is None)]
    sound = [form for form in sound if form.name in named] or sound
    within = f" and fits in {limit:g} GiB" if limit else ""
    sentences = [f"No form keeps the adapter's quality{within}"]
    if any(form.could_not_tell and form.fits is not False for form in found.forms):
        sentences = [f"Could not tell which form keeps the adapter's quality{within}"]
    if sound:
        choice = _fastest(sound, info)
        found.choice = choice.name
        is_the_one_named = [choice.name] == list(named)
        is_untimed = choice.fits_only_alone or (choice.engine and choice.total_time is None)
        what = "which" if is_untimed or is_the_one_named else "the fastest form that"
        sentences = [f"Ship {choice.name}, {what} keeps the adapter's quality{within}"]
        smallest = _smallest(sound, choice)
        found.smallest = smallest.name
        size_mb = smallest.size_mb or 0
        size = binary(size_mb * MIB)
        if is_the_one_named:
            sentences.append(f"In memory it takes {size}")
        elif smallest is choice and any(0 < (f.size_mb or 0) < size_mb for f in found.forms):
            sentences.append(
                f"In memory it takes {size}. No smaller form is known to keep the quality"
            )
        elif smallest is choice:
            sentences.append(f"It is also the smallest, at {size}")
        else:
            sentences.append(f"The smallest that keeps it is {smallest.name}, at {size}")
            if smallest.engine and smallest.overhead and judge(smallest.overhead) == "slower":
                longer = f"{smallest.overhead.value:.0f}% longer than {smallest.against}"
                sentences.append(f"That one takes {longer}")
    found.advice = ". ".join([*sentences, *_cautions(found, info), *_gaps(found.forms)]) + "."


def still_to_score(found: Shipping, info: GenerationInfo, tried: Collection[str]) -> set[str]:
    """Returns the models that need all rows: those that would be advised if they kept the quality.

    The base is among them unless the loss or the first look has shown what the training gained.
    """
    hopeful = []
    for form in found.forms:
        is_open = not form.scored_in_full and form.keeps_quality is None and form.arm not in tried
        if (form.keeps_quality or is_open) and (form.fits or found.memory_gib is None):
            hopeful.append(form)
    wanted = set()
    if hopeful:
        choice = _fastest(hopeful, info)
        wanted = {f.arm for f in (choice, _smallest(hopeful, choice)) if not f.scored_in_full}
    all_have_a_loss = all(form.answer_loss is not None for form in hopeful if form.scored_in_full)
    is_shown_by_loss = gain_in_loss(info) is not None and all_have_a_loss
    is_shown_by_marks = gained_far_more_than_the_margin(at_first_look(found))
    if BASE not in tried and not (is_shown_by_loss or is_shown_by_marks):
        wanted.add(BASE)
    return wanted


def _smallest(forms: Sequence[ShippedForm], choice: ShippedForm) -> ShippedForm:
    return min(forms, key=lambda form: (form.size_mb, form is not choice, form.shift or 0))


def _fastest(forms: Sequence[ShippedForm], info: GenerationInfo) -> ShippedForm:
    """Returns the form to choose for speed.

    Times in a server are comparable only with each other, so such a form is chosen only if there
    is no other. Among forms that are judged to take the same time, the least shift decides.
    """
    in_torch = [form for form in forms if form.against == BASE]
    timed = [form for form in in_torch if not form.fits_only_alone]
    fastest = min(timed or in_torch or forms, key=lambda form: form.overhead_pct or 0)
    if not in_torch:
        # The first form in a server is the merged one, which the others are timed against.
        is_faster = fastest.overhead and judge(fastest.overhead) == "faster"
        is_among_them = forms[0].against is None
        return forms[0] if is_among_them and not is_faster else fastest

    def verdict_against(other: ShippedForm) -> Verdict | None:
        if other.name == "merged" and other.overhead is None:
            # Merged, it does the base's work. So if it could not be timed, the base stands in.
            return info.arms[fastest.name].verdict
        return _verdict(info.arms[fastest.name], info.arms[other.name])

    merged = next((form for form in in_torch if form.name == "merged"), None)
    # A form that rounds or cuts the weights is chosen over "merged" only if it is clearly faster.
    if merged and verdict_against(merged) != "faster":
        return merged
    alike = [
        form for form in timed or in_torch if form is fastest or verdict_against(form) == "same"
    ]
    return min(alike, key=lambda form: form.shift or 0)


def _verdict(arm: ArmResult, other: ArmResult) -> Verdict:
    """Judges the time of `arm` against that of `other`.

    It goes by their overheads, since the two may have run in different groups.
    """
    change = Change(0, interval=None)
    if arm.estimate and other.estimate:
        change = difference(other.estimate, arm.estimate).as_change()
    return judge(change, equal_work=arm.does_the_work_of(other))


def _cautions(found: Shipping, info: GenerationInfo) -> Iterator[str]:
    """Yields the forms to avoid, worst first, and then what limits the evidence on quality."""
    measured = [form for form in found.forms if form.size_mb]
    lossy = [form for form in measured if form.keeps_quality is False]
    lossy.sort(key=lambda form: (form.exact_match or 0, -(form.shift or 0)))
    if lossy:
        yield f"Avoid {', '.join(form.name for form in lossy)}"
    unsure = [form.name for form in measured if form.keeps_quality is None and form.scored_in_full]
    adapter = info.arms[ADAPTER].adapter
    examples = examples_in(info)
    if adapter and adapter.weights == "fresh":
        yield "The adapter is untrained, so only the times and sizes say something"
    elif examples and not any(
        beats_the_base(each, ADAPTER) for each in (info, at_first_look(found))
    ):
        yield f"The adapter does not clearly beat its base on {counted(examples, 'example')}"
    elif unsure and examples:
        yield f"There are too few examples ({examples}) to tell for {some(unsure)}"
    elif unsure:
        yield f"There is nothing to judge {some(unsure)} by"


def _gaps(forms: Sequence[ShippedForm]) -> Iterator[str]:
    """Names what "fastest" and "smallest" leave out."""
    if untimed := [form.name for form in forms if form.fits_only_alone]:
        yield f"There was memory to score {some(untimed)}, but not for the timing"
    if untried := [form.name for form in forms if form.skipped]:
        yield f"This run could not try {some(untried)}"
