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
        ({"input": "a", "dimensions": 3}, "this model's 64"),
    ],
)
def test_what_cannot_be_embedded_is_refused(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.embeddings.create(model="tiny", **fields)
