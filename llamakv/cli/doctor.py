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
    if model is not None:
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
    from llamakv.models.fit import size_text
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
    yield "Kernels", _kernels(config)
    for warning in advice.warnings_for(advice.hardware(), features, backends, uses_gpu=bool(gpus)):
        yield "Warning", warning


def _kernels(config: EngineConfig) -> str:
    from llamakv.native.kernels import binding, packing

    if config.kernels != "auto":
        return "llama.cpp's, as asked"
    try:
        library = binding.load()
        isa = binding.choose_isa(library)
        library.llamakv_destroy(binding.create_hook(library, isa))
    except binding.Unavailable as reason:
        return f"llama.cpp's: {reason}"
    if obstacle := packing.obstacle(isa):
        return f"llamakv's attention for {isa}; llama.cpp multiplies, because {obstacle}"
    return f"llamakv's attention and matmul for {isa}"


def _model(engine: "llamakv.Engine") -> Rows:
    from llamakv.api.inspection import loaded_by

    loaded, stats = loaded_by(engine), engine.stats()
    model, sizes = loaded.model, loaded.context.sizes
    yield "Model", f"{model.files[0]} ({model.metadata('general.architecture')})"
    yield "Context", f"n_ctx {sizes.n_ctx:,}, of {model.n_ctx_train:,} that it was trained for"
    yield "GPU layers", f"{stats.n_gpu_layers} of {model.n_layers}"
    for need in loaded.plan.needs:
        yield "Memory", str(need)
    yield "Kernels used", ", ".join(stats.kernels) or "llama.cpp's"
    yield "Embeddings", f"{model.width:,} numbers, {model.pooling} pooling"
    if not model.generates:
        yield "Generation", "no: it is an embedding model"
        return
    yield "Sequences", f"{sizes.n_seq_max}, of which {stats.parallel} run together"
    if (pace := loaded.pace) is not None:
        step, token = pace.step_seconds * 1000, pace.token_seconds * 1000
        yield "Step", f"{step:.1f} ms, and {token:.2f} ms for each further token"
    rolls_back = loaded.context.memory.can_roll_back
    yield "Rollback", "yes" if rolls_back else "no: reuse needs checkpoints, and nothing is drafted"
    yield "Shift", "yes" if _shifts(loaded, engine.config) else "no: a drop recomputes the rest"
    yield "Tools", engine.tool_support
    yield "Reasoning", " ... ".join(map(str.strip, engine.reply_format.reasoning or ("no",)))
    yield "Media", ", ".join(engine.media) or "none"


def _shifts(loaded: "Loaded", config: EngineConfig) -> bool:
    from llamakv.native import rope
    from llamakv.native.scratch import ScratchContexts

    scratch = ScratchContexts(loaded.model, config, loaded.context.sizes)
    return loaded.context.can_save and rope.measure(scratch, loaded.limit) is not None
