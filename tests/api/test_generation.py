import math

import pytest

from llamakv import Done, Text
from tests.engines import ENDLESS, forcing, held, random_tokens
from tests.tiny_models import TOKENS, write_tiny

END, OTHER_END, START = map(TOKENS.index, ("<|im_end|>", "<|endoftext|>", "<|im_start|>"))


def saying(engine, tokens, **options):
    return engine.complete("Go", logits_processor=forcing(tokens), **options)


@pytest.mark.parametrize("end", [END, OTHER_END])
def test_every_end_of_generation_token_stops(engine, end):
    result = saying(engine, [*b"hi", end]).result()
    assert (result.text, result.finish_reason, result.token_ids) == ("hi", "stop", [*b"hi", end])


def test_ignore_eos_never_samples_an_end(engine):
    options = {"logit_bias": {END: 99, OTHER_END: 99}, "max_tokens": 5}
    assert len(engine.complete("Go", **options).result().token_ids) == 1
    assert engine.complete("Go", ignore_eos=True, **options).result().finish_reason == "length"


@pytest.mark.parametrize(("skip", "text"), [(True, "ab"), (False, "a<|im_start|>b<|im_end|>")])
def test_special_tokens_show_only_on_request(engine, skip, text):
    assert saying(engine, [97, START, 98, END], skip_special_tokens=skip).result().text == text


def test_events_join_to_the_results_text_ids_and_logprobs(engine):
    reply = saying(engine, [*"🦙 龘 👩‍👩‍👧".encode(), END], logprobs=True)
    *texts, done = reply.events()
    assert done == Done(result := reply.result())
    assert texts[0] == Text("🦙", tuple("🦙".encode()), tuple(result.logprobs[:4]))
    assert [event.text for event in texts if event.text] == list(reply) == list(result.text)
    assert [token for event in texts for token in event.token_ids] == result.token_ids
    assert [entry for event in texts for entry in event.logprobs] == result.logprobs


def test_a_cut_character_does_not_leak_into_the_next_reply(engine):
    assert saying(engine, "a🦙".encode(), max_tokens=3).result().text == "a\ufffd"
    assert saying(engine, [*"🦙".encode(), END]).result().text == "🦙"


def test_a_stop_string_ends_the_reply_and_is_not_streamed(engine):
    reply = saying(engine, b"one two three four", stop="o thr")
    assert ("".join(reply), reply.result().finish_reason) == ("one tw", "stop")


def test_chat_drops_outer_whitespace_and_complete_keeps_it(engine):
    tokens = [*b"\n a  b \n", END]
    reply = engine.chat("Hi", logits_processor=forcing(tokens))
    assert "".join(reply) == reply.result().text == "a  b"
    assert reply.result().messages == [{"role": "assistant", "content": "a  b"}]
    assert saying(engine, tokens).result().text == "\n a  b \n"


def test_logprobs_are_the_models_own_whatever_the_sampler_does(engine):
    plain = engine.complete("Go", max_tokens=1, top_logprobs=100, temperature=0).result()
    top = plain.logprobs[0].top_logprobs
    assert (top[0].token_id, top[0].logprob) == (plain.token_ids[0], plain.logprobs[0].logprob)
    assert 0.9 < sum(math.exp(entry.logprob) for entry in top) <= 1
    biased = engine.complete("Go", max_tokens=1, logprobs=True, logit_bias={top[9].token_id: 99})
    assert biased.result().logprobs[0].logprob == pytest.approx(top[9].logprob, abs=0.01)


def test_requests_in_one_batch_each_sample_as_they_would_alone(open_engine):
    engine = open_engine(speculation=False, defaults={"max_tokens": 20, "ignore_eos": True})
    options = [{"temperature": 0}, {"seed": 1}, {"seed": 2}, {"seed": 2, "repeat_penalty": 9}]
    prompt = random_tokens(60)
    alone = [engine.complete(prompt, **each).result().token_ids for each in options]
    before = engine.stats().steps
    with held(engine):
        replies = [engine.complete(prompt, **each) for each in options]
    assert [reply.result().token_ids for reply in replies] == alone
    assert len({tuple(ids) for ids in alone}) == 4
    assert engine.stats().steps - before == 20


def test_a_request_overrides_the_engine_which_overrides_the_model(open_engine, tmp_path):
    metadata = {"general.sampling.temp": 0.25, "general.sampling.top_k": 7}
    metadata |= {"general.sampling.min_p": 0.5, "general.sampling.top_p": 7.0}
    path = write_tiny("llama", tmp_path / "m.gguf", metadata=metadata)
    engine = open_engine(path, defaults={"top_k": 3, "min_p": 0.25})
    used = engine.complete("Go", min_p=0.125, top_k=None, max_tokens=1)._reply._tool_loop.settings
    assert (used.temperature, used.top_k, used.min_p, used.top_p) == (0.25, 3, 0.125, 0.9)


def test_complete_adds_one_bos_and_parses_special_tokens_unless_told_not_to(
    open_engine, tiny_model
):
    engine, bos = open_engine(tiny_model(add_bos=True)), TOKENS.index("<s>")
    assert engine.tokenize("Z") == engine.tokenize("<s>Z") == [bos, 90]
    assert engine.tokenize("<|im_end|>", add_bos=False) == [END]
    plain = engine.tokenize("<|im_end|>", add_bos=False, parse_special=False)
    assert (END in plain, engine.detokenize(plain)) == (False, "<|im_end|>")
    assert engine.detokenize([bos, 90], skip_special_tokens=True) == "Z"
    counts = [
        engine.complete(prompt, max_tokens=1, **options).result().usage.prompt_tokens
        for prompt, options in (("Z", {}), ("Z", {"add_bos": False}), ([90], {}))
    ]
    assert counts == [2, 1, 1]


def test_the_callers_messages_may_change_right_after_the_call(engine):
    messages = [{"role": "user", "content": "Hi"}]
    expected = engine.chat(messages, system="Rules", max_tokens=5, **ENDLESS).result().token_ids
    assert messages == [{"role": "user", "content": "Hi"}]
    reply = engine.chat(messages, system="Rules", max_tokens=5, **ENDLESS)
    messages[0]["content"] = "Something else"
    assert reply.result().token_ids == expected
