"""LoRA adapters, chosen for each request."""

import re
from pathlib import Path

import gguf
import numpy as np
import pytest

from llamakv import BlockingEngine, InvalidRequestError, ModelError, SlidingWindow
from llamakv.native.quantize import quantize
from tests.engines import ENDLESS, held, worker_of
from tests.make_media_reference import ADAPTER_SCALE
from tests.media import ask, assert_like_llama_server, assert_like_uncached, gap, start, user
from tests.tiny_adapters import RANK, write_adapter, write_merged

TEXT = "Tell me about the moon, and all that is on it."


@pytest.fixture(scope="module")
def files(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {n: write_adapter(tiny_model(), folder / f"{n}.gguf", s) for s, n in enumerate("ab")}


@pytest.fixture
def engine(open_engine, files):
    return open_engine(adapters={**files, "half": (files["a"], 0.5)})


def test_an_adapter_with_a_picture_matches_llama_server(pair, open_engine, files):
    engine = open_engine(pair(), adapters={"a": (files["a"], ADAPTER_SCALE)})
    assert_like_llama_server(engine, "adapter", adapter="a")


def test_a_blend_matches_a_model_with_it_merged_in(engine, open_engine, tiny_model, tmp_path):
    merged = open_engine(write_merged(tiny_model(), tmp_path / "merged.gguf", {0: 0.7, 1: -0.4}))
    result = ask(engine, TEXT, adapter={"a": 0.7, "b": -0.4})
    assert gap(result, ask(merged, TEXT)) < 0.02 < 0.1 < gap(result, ask(engine, TEXT))


def test_only_the_same_content_and_scale_share_cells(engine):
    def cached(adapter):
        return ask(engine, TEXT, adapter=adapter).usage.cached_tokens > 0

    assert not any(map(cached, [None, "a", "b", "half", {"a": 1, "b": 1}]))
    assert all(map(cached, [{}, {"a": 0}, {"half": 1}, {"a": 0.5}, {"b": 1, "a": 1}]))


def test_stored_cells_follow_content_and_scale_and_go_with_their_salt(open_engine, files, tmp_path):
    options = {"cache_dir": tmp_path, "defaults": {"cache_salt": "t"}}
    with (engine := open_engine(adapters={"x": files["a"]}, **options)):
        expected = ask(engine, TEXT, adapter="x")
    engine = open_engine(adapters={"x": files["b"], "y": files["a"]}, **options)
    results = [ask(engine, TEXT, adapter=choice) for choice in (None, "x", {"y": 0.9}, "y")]
    assert [result.cache.tier for result in results] == [None, None, None, "disk"]
    assert gap(results[-1], expected) < 0.02
    engine.reset(cache_salt="t")
    assert not list(tmp_path.glob("*/chunks/*/*"))
    assert ask(engine, TEXT, adapter="y").usage.cached_tokens == 0


def test_requests_with_different_adapters_take_turns_of_a_few_steps(open_engine, files):
    engine, switches = open_engine(adapters=files, speculation=False), []
    context = worker_of(engine).session.loaded.context
    adapt = context.adapt
    context.adapt = lambda blend: (switches.append(blend), adapt(blend))
    choices = ["a", None, "b", "a"]
    with held(engine):
        replies = [start(engine, TEXT, adapter=c, max_tokens=24, **ENDLESS) for c in choices]
    results = [reply.result() for reply in replies]
    assert 12 <= len(switches) <= 24
    for choice, result in zip(choices, results, strict=True):
        assert_like_uncached(engine, result, TEXT, adapter=choice)
        alone = ask(engine, TEXT, adapter=choice, max_tokens=24, cache=False, **ENDLESS)
        assert result.token_ids[:8] == alone.token_ids[:8]


def test_our_kernels_compute_adapted_graphs_as_llama_cpp_does(
    tiny_model, open_engine, files, tmp_path
):
    """The adapter is quantized too, so that its own matrices are taken over."""
    quantize(tiny_model(), model := tmp_path / "q8.gguf", "Q8_0", 1)
    reader, writer = gguf.GGUFReader(files["b"]), gguf.GGUFWriter(tmp_path / "b.gguf", "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    for tensor in reader.tensors:
        kind = gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor(tensor.name, gguf.quantize(tensor.data / 2, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    adapters = {"a": files["a"], "b": tmp_path / "b.gguf"}
    ours, theirs = (open_engine(model, adapters=adapters, kernels=k) for k in ("auto", "llama.cpp"))
    for choice in ("a", None, "b", {"a": 0.5, "b": 1}):
        results = [ask(engine, TEXT, adapter=choice) for engine in (ours, theirs) for _ in "12"]
        assert max(gap(results[0], results[2]), gap(results[1], results[3])) < 0.1
    kernels = {name.partition(":")[0] for name in ours.stats().kernels}
    assert kernels == {"activation", "attention", "copy", "matmul", "norm", "rope", "sum"}


def test_a_conversation_with_an_adapter_drops_saves_and_loads(engine, open_engine, files, tmp_path):
    options = {"max_tokens": 2, "top_logprobs": 8, "temperature": 0, "max_context": 128}
    chat = engine.conversation(adapter={"a": 0.5}, overflow=SlidingWindow(), **options)
    assert sum(chat.send(TEXT).result().usage.dropped_tokens for _ in range(4))
    chat.save(tmp_path / "chat")
    expected = chat.send("So?").result()
    fresh = open_engine(adapters=files)
    loaded = fresh.load_conversation(tmp_path / "chat")
    assert fresh.stats().decoded_tokens == 0
    assert gap(loaded.send("So?").result(), expected) < 0.02
    bare = open_engine()
    with pytest.raises(InvalidRequestError, match="no adapter 'a'"):
        bare.load_conversation(tmp_path / "chat").send("So?").result()
    assert bare.load_conversation(tmp_path / "chat", adapter={}).send("So?").result().token_ids


def test_a_policy_sees_the_adapted_models_attention(engine, open_engine, tiny_model, tmp_path):
    merged, seen = open_engine(write_merged(tiny_model(), tmp_path / "merged.gguf", {0: 1})), []

    def policy(view):
        seen.append(view.attention(4)[1])
        return range(8)

    for each, adapter in ((engine, "a"), (merged, None)):
        each.conversation(user(TEXT), adapter=adapter).compact(policy)
    np.testing.assert_allclose(*seen, atol=0.01)


def test_documents_stay_pinned_under_their_adapter(open_engine, files):
    engine = open_engine(adapters=files, n_ctx=512, cache_ram_size=0)
    documents = engine.documents(adapter="a", max_tokens=1)
    documents.sync({"moon": TEXT * 4})
    for letter in "xyz":
        ask(engine, letter * 200)
    assert documents.ask("So?").result().usage.cached_tokens > 120


def test_a_bad_choice_names_the_good_ones(engine, open_engine):
    with pytest.raises(InvalidRequestError, match=r"no adapter 'c'\. Choose from 'a', 'b', 'half'"):
        ask(engine, TEXT, adapter="c")
    with pytest.raises(InvalidRequestError, match="Bad adapter"):
        ask(engine, TEXT, adapter={"a": float("nan")})
    with pytest.raises(InvalidRequestError, match=r"no adapter 'a'\. Load it"):
        open_engine(defaults={"adapter": "a"})
    with pytest.raises(InvalidRequestError, match="names and files"):
        open_engine(adapters=["a.gguf"])


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"architecture": "gemma3"}, "arch mismatch"),
        ({"keys": {"adapter.type": "control"}}, "not a LoRA"),
        ({"keys": {"adapter.lora.alpha": 16}}, "malformed"),
        ({"keys": {"adapter.alora.invocation_tokens": [1]}}, "activated LoRA"),
        ({"tensors": {"blk.0.attn_q.weight.lora_a": ones(RANK, 32)}}, "incorrect shape"),
        ({"tensors": {"blk.0.attn_q.weight.lora_a": ones(3, RANK, 64)}}, "malformed"),
        ({"tensors": {"blk.9.attn_q.weight.lora_a": ones(RANK, 64)}}, "malformed|missing"),
    ],
)
def test_a_bad_adapter_fails_the_load_and_not_the_process(change, error, tiny_model, tmp_path):
    path = write_adapter(tiny_model(), tmp_path / "bad.gguf", **change)
    with pytest.raises(ModelError, match=error), BlockingEngine(tiny_model(), adapters={"a": path}):
        pass


def test_a_file_that_is_no_whole_adapter_is_refused(open_engine, tiny_model, files, tmp_path):
    (cut := tmp_path / "cut.gguf").write_bytes(files["a"].read_bytes()[:-100])
    for path, error in ((cut, "truncated"), (tiny_model(), "not a LoRA"), (tmp_path, "Convert it")):
        with pytest.raises(ModelError, match=error):
            open_engine(adapters={"a": path})


def test_the_manuals_snippet_runs(tiny_model, tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/adapters.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    Path("base.gguf").write_bytes(tiny_model().read_bytes())
    for seed, name in enumerate(("sql", "terse")):
        write_adapter(tiny_model(), f"{name}.gguf", seed)
    [code] = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    exec(code.replace('"base.gguf"', '"base.gguf", n_threads=1'))
    assert capsys.readouterr().out.count("0 tokens cached") == 3


def test_a_client_chooses_an_adapter_and_the_page_shows_its_branch(engine):
    with engine.http_client() as http:
        body = {"prompt": TEXT, "max_tokens": 1, "adapter": "a"}
        assert http.post("/v1/completions", json=body).is_success
        assert http.get("/cache").json()["tree"]
        assert http.post("/v1/completions", json=body | {"adapter": "z"}).status_code == 400
    cached = [
        engine.complete(TEXT, max_tokens=1, adapter=a).result().usage.cached_tokens for a in "ab"
    ]
    assert cached[0] > cached[1] == 0
