"""`engine.model` says what the model's file and the engine's options say."""

import dataclasses
import json

import gguf
import pytest

from llamakv import ContextOverflowError, Engine, EngineClosedError


def test_it_agrees_with_the_file_and_with_what_the_engine_does(open_engine, tiny_model):
    engine = open_engine(n_ctx=256, kv_overrides={"general.name": "Another"})
    model = engine.model
    fields = gguf.GGUFReader(tiny_model()).fields
    tokens = fields["tokenizer.ggml.tokens"].contents()
    assert (model.name, model.vocabulary_size) == ("tiny", len(tokens))
    assert model.trained_context == fields["llama.context_length"].contents() > model.context
    assert model.eos_id == fields["tokenizer.ggml.eos_token_id"].contents()
    assert model.eos_id in model.end_ids
    assert model.special_ids["<|im_start|>"] == tokens.index("<|im_start|>")
    assert model.metadata["llama.block_count"] == fields["llama.block_count"].contents()
    assert model.metadata["general.name"] == "Another"
    assert "tokenizer.ggml.tokens" not in model.metadata
    assert (
        json.loads(json.dumps(dataclasses.asdict(model)["metadata"]))["general.name"] == "Another"
    )
    assert engine.prefill([40] * model.context).result().usage.prompt_tokens == 256
    with pytest.raises(ContextOverflowError):
        engine.prefill([40] * (model.context + 1)).result()


def test_it_needs_an_open_engine(tiny_model):
    with pytest.raises(EngineClosedError):
        _ = Engine(tiny_model()).model
