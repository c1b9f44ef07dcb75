"""`verify PATH` sets a server, a folder or a file against the adapter in plain PEFT."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import typer

from adapterbench.commands.options import ApiKeyEnv, LlamaServerFlag
from adapterbench.commands.study import Folder, Study, adapter_arm, section_document
from adapterbench.errors import InputError
from adapterbench.experiment.arms import ADAPTER
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.idle import ENERGY
from adapterbench.experiment.loading import load_for_transformers
from adapterbench.hub import MODEL_FILE
from adapterbench.schema.events import Measurements, Verified
from adapterbench.schema.result import Result
from adapterbench.schema.verification import Verification
from adapterbench.settings.layers import Layer
from adapterbench.settings.servers import ServerOptions
from adapterbench.stats.samples import BASE
from adapterbench.storage.fingerprint import without_local_paths
from adapterbench.views.document import Block, Grid, Paragraph
from adapterbench.views.summary import StudyView
from adapterbench.views.text import counted, number

_OF_TIMING = ("arms", "time_budget_s", "num_inference_runs", "max_new_tokens", "prompt_tokens")


@dataclass(frozen=True)
class VerifyOptions:
    against: Path | None
    """The folder or the GGUF file to check, where it is no running server."""
    weight_bits: int | None


def plan(
    overrides: list[Layer],
    trust_remote_code: bool,
    path: Folder,
    endpoint: Annotated[
        str | None, typer.Option(metavar="URL", help="Check a running OpenAI-compatible server.")
    ] = None,
    adapter_name: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The adapter or the merged model, as it is served."),
    ] = None,
    base_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="Its base there, if the server does not say.")
    ] = None,
    api_key_env: ApiKeyEnv = None,
    against: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER_OR_GGUF", help="Check a merged model's folder or GGUF file."),
    ] = None,
    weight_bits: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=2, max=32, help="The bits of its weights, if it does not say."
        ),
    ] = None,
    llama_server: LlamaServerFlag = None,
) -> Experiment:
    """Say whether a server, a merged folder or a GGUF file is the model that was trained.

    It sends 12 prompts, from your rows if you give any, as in --set dataset=eval.jsonl. It compares
    their tokens, the log-probabilities of up to 24 new tokens, and where the answers stop with
    those of plain PEFT. It takes only text generation.

    The tolerance is 2.5 times the noise, and at least 0.02. The noise is the distance between the
    served base and PEFT's. Where no base is served, it is the distance between the trained model
    and itself in the server's precision, and a wrong base then shows as wrong weights.

    PEFT runs in float32 on the CPU, since the server may fill the card. For a large base, add --set
    dtype=bfloat16 or --set device=cuda.

    Exits 0 only if the model is verified. It could not tell if the server gives no
    log-probabilities, or if the adapter's whole effect is under twice the tolerance.
    """
    if (endpoint is None) == (against is None):
        raise InputError(
            "Name one thing to verify: --endpoint URL with --adapter-name NAME, or --against "
            "FOLDER_OR_GGUF."
        )
    server = ServerOptions(
        url=endpoint,
        base_name=base_name,
        adapter_names=[adapter_name] if adapter_name else (),
        key_variable=api_key_env,
    )
    server.layers(needs_base_name=False)
    if against:
        against = _model_at(against)
    is_gguf = against is not None and against.is_file()
    if llama_server and not is_gguf:
        raise InputError("--llama-server: is needed only to check a GGUF file. Remove it.")
    if weight_bits and against:
        raise InputError("--weight-bits: the files say that themselves. Remove it.")
    experiment = load_for_transformers(path, overrides, trust_remote_code)
    adapter = adapter_arm(experiment, "verify")
    if not (adapter.adapter and adapter.adapter.weights):
        raise InputError(f"{path}: has no trained weights, so there is nothing to verify.")
    if experiment.settings.task != "text-generation":
        raise experiment.error("task", 'verify takes only "text-generation".')
    if experiment.settings.untrained:
        raise experiment.error("random_weights", "there is no trained model. Turn it off.")
    return replace(
        experiment.changed(engine="transformers"),
        command="verify",
        study_arms=[experiment.preset(BASE), adapter],
        options=VerifyOptions(against=against, weight_bits=weight_bits),
        server=replace(server, program=llama_server),
    )


def _model_at(given: Path) -> Path:
    """Returns the folder of a model or a GGUF file. A folder may hold such a file instead."""
    path = given.expanduser().absolute()
    if (path / MODEL_FILE).is_file() or (path.is_file() and path.suffix == ".gguf"):
        return path
    files = list(path.glob("*.gguf"))
    if len(files) == 1:
        return files[0]
    raise InputError(
        f"--against {given}: is neither a .gguf file nor a folder with a {MODEL_FILE}. To check an "
        "unmerged adapter, serve it and give --endpoint."
    )


def _analyse(experiment: Experiment, measured: Measurements, result: Result) -> None:
    event = measured.last(Verified)
    found = event.verification.model_copy() if event else Verification()
    found.target = without_local_paths(found.target, experiment.root)
    result.verification = found
    result.generation_info.arms[ADAPTER].verification = None
    result.generation_info.rows_to_score = None


def conclusion(result: Result) -> str | None:
    found = result.verification
    if not (found and found.target):
        return None
    if found.verified:
        return f"Verified: {found.target} is the trained model."
    if found.verified is None:
        return f"Could not tell whether {found.target} is the trained model: {found.finding}."
    return f"Not verified: {found.target} is not the trained model, since {found.finding}."


def describe(result: Result) -> list[Block]:
    found = result.verification or Verification()
    blocks: list[Block] = [Paragraph(f"Next: {found.fix}")] if found.fix else []
    if found.identical_answers is not None:
        blocks.append(
            Paragraph(f"{found.identical_answers:.0%} of its answers are exactly PEFT's.")
        )
    if found.distance is None:
        return blocks
    distances = {
        "From the trained model": found.distance,
        f"Noise, from {found.noise_from}": found.noise,
        "Tolerance": found.tolerance,
        "The adapter's whole effect": found.effect,
    }
    return [
        *blocks,
        Grid(["Distance", "Nats"], [[what, number(value, 3)] for what, value in distances.items()]),
        Paragraph(
            "A distance is the root mean square of the differences in log-probability, at "
            f"{found.places} generated tokens of {counted(found.prompts, 'prompt')}."
        ),
    ]


STUDY = Study(
    plan=plan,
    analyse=_analyse,
    view=StudyView(
        title="Verifying {}", describe=describe, conclusion=conclusion, has_own_times=True
    ),
    document=lambda experiment, outcome: section_document("verification", outcome),
    passed=lambda result: bool(result.verification and result.verification.verified),
    idle=("adapter_counts", "energy", *ENERGY, *_OF_TIMING),
)
