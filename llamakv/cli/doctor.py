"""`llamakv doctor`: what this machine and this build can do, and what a model needs of them."""

import platform
from collections.abc import Iterator
from importlib.metadata import version
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import App, Parameter

import llamakv
from llamakv.cli import streams
from llamakv.cli.bars import progress_bars
from llamakv.cli.flags import Verbose, make_engine_config, with_option_flags
from llamakv.cli.log import show_log
from llamakv.core.config import EngineConfig

if TYPE_CHECKING:
    from llamakv.models.trial.survey import Survey
    from llamakv.worker.loading.load import Loaded

Rows = Iterator[tuple[str, str]]
_Model = Annotated[
    str | None,
    Parameter(help="A model to load and examine, with the engine options.", show_default=False),
]


def register(app: App) -> None:
    app.command(doctor)


@with_option_flags
def doctor(model: _Model = None, /, *, verbose: Verbose = False, **flags: Any) -> int:
    """Show the devices and the build, and what a model supports and how it fits in memory."""
    show_log(verbose)
    config = make_engine_config(flags).model_copy(update={"cache_dir": None})
    _show(_machine(config))
    if model is None:
        _show(_kernels(config))
    else:
        with progress_bars() as draw:
            engine = llamakv.BlockingEngine(model, config=config, on_progress=draw)
        with engine:
            streams.write("\n")
            _show(_model(engine._inner))
    return 0


def _show(rows: Rows) -> None:
    for name, value in rows:
        streams.write(f"{name:<14}{value}\n")


def _machine(config: EngineConfig) -> Rows:
    yield "llamakv", f"{version('llamakv')}, Python {platform.python_version()}"
    yield "System", f"{platform.system()} on {platform.machine()}"
    # After the first rows, since these load llama.cpp, which may be what is broken.
    from llamakv.host import free_memory, usable_cores
    from llamakv.models.plan import size_text
    from llamakv.native import advice, devices, library

    gpus, features, backends = devices.gpus(), devices.cpu_features(), devices.backends()
    yield "llama.cpp", f"of llama-cpp-python {library.bindings_version}, {library.build_folder()}"
    yield "Backends", ", ".join(backends)
    yield "CPU features", " ".join(features) or "none"
    yield "Threads", str(config.n_threads or usable_cores())
    yield "RAM", f"{size_text(free_memory())} free"
    for gpu in gpus:
        memory = f"{size_text(gpu.free)} of {size_text(gpu.total)} free"
        yield "GPU", f"{gpu.name}, {gpu.description}: {memory}{', in RAM' * gpu.shares_ram}"
    if not gpus:
        yield "GPU", "none in use"
    machine = advice.hardware()
    cuda = advice.cuda_version() if machine.preset == "cuda" else None
    yield "Prebuilt", f"optional, to skip compiling: {advice.wheel_command(machine.preset, cuda)}"
    for warning in advice.warnings_for(machine, features, backends, uses_gpu=bool(gpus)):
        yield "Warning", warning


def _kernels(config: EngineConfig) -> Rows:
    """What would run on the CPU for a typical model."""
    from llamakv.core.progress import LoadMonitor
    from llamakv.models.trial.survey import Q4_K_M, survey
    from llamakv.native.kernels import would_pack

    ours = config.kernels == "auto"
    found = survey(Q4_K_M, LoadMonitor(""), experts=False, kernels=ours, packs=would_pack())
    yield from _choice(found, config, ", for Q4_K_M on the CPU")


def _choice(found: "Survey", config: EngineConfig, scope: str = "") -> Rows:
    from llamakv.models.trial.choice import crash_warning
    from llamakv.native.kernels import binding, usable_isas

    chosen = found.code_paths[0]
    if config.kernels != "auto":
        yield "Kernels", "llama.cpp's, as asked"
    else:
        try:
            usable_isas()
            yield "Kernels", f"{chosen}{scope}"
        except binding.Unavailable as reason:
            yield "Kernels", f"llama.cpp's: {reason}"
    for code_path, seconds in sorted(found.seconds.items(), key=lambda item: item[1]):
        yield "Timing", f"{seconds / min(found.seconds.values()):.2f}x the time: {code_path}"
    for crash in found.crashes:
        yield "Crash", str(crash)
    if found.crashes:
        yield "Warning", crash_warning(found.crashes, chosen)


def _model(engine: "llamakv.Engine") -> Rows:
    from llamakv.api.engine import port_of

    loaded, stats = port_of(engine).loaded, engine.stats()
    model, sizes = loaded.model, loaded.context.sizes
    yield "Model", f"{model.files[0]} ({model.metadata('general.architecture')})"
    yield "Context", f"n_ctx {sizes.n_ctx:,}, of {model.n_ctx_train:,} that it was trained for"
    if model.window:
        kept = "every cell is kept" if sizes.swa_full else "older cells are let go"
        yield "Window", f"{model.window:,} tokens, and {kept}"
    moved = (
        f", the experts of {len(experts)} in RAM" if (experts := loaded.plan.cpu_experts) else ""
    )
    yield "GPU layers", f"{stats.n_gpu_layers} of {model.n_layers}{moved}"
    packed = model.kernels.packed_bytes() if model.kernels else 0
    for need in loaded.plan.with_copy_of(packed).needs:
        yield "Memory", str(need)
    yield from _choice(loaded.survey, engine.config)
    if model.code_path.packs:
        ours, total = (
            sum(layer.weights.packable for layer in loaded.shape.layers),
            sum(loaded.shape.weights.values()),
        )
        yield "Weights", f"{ours / total:.0%} are in matrices that llamakv multiplies"
    yield "Kernels used", ", ".join(stats.kernels) or "llama.cpp's"
    if model.code_path.isa and not any(name.startswith("attention") for name in stats.kernels):
        yield "Attention", "not llamakv's, which needs flash attention and a usual head size"
    yield "Embeddings", f"{model.width:,} numbers, {model.pooling} pooling"
    if not model.generates:
        yield "Generation", "no: it is an embedding model"
        return
    yield "Sequences", f"{sizes.n_seq_max}, of which {stats.parallel} run together"
    if (pace := loaded.pace) is not None:
        step, token = pace.step_seconds * 1000, pace.token_seconds * 1000
        yield "Step", f"{step:.1f} ms, and {token:.2f} ms for each further token"
    rolls_back = loaded.context.memory.can_roll_back
    yield "Rollback", "yes" if rolls_back else "no: reuse needs checkpoints"
    yield "Shift", "yes" if _shifts(loaded, engine.config) else "no: a drop recomputes the rest"
    yield "Tools", engine.tool_support
    yield "Reasoning", " ... ".join(map(str.strip, engine.reply_format.reasoning or ("no",)))
    yield "Media", ", ".join(engine.media) or "none"


def _shifts(loaded: "Loaded", config: EngineConfig) -> bool:
    from llamakv.native import rope
    from llamakv.native.scratch import ScratchContexts

    scratch = ScratchContexts(loaded.model, config, loaded.context.sizes)
    return loaded.context.can_edit and rope.measure(scratch, loaded.limit) is not None
