"""What a model's contexts cost, as llama.cpp itself says in a dry run.

Its architectures lay their memory out in too many ways for a formula. So a small and a large
context, each with few and many sequences, are measured once, and the rest is interpolated. That is
exact for the KV pool. A graph takes the most of several such sums, so there it errs high.
"""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from llamakv.core.config import EngineConfig
from llamakv.core.errors import ModelError
from llamakv.core.progress import LoadMonitor
from llamakv.core.shards import shard_paths
from llamakv.host.notes import Note
from llamakv.models.fingerprint import Fingerprint
from llamakv.models.shape import Cost, Layer, Shape, Weights, is_table, layer_of
from llamakv.models.trial.machine import machine_identity
from llamakv.native.dry_run import DryRun
from llamakv.native.model_params import EXPERTS
from llamakv.native.sizes import Sizes

_VERSION = 3
_FEW_CELLS, _MANY_CELLS, _MOST_CELLS = 1024, 1 << 16, 1 << 18
_FEW_SEQUENCES, _MANY_SEQUENCES = 4, 64
# A scan's buffers depend on how a step divides among the sequences, and not in a straight line.
_SCAN_MARGIN = 1.15
_OPTIONS = {"kv_type", "flash_attn", "kv_overrides"}

Findings = dict[str, Any]


def with_footprint(
    path: Path,
    shape: Shape,
    config: EngineConfig,
    step: Sizes,
    monitor: LoadMonitor,
    make_sure: Callable[[], object],
) -> Shape:
    """`shape`, with the costs of contexts that take steps as wide as `step`'s.

    `make_sure` is called before a dry run, which a damaged model could abort.
    """
    options = config.model_dump(mode="json", include=_OPTIONS)
    widths = step.micro_batch, step.n_outputs
    note = Note("sized", _VERSION, machine_identity(), shape.digest, options, widths)
    if (found := note.read()) is None:
        fingerprint = Fingerprint(shard_paths(path))
        make_sure()
        with contextlib.closing(DryRun(path, config, monitor, generates=shape.generates)) as dry:
            _check_overrides(config, dry)
            found = _measure(dry, len(shape.layers), step)
        fingerprint.check_unchanged()  # Or the note would be about another file.
        note.write(found)
    layers = [
        replace(layer, kv=Cost(*kv), sliding_cell=sliding)
        for layer, kv, sliding in zip(shape.layers, found["kv"], found["sliding"], strict=True)
    ]
    _leave_out(found["unused"], layers)
    traits = {name: found[name] for name in ("n_ctx_train", "window", "recurrent", "sliding_mask")}
    return replace(shape, layers=layers, graph=Cost(*found["graph"]), **traits)


def _measure(dry: DryRun, n_layers: int, step: Sizes) -> Findings:
    model = dry.model
    step = replace(step, n_batch=step.micro_batch, n_ubatch=None, swa_full=True)
    few = max(_FEW_CELLS, 2 * step.n_batch)
    if model.generates:
        many = few + min(max(model.n_ctx_train, _MANY_CELLS), _MOST_CELLS)
        contexts = [replace(step, n_ctx=cells) for cells in (few, many)]
    else:  # A step is as wide as the context.
        lengths = (256, max(step.n_batch, 512))
        contexts = [replace(step, n_ctx=n, n_batch=n, n_outputs=n) for n in lengths]
    counts = (_FEW_SEQUENCES, _MANY_SEQUENCES)
    corners = [replace(context, n_seq_max=count) for context in contexts for count in counts]
    allocations = [dry.allocation(corner) for corner in corners]
    points = [(corner.cells, corner.ids(model.window)) for corner in corners]
    kv = [_through(points, [each.layers[n] for each in allocations]) for n in range(n_layers)]
    margin = _SCAN_MARGIN if model.recurrent else 1
    graphs = [
        margin * each.graph / corner.graph_tokens(model.window)
        for each, corner in zip(allocations, corners, strict=True)
    ]
    graph = _through(points, graphs)
    sliding, mask = [0.0] * n_layers, 0.0
    if model.window and model.generates and not model.recurrent:
        sliding, mask = _savings(dry, replace(corners[2], swa_full=False), kv, graph)
    return {
        "n_ctx_train": model.n_ctx_train,
        "window": model.window,
        "recurrent": model.recurrent,
        "unused": dry.unused,
        "kv": kv,
        "sliding": sliding,
        "sliding_mask": mask,
        "graph": graph,
    }


def _savings(
    dry: DryRun, windowed: Sizes, kv: Sequence[Cost], graph: Cost
) -> tuple[list[float], float]:
    """For each cell that `swa_full=False` spares: in each layer, and in a token of the graph."""
    window, left = dry.model.window, dry.allocation(windowed)
    point = windowed.cells, windowed.ids(window)
    spared = windowed.cells - windowed.window_cells(window)
    if not spared:
        return [0.0] * len(kv), 0.0
    layers = [max(cost.at(*point) - left.layers[n], 0) / spared for n, cost in enumerate(kv)]
    return layers, max(graph.at(*point) - left.graph / windowed.graph_tokens(window), 0) / spared


def _through(points: Sequence[tuple[int, int]], sizes: Sequence[float]) -> Cost:
    """The cost that has these sizes at the four corners of a rectangle of cells and ids."""
    (cells, ids), _, _, (more_cells, more_ids) = points
    least, with_ids, with_cells, most = sizes
    both = (most - with_cells - with_ids + least) / (more_cells - cells) / (more_ids - ids)
    per_cell = (with_cells - least) / (more_cells - cells) - both * ids
    per_id = (with_ids - least) / (more_ids - ids) - both * cells
    fixed = least - per_cell * cells - per_id * ids - both * cells * ids
    return Cost(fixed, per_cell, per_id, both)


def _leave_out(unused: Mapping[str, int], layers: list[Layer]) -> None:
    for name, size in unused.items():
        if not is_table(name):
            layer = layers[layer_of(name, len(layers) - 1)]
            if re.search(EXPERTS, name):
                layer.experts = _less(layer.experts, size)
            else:
                layer.dense = _less(layer.dense, size)


def _less(weights: Weights, size: int) -> Weights:
    left = max(weights.size - size, 0)
    packable = min(weights.packable, left)
    expandable = min(weights.expandable, packable)
    return Weights(
        left, packable, expandable, weights.expanded * expandable // max(weights.expandable, 1)
    )


def _check_overrides(config: EngineConfig, dry: DryRun) -> None:
    """llama.cpp passes over one that it has no use for, or that has the wrong type."""
    for key, value in config.kv_overrides.items():
        if key not in dry.overridden:
            raise ModelError(
                f"llama.cpp does not take {value!r} for {key!r} in kv_overrides. Check the key, "
                "and the value's type: 1, 1.0, '1' and True all differ."
            )
