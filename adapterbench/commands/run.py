"""`PATH...` is a plain run: it measures experiments against their bases, with no command's name.

It imports most modules only on use, so that `--help` is quick.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

import typer

from adapterbench.commands import options
from adapterbench.errors import InputError, missing_extra
from adapterbench.spawning import cancel_head_starts, head_start

if TYPE_CHECKING:
    from adapterbench.runner.saving import Outcome
    from adapterbench.runner.selection import Selection


_USUAL_WORKER = "adapterbench.engines.transformers.passes"


def command(
    context: typer.Context,
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATH...", help="Experiment folders, or folders above some."),
    ] = None,
    assignments: options.Assignments = None,
    sweeps: Annotated[
        list[str] | None,
        typer.Option("--sweep", metavar="KEY=V1,V2", help="Run every combination of the values."),
    ] = None,
    changed: options.Changed = None,
    force: Annotated[
        bool, typer.Option("--force", help="Also run what has an up-to-date result.")
    ] = False,
    alone: Annotated[
        bool, typer.Option("--alone", help="Give each experiment a process and a base of its own.")
    ] = False,
    longer: Annotated[
        int,
        typer.Option(
            metavar="N",
            min=1,
            max=options.MOST_LONGER,
            help="Take N times the samples, for a tighter interval.",
        ),
    ] = 1,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on the workers of a Dask scheduler.")
    ] = None,
    plain_tcp: Annotated[
        bool, typer.Option("--plain-tcp", help="Allow a cluster without TLS beyond this machine.")
    ] = False,
    llama_server: options.LlamaServerFlag = None,
    vllm: options.VllmFlag = None,
    vllm_args: options.VllmArgs = None,
    endpoint: Annotated[
        str | None, typer.Option(metavar="URL", help="Measure a running OpenAI-compatible server.")
    ] = None,
    base_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="The base, as that server calls it.")
    ] = None,
    adapter_name: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="The adapter there. Give several for a mixed load."),
    ] = None,
    api_key_env: options.ApiKeyEnv = None,
    base_endpoint: Annotated[
        str | None,
        typer.Option(metavar="URL", help="A second server with LoRA off. It gets the same key."),
    ] = None,
    scorer: options.ScorerFlag = None,
    save_outputs: options.SaveOutputsFlag = None,
    keep_text: options.KeepText = False,
    as_json: options.AsJson = False,
    verbose: options.Verbose = False,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Measure what a PEFT adapter costs, against its base model.

    An experiment is a folder with an adapter_config.json, such as experiments/lora/llama-r8 or your
    own checkpoint. Several make a suite, which skips those that have an up-to-date result. It times
    each of the others until its interval is within 2 points or a tenth of its figure.

    {commands}

    Each command has its own --help. The exit status is 0 for success, 1 for a failure, 2 for bad
    input and 130 after Ctrl-C.
    """
    if not paths and changed is None:
        raise InputError("Name an experiment, such as experiments/lora/llama-r8, or experiments/.")
    if cluster is not None and not find_spec("distributed"):
        raise InputError(missing_extra("--cluster", "cluster"))
    if plain_tcp and cluster is None:
        raise InputError("--plain-tcp needs --cluster ADDRESS.")
    if cluster is not None and not plain_tcp:
        from adapterbench.runner.cluster import require_safe_address

        require_safe_address(cluster)

    # The worker imports torch while this process reads the experiment. The context ends both.
    context.with_resource(head_start(_USUAL_WORKER, verbose))
    from adapterbench.commands.repeating import repeatable
    from adapterbench.experiment.engine import engine_of
    from adapterbench.experiment.sweep import parse_sweeps
    from adapterbench.runner.selection import select, with_scoring
    from adapterbench.settings.layers import parse_assignments
    from adapterbench.settings.scoring import ScoringOptions
    from adapterbench.settings.servers import ServerOptions

    overrides = parse_assignments(assignments or [])
    points = parse_sweeps(sweeps or [])
    server = ServerOptions(
        program=llama_server,
        vllm=vllm,
        vllm_args=vllm_args,
        url=endpoint,
        base_name=base_name,
        adapter_names=adapter_name or (),
        key_variable=api_key_env,
        base_url=base_endpoint,
    )
    overrides += server.layers()
    if cluster is not None and (scorer or save_outputs):
        raise InputError("--scorer and --save-outputs work only on this machine. Drop --cluster.")
    scoring = ScoringOptions.of(scorer, save_outputs)
    selection = select(paths or [], overrides, points, changed, trust_remote_code)
    selection.experiments[:] = [
        replace(each.longer(longer), server=server, keeps_text=keep_text)
        for each in with_scoring(selection.experiments, scoring)
    ]
    if not selection.is_suite:
        [experiment] = selection.experiments
        selection.experiments[0] = replace(experiment, command_line=repeatable(context.obj))
    engines = list(map(engine_of, selection.experiments))
    if cluster or selection.is_suite or not engines[0].job.startswith(_USUAL_WORKER):
        cancel_head_starts()
    if cluster is not None and not all(engine.supports("--cluster") for engine in engines):
        raise InputError('--cluster runs only the engine "transformers". Run this one here.')

    from adapterbench.commands.outcomes import OutcomeView, exit_status

    view = OutcomeView(selection, as_json, verbose)
    statuses = [options.BAD_INPUT if selection.refused else options.SUCCESS]
    try:
        for outcome in _run(selection, force, alone, cluster, verbose):
            view.add(outcome)
            statuses.append(exit_status(outcome))
    except KeyboardInterrupt:
        statuses.append(options.INTERRUPTED)
    except ConnectionError as error:
        print(f"Error: {error}", file=sys.stderr)
        statuses.append(options.FAILED)
    view.finish()
    raise typer.Exit(max(statuses))


def _run(
    selection: "Selection", force: bool, alone: bool, cluster: str | None, verbose: bool
) -> Iterator["Outcome"]:
    from adapterbench.commands.outcomes import remark
    from adapterbench.runner.groups import LARGEST_GROUP
    from adapterbench.runner.suite import Executor, LocalExecutor, run_suite
    from adapterbench.views.progress import ProgressView

    with ExitStack() as stack:
        executor: Executor = LocalExecutor(
            watch=lambda experiment: ProgressView.of(experiment, verbose),
            verbose=verbose,
            largest_group=1 if alone else LARGEST_GROUP,
        )
        if cluster is not None and selection.experiments:
            from adapterbench.runner.cluster import connect

            executor = stack.enter_context(connect(cluster, remark, verbose))
        yield from run_suite(selection.experiments, executor, force=force or not selection.is_suite)
