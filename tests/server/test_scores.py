import pytest

from llamakv.protocol.scores import scores_of, verdict_of
from llamakv.server.ignoring import HEADER
from tests.engines import ENDLESS, random_tokens
from tests.server.serving import HELLO, events


def logprobs(scores):
    return [entry.logprob for score in scores for entry in score.logprobs]


@pytest.mark.parametrize("field", ["prompt", "messages"])
def test_scores_come_over_http_whole(http, served, field):
    prompt, given = HELLO if field == "messages" else "Hello", ["é there", [65, 66]]
    body = {field: prompt, "continuations": given, "top_logprobs": 2, "cache": False}
    answer = http.post("/v1/score", json=body).json()
    expected = served.score(prompt, given, top_logprobs=2, cache=False)
    assert scores_of(answer) == expected
    assert answer["scores"][0]["logprob"] == pytest.approx(expected[0].logprob)
    assert answer["usage"]["prompt_tokens"] == len(served.tokenize(prompt))


def test_a_verdict_comes_over_http(http, served):
    body = {"prompt": "Hello", "labels": ["Yes", "No"], "cache": False}
    answer = http.post("/classify", json=body).json()
    assert verdict_of(answer) == served.classify("Hello", ["Yes", "No"], cache=False)


@pytest.mark.parametrize(
    ("path", "body", "fault"),
    [
        ("/score", {"prompt": "a"}, "continuations is missing"),
        ("/score", {"prompt": "a", "continuations": [{}]}, "A continuation is"),
        ("/score", {"prompt": "a", "continuations": ["b"], "seed": 1}, "seed has no effect"),
        ("/classify", {"prompt": "a", "messages": HELLO, "labels": ["b"]}, "not both"),
        ("/classify", {"prompt": "a", "labels": ["b"], "add_bos": False}, "add_bos"),
    ],
)
def test_a_bad_request_is_named(http, path, body, fault):
    response = http.post(path, json=body)
    assert response.status_code == 400
    assert fault in response.json()["error"]["message"]


def complete(http, **body):
    body = {"echo": True, "logprobs": 1, "temperature": 0, "max_tokens": 2, **body}
    return http.post("/v1/completions", json=body)


def test_an_echo_has_the_prompts_logprobs_and_then_the_replys(http, served):
    prompt = "Café and the rest"
    [choice] = complete(http, prompt=prompt, ignore_eos=True).json()["choices"]
    ids, shaped = served.tokenize(prompt), choice["logprobs"]
    reply = served.complete(prompt, max_tokens=2, logprobs=True, **ENDLESS).result()
    expected = logprobs(served.score(ids[:1], [ids[1:]])) + [e.logprob for e in reply.logprobs]
    assert choice["text"] == prompt + reply.text
    assert shaped["token_logprobs"][0] is shaped["top_logprobs"][0] is None
    assert shaped["token_logprobs"][1:] == pytest.approx(expected, abs=0.02)
    assert shaped["text_offset"][shaped["tokens"].index(" the")] == prompt.index(" the")
    assert shaped["text_offset"][len(ids)] == len(prompt)


def test_offsets_count_a_character_of_several_tokens_once(http):
    answer = complete(
        http, prompt="a", echo=False, max_tokens=9, grammar='root ::= "🦙" [xy]'
    ).json()
    [choice] = answer["choices"]
    assert choice["logprobs"]["text_offset"][4:5] == [1]


def test_prompts_that_start_alike_are_computed_once(http, served):
    start = random_tokens(60)
    prompts = [[*start, 65, 66], [*start, 67, 68], [70]]
    before = served.stats().decoded_tokens
    answer = complete(http, prompt=prompts, max_tokens=0, n=2, cache_salt="echo").json()
    assert served.stats().decoded_tokens - before == 60 + 2 + 6
    assert [len(c["logprobs"]["tokens"]) for c in answer["choices"]] == [62] * 4 + [1] * 2
    assert [c["text"] for c in answer["choices"][::2]] == [*map(served.detokenize, prompts)]
    assert {choice["finish_reason"] for choice in answer["choices"]} == {"length"}
    assert answer["usage"]["completion_tokens"] == 0
    assert answer["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}


@pytest.mark.parametrize("body", [{}, {"max_tokens": 0}, {"logprobs": None}])
def test_a_streamed_echo_adds_up_to_the_whole_one(http, body):
    body = {"prompt": "Hello", "cache": False, **body}
    [whole] = complete(http, **body).json()["choices"]
    parts = [event["choices"][0] for event in events(complete(http, stream=True, **body))]
    assert "".join(part["text"] for part in parts) == whole["text"]
    assert whole["text"].startswith("Hello")
    assert parts[-1]["finish_reason"] == whole["finish_reason"]
    for name, values in (whole["logprobs"] or {}).items():
        assert [v for part in parts if part["logprobs"] for v in part["logprobs"][name]] == values


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": [-1]}, "id"),
    ],
)
def test_a_bad_echo_is_refused(http, body, fault):
    response = complete(http, **body)
    assert response.status_code == 400
    assert fault in response.json()["error"]["message"]


def test_the_seed_that_means_random_overrides_a_default_for_every_choice(open_engine):
    with open_engine(defaults={"seed": 5}).http_client() as http:
        body = {"prompt": "Hi", "n": 2, "max_tokens": 20, "ignore_eos": True, "temperature": 2}
        answers = [http.post("http://x/v1/completions", json=body | {"seed": -1}) for _ in "ab"]
    assert len({c["text"] for answer in answers for c in answer.json()["choices"]}) == 4


def test_the_further_samplers_are_fields(http, served):
    options = {"typical_p": 0.5, "xtc_probability": 1, "xtc_threshold": 0.01, "dry_multiplier": 9}
    options |= {"dry_base": 2, "dry_allowed_length": 1, "dry_penalty_last_n": 99}
    options |= {"dry_sequence_breakers": ["a"], "seed": 1, "max_tokens": 30, "cache": False}
    response = http.post("/v1/completions", json={"prompt": "Hi", **options})
    assert response.json()["choices"][0]["text"] == served.complete("Hi", **options).result().text
    assert HEADER not in response.headers
