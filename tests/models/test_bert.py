import json

import pytest

from llamakv.models.convert.bert import bert_layout, bert_metadata
from llamakv.models.convert.checkpoint import Unsupported
from llamakv.models.convert.prompts import prompt_metadata

CONFIG = {"vocab_size": 5}
TOKENIZER = {
    "model": {
        "type": "WordPiece",
        "continuing_subword_prefix": "##",
        "unk_token": "[UNK]",
        "vocab": {"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "Tide": 3, "##s": 4},
    },
    "added_tokens": [
        {"id": n, "content": text, "special": True}
        for n, text in enumerate(["[UNK]", "[CLS]", "[SEP]"])
    ],
    "normalizer": {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": True,
        "lowercase": False,
    },
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
}


def metadata(folder, pooling, *modules):
    listed = [{"type": f"models.{kind}", "path": f"1_{kind}"} for kind in ("Pooling", *modules)]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return bert_metadata(folder, CONFIG, TOKENIZER)


def test_a_cased_checkpoint_keeps_its_case_and_gets_the_mean(tmp_path):
    keys = bert_metadata(tmp_path, CONFIG, TOKENIZER)
    assert keys["tokenizer.ggml.tokens"] == ["[UNK]", "[CLS]", "[SEP]", "▁Tide", "s"]
    assert (keys["tokenizer.ggml.normalizer.lowercase"], keys["bert.pooling_type"]) == (False, 1)


@pytest.mark.parametrize(
    ("pooling", "number"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, 2),
        ({"pooling_mode": "lasttoken"}, 3),
    ],
)
def test_the_pooling_comes_from_the_repository(tmp_path, pooling, number):
    assert metadata(tmp_path, pooling)["bert.pooling_type"] == number


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (({"pooling_mode_max_tokens": True},), "pooling is max_tokens"),
        (({"pooling_mode": ["cls", "mean"]},), "pooling is cls and mean"),
        (({"pooling_mode": "mean"}, "Dense"), "Dense module"),
    ],
)
def test_what_would_give_other_vectors_is_refused(tmp_path, arguments, words):
    with pytest.raises(Unsupported, match=words):
        metadata(tmp_path, *arguments)


def test_relative_positions_are_refused():
    with pytest.raises(Unsupported, match="position_embedding_type"):
        bert_layout({"position_embedding_type": "relative_key"})


def test_a_classifier_is_refused_where_a_reranker_converts():
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    config = dict.fromkeys((*sizes, "vocab_size", "max_position_embeddings"), 2)
    config |= {"architectures": ["BertForSequenceClassification"]}
    assert bert_layout(config | {"num_labels": 1}).weights[-1].name == "cls.output.bias"
    with pytest.raises(Unsupported, match="2 labels"):
        bert_layout(config)


def test_the_prompts_come_from_the_repository(tmp_path):
    assert prompt_metadata(tmp_path) == {}
    metadata(tmp_path, {"pooling_mode": "mean", "include_prompt": False})
    prompts = {"query": "q: ", "document": "", "passage": "p: ", "sts": "s: "}
    config = {"prompts": prompts, "default_prompt_name": "sts"}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(config))
    assert prompt_metadata(tmp_path) == {
        "llamakv.embedding.prompt.query": "q: ",
        "llamakv.embedding.prompt.document": "p: ",
        "llamakv.embedding.prompt.default": "s: ",
        "llamakv.embedding.pools_prompt": False,
    }


def test_a_unigram_tokenizer_keeps_its_scores_and_its_normalizer(tmp_path):
    pieces = [["<unk>", 0], ["<s>", 0], ["</s>", 0], ["▁a", -1.5]]
    steps = [{"type": "WhitespaceSplit"}, {"type": "Metaspace", "replacement": "▁"}]
    tokenizer = {
        "model": {"type": "Unigram", "unk_id": 0, "vocab": pieces},
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": "AQI="},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "post_processor": TOKENIZER["post_processor"],
    }
    keys = bert_metadata(tmp_path, CONFIG, tokenizer)
    names = ("model", "scores", "precompiled_charsmap", "eos_token_id")
    assert [keys[f"tokenizer.ggml.{name}"] for name in names] == [
        "t5",
        [0, 0, 0, -1.5, 0],
        b"\1\2",
        2,
    ]
    with pytest.raises(Unsupported, match="a step Lowercase"):
        bert_metadata(tmp_path, CONFIG, tokenizer | {"normalizer": {"type": "Lowercase"}})
