import numpy as np
import openai
import pytest


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}])
def test_the_client_gets_the_engines_vectors_in_either_encoding(client, served, form):
    texts = ["one", "and another"]
    lenient = client.with_options(_extra_kwargs={"_strict_response_validation": False})
    answer, expected = (
        lenient.embeddings.create(model="tiny", input=texts, **form),
        served.embed(texts),
    )
    np.testing.assert_allclose([row.embedding for row in answer.data], expected.vectors, atol=1e-6)
    assert answer.usage.prompt_tokens == expected.usage.prompt_tokens


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": "a " * 3000}, "Split it"),
        ({"input": []}, "Send 1 to"),
        ({"input": [["a"]]}, "integers"),
        ({"input": "a", "dimensions": 65}, "this model's 64"),
        ({"input": [[1, 2], [791, 5679]]}, "check_embedding_ctx_length=False"),
        ({"input": "a", "extra_body": {"input_type": "image"}}, "Use query"),
        ({"input": "a", "extra_body": {"truncate": "START"}}, "END or NONE"),
    ],
)
def test_what_cannot_be_embedded_is_refused(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.embeddings.create(model="tiny", **fields)


@pytest.mark.parametrize(
    ("text", "extra", "tokens"),
    [
        ("x" * 9, {"truncate": 4}, 4),
        ("x" * 9, {"truncate_prompt_tokens": 5}, 5),
        ("x" * 9, {"truncate": "END", "input_type": "search_query"}, 9),
        ([1, 2], {}, 2),
        ([[70], [71]], {}, 2),
        ([[1, 2, 3]], {"own_token_ids": True}, 3),
    ],
)
def test_other_servers_fields_are_read(client, text, extra, tokens):
    answer = client.embeddings.create(
        model="tiny", input=text, dimensions=8, encoding_format="float", extra_body=extra
    )
    assert (len(answer.data[0].embedding), answer.usage.prompt_tokens) == (8, tokens)
