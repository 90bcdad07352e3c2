"""LangChain's and LlamaIndex's default vector stores work, or are told the setting to change."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import openai
import pytest

from tests.api.test_embedding import IDS, MINILM, TEXTS, VECTORS

QUESTION = "I cannot log in"


@pytest.fixture(autouse=True)
def bundled_data(monkeypatch, tmp_path_factory):
    """LangChain would download OpenAI's vocabulary, which LlamaIndex's package has."""
    bundled = Path(find_spec("llama_index.core").origin).with_name("_static")
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(bundled / "tiktoken_cache"))
    # NLTK reads no hard links, and uv installs them.
    if not (copy := tmp_path_factory.getbasetemp() / "nltk").exists():
        shutil.copytree(bundled / "nltk_cache", copy)
    monkeypatch.setenv("NLTK_DATA", str(copy))


def langchain_store(http, **settings):
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import OpenAIEmbeddings

    address = {"base_url": "http://localhost/v1", "api_key": "none", "http_client": http}
    return InMemoryVectorStore(OpenAIEmbeddings(**address, **settings))


def test_langchain(open_engine):
    with open_engine(MINILM).http_client() as http:
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            langchain_store(http).add_texts(TEXTS[:1])
        own = http.post("/v1/embeddings", json={"input": [IDS[0]]}).json()["data"][0]
        assert np.dot(own["embedding"], VECTORS[0]) > 0.999

        store = langchain_store(http, check_embedding_ctx_length=False)
        store.add_texts(TEXTS[:2])
        assert store.similarity_search(QUESTION, k=1)[0].page_content == TEXTS[1]
        with pytest.raises(openai.BadRequestError, match="--auto-truncate"):
            store.add_texts(["word " * 1024])


def test_a_model_with_no_start_token_tells_langchains_ids_from_its_own(open_engine, real_model):
    engine = open_engine(real_model)
    with engine.http_client() as http:
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            langchain_store(http).add_texts(TEXTS[:2])
        ids = [engine.tokenize(text) for text in TEXTS[:2]]
        rows = http.post("/v1/embeddings", json={"input": ids}).json()["data"]
    expected = engine.embed(TEXTS[:2]).vectors
    np.testing.assert_allclose([row["embedding"] for row in rows], expected, atol=1e-6)


@pytest.mark.parametrize("auto_truncate", [False, True])
def test_llamaindex(open_engine, auto_truncate):
    from llama_index.core import Document, VectorStoreIndex
    from llama_index.core.node_parser import SentenceSplitter
    from llama_index.embeddings.openai import OpenAIEmbedding

    documents = [Document(text=text) for text in (*TEXTS[:2], "Bees make honey. " * 300)]
    with open_engine(MINILM, auto_truncate=auto_truncate).http_client() as http:
        model = OpenAIEmbedding(api_base="http://localhost/v1", api_key="none", http_client=http)
        smaller = {}
        if not auto_truncate:
            with pytest.raises(openai.BadRequestError, match="--auto-truncate"):
                VectorStoreIndex.from_documents(documents, embed_model=model)
            smaller = {"transformations": [SentenceSplitter(chunk_size=256)]}
        index = VectorStoreIndex.from_documents(documents, embed_model=model, **smaller)
        assert index.as_retriever().retrieve(QUESTION)[0].text == TEXTS[1]
