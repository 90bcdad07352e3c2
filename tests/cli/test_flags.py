"""From flags to options."""

import shlex

import pytest
from cyclopts import App

from llamakv import EngineConfig
from llamakv.cli.commands import ask
from llamakv.cli.flags import _FLAG_NOTES, make_engine_config
from llamakv.cli.usage import UsageError

APP = App(default_command=ask)


def config(flags):
    _, bound, _ = APP.parse_args(["model", *shlex.split(flags)], exit_on_error=False)
    return make_engine_config(bound.kwargs)


def test_no_flags_leave_every_default_but_the_disk_cache_to_the_engine(tmp_path):
    assert config("") == EngineConfig(cache_dir=tmp_path / "default-cache")


def test_media_and_adapters_have_flags():
    given = config(
        """--projector none --media-dirs a,b --media-hosts x.org:81 --adapter sql
        --adapters '{"sql": "s.gguf", "t": ["t.gguf", 0.5]}'"""
    )
    assert (given.projector, given.media_hosts) == (False, ("x.org:81",))
    assert [folder.name for folder in given.media_dirs] == ["a", "b"]
    assert [(p.name, scale) for p, scale in given.adapters.values()] == [
        ("s.gguf", 1),
        ("t.gguf", 0.5),
    ]
    assert given.defaults == {"adapter": "sql"}
    assert config("""--adapter '{"sql": 2}'""").defaults == {"adapter": {"sql": 2}}


def test_the_further_samplers_have_flags_and_a_listed_text_may_start_with_a_hyphen():
    assert config(
        """--typical-p 0.9 --xtc-probability 0.5 --dry-multiplier 0.8 --dry-penalty-last-n -1
        --dry-sequence-breakers - --dry-sequence-breakers : --choices -x"""
    ).defaults == {
        "typical_p": 0.9,
        "xtc_probability": 0.5,
        "dry_multiplier": 0.8,
        "dry_penalty_last_n": -1,
        "dry_sequence_breakers": ("-", ":"),
        "choices": ("-x",),
    }
    assert config("--dry-sequence-breakers ''").defaults == {"dry_sequence_breakers": ()}


def test_every_kind_of_value_reaches_its_option():
    assert config(
        """--n-gpu-layers -1 --no-use-mmap --tensor-split 3,1 --rope-scaling-type none
        --chat-template '{{ messages }}' --no-thinking --temperature 0 --system None
        --stop --- --stop '["a"]' --stop 'b c' --logit-bias '{"7": -2}' --presence-penalty -0.5
        --chat-template-kwargs '{"effort": "low"}' --cache-dir kv --cache-ram-size 2GB"""
    ) == EngineConfig(
        cache_dir="kv",
        cache_ram_size=2_000_000_000,
        n_gpu_layers=-1,
        use_mmap=False,
        tensor_split=(3, 1),
        rope_scaling_type="none",
        chat_template="{{ messages }}",
        defaults={
            "thinking": False,
            "temperature": 0,
            "system": "None",
            "stop": ["---", '["a"]', "b c"],
            "logit_bias": {7: -2},
            "presence_penalty": -0.5,
            "chat_template_kwargs": {"effort": "low"},
        },
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--logit-bias {7:1}", "--logit-bias is not JSON"),
        ("--schema missing.json", "nor a file that can be read"),
        ("--grammar missing.gbnf", "nor a file that can be read"),
        ("--chat-template-kwargs [1]", "chat_template_kwargs"),
        ("--chat-template missing.jinja", "neither Jinja source nor a file"),
        ("--tensor-split 1,x", "tensor_split"),
        ("--n-ctx -5", "n_ctx"),
    ],
)
def test_a_bad_value_is_a_usage_error(flags, words):
    with pytest.raises(UsageError, match=words):
        config(flags)


def test_every_flag_has_help_and_all_help_has_a_flag():
    flags = {a.field_info.name: a.parameter.help for a in APP.assemble_argument_collection()}
    assert [name for name, text in flags.items() if not text] == []
    assert _FLAG_NOTES.keys() <= flags.keys()
