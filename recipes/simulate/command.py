"""The `simulate` commands. An option that is not given is left out, so that the default behind it applies."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from msprof_cli.arguments import NUMBERS, PATH, Assignment
from msprof_cli.cli.options import INPUT, Callback, Decorator, profile_options, report_options
from msprof_cli.errors import UsageError
from msprof_cli.schema import SIDE_NAMES

from . import types

if TYPE_CHECKING:
    from msprof_cli.report.model import Report

_CHIPS = (
    "910B1, 910B2, 910B3, 910B4, 910B4-1, A3, "
    "310P3, 950PR, V100, A100, A100-40GB, A800, H100, H800, H20, H200, B200, MI300X, "
    "RTX3070Ti, RTX3080, RTX5080, QuadroRTX6000"
)
_PRESETS = (
    "tiny, llama3-8b, llama3-70b, qwen3-0.6b, qwen3-8b, qwen3-30b-a3b, mixtral-8x7b, deepseek-v2-lite, deepseek-v3"
)

_chip_option = click.option("--chip", required=True, metavar="CHIP", help=f"{_CHIPS}, or a chip file.")


def _count(*names: str, most: int, text: str, least: int = 1) -> Decorator:
    return click.option(*names, type=click.IntRange(least, most), metavar="N", help=text)


def _choice(name: str, choices: str, text: str) -> Decorator:
    return click.option(name, type=click.Choice(choices.split(), case_sensitive=False), help=text)


def _arguments(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were given, with those about where the profile goes as one `destination`."""
    from msprof_cli.simulator.profile import Destination

    given = {name: value for name, value in options.items() if value is not None and value != ()}
    places = {name: given.pop(name) for name in ("folder", "chrome", "overwrite", "sides") if name in given}
    return {**given, "destination": Destination(**places)}


def _profile_outputs(function: Callback) -> Callback:
    folder = click.Path(path_type=Path, readable=False)
    function = report_options(folder=True)(function)
    function = click.option("--overwrite", is_flag=True, help="Replace an earlier simulated profile.")(function)
    return click.option("--chrome", type=folder, metavar="DIR", help="Write Chrome traces to this folder.")(function)


def _on_capture(function: Callback) -> Callback:
    """The argument and chip of a command that reads a capture, and the argument's help."""
    about = "PROFILE is an Ascend capture with shapes (Level1 or above), its kernel_details.csv, or a table of times."
    function.__doc__ = f"{function.__doc__}\n\n{about}"
    return click.argument("profile", type=INPUT)(_chip_option(function))


@click.group()
def command() -> None:
    """Reference costs and traces, without the hardware.

    Times are estimates with a measured error; `simulate check` gives the error on your own kernels.
    """


@command.command()
@_chip_option
@click.option("--model", help=f"A Hugging Face config.json, or a preset: {_PRESETS} (default: qwen3-8b).")
@_choice("--mode", "inference decode training", "A whole prompt (the default), one new token, or a training step.")
@_count("--layers", most=8192, text="Layers (default: the model's).")
@_count("--batch", most=1 << 16, text="Sequences in a microbatch (default: 1).")
@_count("--sequence", "--seq", most=1 << 21, text="Tokens in a sequence (default: 2048).")
@_count("--microbatches", most=1024, text="Microbatches in a step (default: 1).")
@_count("--steps", most=10**7, text="Steps (default: 3).")
@_count("--tp", most=1024, text="Tensor-parallel size (default: 2).")
@_count("--dp", most=4096, text="Data-parallel size (default: 1).")
@_count("--pp", most=1024, text="Pipeline stages (default: 1).")
@_count("--ep", most=4096, text="Expert-parallel size, which divides tp x dp (default: 1).")
@click.option("--routing-skew", type=types.SKEW, help="Give each expert group's last rank this times the mean load.")
@_choice("--schedule", "gpipe 1f1b", "The pipeline's schedule in training (default: gpipe).")
@click.option("--recompute", is_flag=True, help="Run each layer forward again in the backward pass, to save memory.")
@click.option("--graph", is_flag=True, help="Capture the step once, and replay it as an ACL or CUDA graph.")
@click.option("--no-marks", is_flag=True, help="Record no modules, and with --graph only the replays.")
@_choice("--dtype", "bf16 fp16 fp32", "Default: bf16, or fp16 on a chip without it.")
@_choice("--quant", "w8a8", "Give the layers' matmuls int8 weights and activations.")
@click.option("--noise", type=types.NOISE, help="Relative spread of steps, and of kernels in them (default: 0.01).")
@_count("--seed", least=0, most=2**64 - 1, text="The same seed gives the same content (default: 0).")
@click.option("--slow-module", type=types.SLOW_MODULE, help="Plant a module whose kernels are slower (default: 5x).")
@click.option("--late-rank", type=types.LATE_RANK, help="Plant a rank that starts each step late (default: 20ms).")
@click.option("--slow-link", type=types.SLOW_LINK, help="Plant a slow link between two ranks (default: 5x).")
@click.option("--ai-cpu", metavar="NAME", help="Plant a module whose vector kernels fall back to the AI CPU.")
@click.option(
    "--stall",
    type=types.STALL,
    help="Plant a data_loader, garbage_collection, compilation or allocation stall in each step (default: 20ms).",
)
@click.option("--baseline", metavar="CHIP", help="Write a pair: DIR/baseline on this chip, and DIR/candidate.")
@click.option("--sides", type=types.SIDES, help="Other names for the pair's two folders, such as gpu,npu.")
@_profile_outputs
def model(**options: Any) -> "Report":
    """Simulate a transformer job, and write its profile with -o DIR.

    An Ascend chip gives a folder for each rank, a GPU gives DIR/gpu.sqlite, and DIR/truth.json has the right answers.
    """
    from .model import simulate_model

    if options["sides"] not in (None, SIDE_NAMES) and not options["baseline"]:
        raise UsageError("--sides names the folders of a pair, so it needs --baseline CHIP.")
    return simulate_model(**_arguments(options))


@command.command()
@click.argument("name")
@_chip_option
@click.option("--shape", "shapes", type=types.SHAPE, multiple=True, help="An input, such as 4096,1024. Repeatable.")
@click.option("--dtype", help="Such as fp32, fp16, bf16 or int8.")
@click.option("--set", "settings", type=Assignment(), multiple=True, help="Change a setting of the op. Repeatable.")
@_profile_outputs
def op(**options: Any) -> "Report":
    """Simulate one operator: its checks, kernels and time.

    \b
    NAME is one of:
      exponential  npu_sim_exponential_; one shape; --set lambd=, seed=, offset=
      sum          aclnnSum; a shape for each input; --set copies=
      matmul       two shapes, M,K and K,N
    """
    from .benchmarks import simulate_op

    return simulate_op(**_arguments(options))


@command.command()
@_chip_option
@_choice("--link", "roce hccs", "RDMA between servers (the default), or the link inside a server.")
@click.option("--sizes", "--size", type=types.SIZES, help="Block sizes, such as 1M,5G or 16K:2M (the default).")
@click.option("--total", type=types.SIZE, help="Bytes to write in one batch of blocks (default: 128M).")
@click.option("--qps", type=int, metavar="N", help="Queue pairs for each connection, 1 to 32 (default: 1).")
@click.option("--qp-threshold", type=types.SIZE, help="Bytes for each queue pair that is used (default: 512K).")
@_profile_outputs
def transport(**options: Any) -> "Report":
    """Simulate writes from one device to another."""
    from .benchmarks import simulate_transport

    return simulate_transport(**_arguments(options))


@command.command()
@click.argument("op", required=False)
@_chip_option
@_count("--ranks", least=2, most=16384, text="Ranks in the group (default: 8).")
@click.option("--sizes", "--size", type=types.SIZES, help="Buffer sizes, such as 1M,64M or 4K:512M (the default).")
@_choice(
    "--algorithm", "mesh ring rhd nhr pairwise", "Of the outermost level (default: mesh inside a server, else nhr)."
)
@_count("--devices-per-server", most=16384, text="Ranks in each server (default: all of its devices).")
@_choice("--dtype", "bf16 fp16 fp32 int8 int32", "Default: bf16.")
@_profile_outputs
def collective(**options: Any) -> "Report":
    """Simulate a collective over a range of sizes.

    OP is all_reduce (the default), all_gather, reduce_scatter, broadcast or all_to_all.
    """
    from .benchmarks import simulate_collective

    return simulate_collective(**_arguments(options))


@command.command()
@_on_capture
@report_options()
def replay(profile: Path, chip: str) -> "Report":
    """List the kernels furthest from what they should cost."""
    from .accuracy import simulate_replay

    return simulate_replay(profile, chip=chip)


@command.command()
@_on_capture
@report_options()
def check(profile: Path, chip: str) -> "Report":
    """Give the simulator's error against measured kernels."""
    from .accuracy import simulate_check

    return simulate_check(profile, chip=chip)


@command.command()
@_on_capture
@report_options(endings=(".toml",))
def fit(profile: Path, chip: str) -> "Report":
    """Fit a chip to measured kernels; keep it with -o FILE.toml."""
    from .accuracy import simulate_fit

    return simulate_fit(profile, chip=chip)


@command.command(short_help="Say what a capture's step would take on another chip.")
@click.argument("profile", type=INPUT)
@click.option("--chip", required=True, metavar="CHIP", help="The chip to project onto, or a chip file.")
@click.option("--from-chip", metavar="CHIP", help="The capture's own chip, where the capture does not name it.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier projection.")
@profile_options
@report_options(folder=True)
def project(profile: Path, **options: Any) -> "Report":
    """Say what a step of PROFILE would take on another chip, module by module.

    PROFILE is any capture with shapes. With -o DIR, the projection is kept as a baseline for `calibrate`.
    """
    from .projection.recipe import simulate_project

    return simulate_project(profile, **options)


@command.command()
@click.argument("trace", type=PATH)
@_chip_option
@click.option("--model", help=f"A Hugging Face config.json, or a preset: {_PRESETS} (default: qwen3-0.6b).")
@_count("--layers", most=8192, text="Layers (default: the model's).")
@click.option("--batches", type=NUMBERS, help="The numbers of requests that it decodes (default: 1,8,32).")
@_count("--steps", most=10_000, text="Decodes at each batch, after one prefill (default: 6).")
@_count("--prompt", most=1 << 21, text="Tokens in a prompt (default: 1024).")
@_count("--graph-up-to", least=0, most=1 << 14, text="Larger batches miss the graphs (default: none does).")
@_count("--draft-layers", most=8192, text="Decode speculatively, with a draft model of so many layers.")
@_count("--seed", least=0, most=2**64 - 1, text="The same seed gives the same content (default: 0).")
@click.option("--overwrite", is_flag=True, help="Replace TRACE.")
@report_options()
def serve(trace: Path, **options: Any) -> "Report":
    """Simulate a server on one GPU, and write its Kineto trace to TRACE."""
    from .serve import simulate_serve

    return simulate_serve(trace, **{name: value for name, value in options.items() if value is not None})
