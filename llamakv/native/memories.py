"""Choose the classes that drive a context's kind of memory."""

from dataclasses import replace
from typing import Any

from llamakv.native.architectures import INDEXED_HYBRIDS, STREAM_PER_SEQUENCE
from llamakv.native.library import lib
from llamakv.native.model import Model
from llamakv.native.sequences import Sequences
from llamakv.native.sizes import Sizes
from llamakv.native.state import States
from llamakv.native.state_io import StateIo
from llamakv.native.whole import IndexedStates, StreamSequences, StreamStates
from llamakv.native.window import WindowSequences, WindowStates


def workable(model: Model, sizes: Sizes) -> Sizes:
    """`sizes`, with windows kept alone only where that can be done, and saves something."""
    if model.metadata("general.architecture") in STREAM_PER_SEQUENCE:
        return replace(sizes, swa_full=False)  # It never resumes from within, so more is waste.
    if sizes.swa_full:
        return sizes
    sliding_cells = model.window * sizes.ids(model.window) + sizes.micro_batch
    if not model.window or model.recurrent or sliding_cells >= sizes.cells:
        return replace(sizes, swa_full=True)
    return replace(sizes, n_batch=sizes.micro_batch)  # There is room for one, between two trims.


def open_memory(context: Any, model: Model, sizes: Sizes) -> tuple[Sequences, States]:
    memory, io, count = lib.llama_get_memory(context), StateIo(context), sizes.n_seq_max
    architecture = model.metadata("general.architecture")
    if architecture in STREAM_PER_SEQUENCE:
        streams = StreamSequences(memory, io, count)
        return streams, StreamStates(io, streams, recurrent=False)
    if model.window and not sizes.swa_full:
        windows = WindowSequences(memory, io, count, model.window)
        return windows, WindowStates(io, windows)
    sequences = Sequences(memory, count, window=model.window, recurrent=model.recurrent)
    states = IndexedStates if architecture in INDEXED_HYBRIDS else States
    return sequences, states(io, sequences, recurrent=model.recurrent)
