"""Tiny GGUF models with seeded random weights, one for each kind of memory that llama.cpp has.

They write nonsense, but it depends on the whole prompt: attention is sharp and recurrent state
decays slowly, so a wrong cache moves the logprobs by far more than rounding does.
"""

from pathlib import Path

import gguf
import numpy as np

KINDS = ("llama", "gemma3", "mamba", "lfm2", "qwen35")
SLIDING_WINDOW = 32
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def _byte_tokens():
    """GPT-2's printable stand-in for each byte, in byte order."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


_MERGES = (
    "Ġ t,Ġ a,h e,i n,r e,o n,Ġt he,e r,Ġ s,a t,Ġ w,Ġ o,e n,Ġ c,i t,i s,a n,o r,e s,Ġ b,e d,Ġ f,"
    "in g,Ġ p,o u,Ġa n,a l,a r,Ġt o,Ġ m,Ġo f,Ġ in,Ġ d,Ġ h,Ġan d,l l,he ll,hell o,u s,us er"
)
MERGES = _MERGES.split(",")
CONTROL = ["<|endoftext|>", "<s>", "<|im_start|>", "<|im_end|>"]
USER_DEFINED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
PLAIN = _byte_tokens() + [merge.replace(" ", "") for merge in MERGES]
TOKENS = PLAIN + CONTROL + USER_DEFINED
"""By id. A byte's id is its value."""

_WIDTH = _HEAD = _HIDDEN = 64


def write_tiny(kind, path, **options):
    """Write a model of one of the `KINDS` or `_POSITIONS`, or of experts."""
    mixtures = {"experts": _experts, "many_experts": lambda weights: _experts(weights, 32)}
    weights, build = Weights(), (_BUILDERS | _POSITIONS | mixtures)[kind]
    kind = "llama" if kind in ("longrope", *mixtures) else kind
    # Small embeddings leave the logits to the layers, and so to the context.
    weights.normal("token_embd.weight", (len(TOKENS), _WIDTH), 0.5)
    weights.matrix("output", len(TOKENS), _WIDTH, gain=2)
    weights.norm("token_embd_norm" if kind == "lfm2" else "output_norm")
    return write_gguf(kind, path, weights, build(weights), **options)


def write_gguf(
    kind,
    path,
    weights,
    own_settings,
    *,
    chat_template=CHATML,
    add_bos=False,
    context_length=2048,
    metadata=None,
):
    """`metadata` sets keys by their whole names."""
    settings = {
        "context_length": context_length,
        "embedding_length": _WIDTH,
        "feed_forward_length": _HIDDEN,
        "attention.head_count": 1,
        "attention.head_count_kv": 1,
        "attention.key_length": _HEAD,
        "attention.value_length": _HEAD,
        "attention.layer_norm_rms_epsilon": 1e-5,
    } | own_settings

    types = gguf.TokenType
    keys = {f"{kind}.{key}": value for key, value in settings.items()} | {
        "general.name": f"tiny-{kind}",
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.merges": MERGES,
        "tokenizer.ggml.token_type": [int(types.NORMAL)] * len(PLAIN)
        + [int(types.CONTROL)] * len(CONTROL)
        + [int(types.USER_DEFINED)] * len(USER_DEFINED),
        "tokenizer.ggml.bos_token_id": TOKENS.index("<s>"),
        "tokenizer.ggml.eos_token_id": TOKENS.index("<|im_end|>"),
        "tokenizer.ggml.add_bos_token": add_bos,
    }
    if chat_template is not None:
        keys["tokenizer.chat_template"] = chat_template

    writer = gguf.GGUFWriter(path, kind)
    for key, value in (keys | dict(metadata or {})).items():
        if type(value) is int and value >= 0 and not key.startswith("general.sampling."):
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in weights.tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


class Weights:
    def __init__(self):
        self.tensors = {}
        self._random = np.random.default_rng(0)

    def normal(self, name, shape, scale):
        self.tensors[name] = self._random.normal(0, scale, shape).astype(np.float32)

    def fill(self, name, shape, value):
        self.tensors[name] = np.full(shape, value, np.float32)

    def matrix(self, name, rows, columns, gain=1):
        self.normal(f"{name}.weight", (rows, columns), gain / columns**0.5)

    def norm(self, name, value=1):
        self.fill(f"{name}.weight", _WIDTH, value)

    def attention(self, block, *, normed=False, gated=False):
        self.norm(f"{block}.attn_norm")
        self.matrix(f"{block}.attn_q", _HEAD * (2 if gated else 1), _WIDTH, gain=1.5)
        self.matrix(f"{block}.attn_k", _HEAD, _WIDTH)
        self.matrix(f"{block}.attn_v", _HEAD, _WIDTH)
        self.matrix(f"{block}.attn_output", _WIDTH, _HEAD, gain=2)
        if normed:
            self.norm(f"{block}.attn_q_norm", 1.5)
            self.norm(f"{block}.attn_k_norm")

    def feed_forward(self, block, norm="ffn_norm"):
        self.norm(f"{block}.{norm}")
        self.matrix(f"{block}.ffn_gate", _HIDDEN, _WIDTH)
        self.matrix(f"{block}.ffn_up", _HIDDEN, _WIDTH)
        self.matrix(f"{block}.ffn_down", _WIDTH, _HIDDEN, gain=0.5)


def _llama(weights):
    for block in ("blk.0", "blk.1"):
        weights.attention(block)
        weights.feed_forward(block)
    return {"block_count": 2}


def _experts(weights, count=6):
    """Its router goes by the token alone, so that rounding changes no route."""
    weights.attention("blk.0")
    weights.fill("blk.0.attn_output.weight", (_WIDTH, _HEAD), 0)
    weights.norm("blk.0.ffn_norm")
    weights.matrix("blk.0.ffn_gate_inp", count, _WIDTH)
    for name in ("gate", "up", "down"):
        weights.normal(f"blk.0.ffn_{name}_exps.weight", (count, _HIDDEN, _WIDTH), _WIDTH**-0.5)
    return {"block_count": 1, "expert_count": count, "expert_used_count": 2}


def _gemma3(weights):
    """A sliding-window layer, then a global one."""
    weights.tensors["token_embd.weight"] /= _WIDTH**0.5  # Gemma multiplies by this.
    for block in ("blk.0", "blk.1"):
        weights.attention(block, normed=True)
        weights.feed_forward(block)
        weights.norm(f"{block}.post_attention_norm", 0.6)
        weights.norm(f"{block}.post_ffw_norm", 0.3)
    return {
        "block_count": 2,
        "attention.sliding_window": SLIDING_WINDOW,
        "attention.sliding_window_pattern": 2,
    }


def _mamba(weights):
    inner, state, rank = 2 * _WIDTH, 16, 4
    for block in ("blk.0", "blk.1"):
        weights.norm(f"{block}.attn_norm")
        weights.matrix(f"{block}.ssm_in", 2 * inner, _WIDTH)
        weights.matrix(f"{block}.ssm_conv1d", inner, 4)
        weights.fill(f"{block}.ssm_conv1d.bias", inner, 0)
        weights.matrix(f"{block}.ssm_x", rank + 2 * state, inner)
        weights.matrix(f"{block}.ssm_dt", inner, rank)
        weights.fill(f"{block}.ssm_dt.bias", inner, -2)
        weights.fill(f"{block}.ssm_a", (inner, state), -np.geomspace(0.005, 0.5, state))
        weights.fill(f"{block}.ssm_d", inner, 1)
        weights.matrix(f"{block}.ssm_out", _WIDTH, inner)
    return {
        "block_count": 2,
        "feed_forward_length": 0,
        "attention.head_count": 0,
        "attention.head_count_kv": 0,
        "ssm.conv_kernel": 4,
        "ssm.inner_size": inner,
        "ssm.state_size": state,
        "ssm.time_step_rank": rank,
    }


def _lfm2(weights):
    """A short convolution, then attention."""
    weights.norm("blk.0.attn_norm")
    weights.matrix("blk.0.shortconv.conv", _WIDTH, 3)
    weights.matrix("blk.0.shortconv.in_proj", 3 * _WIDTH, _WIDTH)
    weights.matrix("blk.0.shortconv.out_proj", _WIDTH, _WIDTH, gain=0.5)
    weights.attention("blk.1", normed=True)
    for block in ("blk.0", "blk.1"):
        weights.feed_forward(block)
    return {"block_count": 2, "attention.head_count_kv": [0, 1], "shortconv.l_cache": 3}


def qwen35(weights):
    """A gated delta net, then gated attention."""
    weights.norm("blk.0.attn_norm")
    weights.matrix("blk.0.attn_qkv", 3 * _HEAD, _WIDTH)
    weights.matrix("blk.0.attn_gate", _HEAD, _WIDTH)
    weights.matrix("blk.0.ssm_conv1d", 3 * _HEAD, 4)
    weights.fill("blk.0.ssm_dt.bias", 1, -2)
    weights.fill("blk.0.ssm_a", 1, -0.01)
    weights.matrix("blk.0.ssm_beta", 1, _WIDTH)
    weights.matrix("blk.0.ssm_alpha", 1, _WIDTH)
    weights.norm("blk.0.ssm_norm")
    weights.matrix("blk.0.ssm_out", _WIDTH, _HEAD)
    weights.attention("blk.1", normed=True, gated=True)
    for block in ("blk.0", "blk.1"):
        weights.feed_forward(block, norm="post_attention_norm")
    return {
        "block_count": 2,
        "full_attention_interval": 2,
        "rope.dimension_count": _HEAD,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.inner_size": _HEAD,
        "ssm.state_size": _HEAD,
        "ssm.time_step_rank": 1,
        "ssm.group_count": 1,
    }


def _longrope(weights):
    for name, most in (("short", 2), ("long", 30)):
        weights.fill(f"rope_factors_{name}.weight", _HEAD // 2, np.linspace(1, most, _HEAD // 2))
    scaling = {"rope.scaling.type": "longrope", "rope.scaling.original_context_length": 512}
    return _llama(weights) | scaling | {"rope.scaling.attn_factor": 1.2}


def _stablelm(weights):
    """Only a quarter of each head turns, in halves."""
    for name in ("output_norm", "blk.0.attn_norm", "blk.1.attn_norm"):
        weights.fill(f"{name}.bias", _WIDTH, 0)
    return _llama(weights) | {"rope.dimension_count": 16, "attention.layer_norm_epsilon": 1e-5}


def _gpt2(weights):
    """Positions are learnt, and added to the embeddings."""
    weights.normal("position_embd.weight", (2048, _WIDTH), 0.5)
    for name in ("attn_norm", "ffn_norm"):
        weights.norm(f"blk.0.{name}")
    for name, times in (("attn_qkv", 3), ("attn_output", 1), ("ffn_up", 1), ("ffn_down", 1)):
        weights.matrix(f"blk.0.{name}", times * _WIDTH, _WIDTH)
    for name, tensor in list(weights.tensors.items()):
        if name.startswith(("blk", "output_norm")):
            weights.fill(name.replace("weight", "bias"), len(tensor), 0)
    return {"block_count": 1, "attention.layer_norm_epsilon": 1e-5}


def _qwen2vl(weights):
    """A position has a time, a row and a column."""
    return _llama(weights) | {"rope.dimension_sections": [8, 12, 12, 0]}


_POSITIONS = {"longrope": _longrope, "stablelm": _stablelm, "gpt2": _gpt2, "qwen2vl": _qwen2vl}
_BUILDERS = dict(zip(KINDS, (_llama, _gemma3, _mamba, _lfm2, qwen35), strict=True))
