"""Short ways to call `resolve` and judge what it reports, and split models to give it."""

import gguf
import pytest

from llamakv.core.errors import ModelError
from llamakv.core.progress import LoadMonitor
from llamakv.models import resolve


def get(model, callback=None, **options):
    return resolve(model, LoadMonitor(str(model), callback), **options)


def refused(model, stage, match, **options):
    with pytest.raises(ModelError, match=match) as caught:
        get(model, **options)
    assert caught.value.stage == stage


def assert_complete(events, stage):
    """The stage's reports rise to one total, which is returned."""
    currents = [event.current for event in events if event.stage == stage]
    (total,) = {event.total for event in events if event.stage == stage}
    assert currents == sorted(currents)
    assert currents[0] < currents[-1] == total
    return total


def split(source, target, each=None):
    """Write `source` as shards named after `target`: two, or of `each` tensors. Returns them."""
    reader = gguf.GGUFReader(source)
    half = (len(reader.tensors) + 1) // 2
    writer = gguf.GGUFWriter(target, "llama", split_max_tensors=each or half)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), field.types[0])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(target.parent.glob(f"{target.stem}-*-of-*.gguf"))
