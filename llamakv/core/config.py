"""Engine options."""

import re
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypedDict, get_args

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from llamakv.core.embedding import InputType
from llamakv.core.errors import InvalidRequestError
from llamakv.core.options import RequestOptions, Scale, check_options, explain
from llamakv.core.reply_format import ReplyFormat
from llamakv.core.store import Store

RopeScaling = Literal["none", "linear", "yarn", "longrope"]
ROPE_SCALINGS = get_args(RopeScaling)
"""By llama.cpp's number for each."""
SplitMode = Literal["none", "layer", "row", "tensor"]
SPLIT_MODES = get_args(SplitMode)
"""By llama.cpp's number for each."""
Override = bool | int | float | str
KvType = Literal["f16", "q8_0", "q4_0"]
_HOST = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:[0-9]{1,5})?")
_PathName = str | PathLike[str]
_MOST_BYTES = 1 << 60
_LONGEST_OVERRIDE = 127  # llama_model_kv_override has 128 bytes for a key, and for a text.
_Share = Annotated[float, Field(ge=0)]


class EngineConfig(BaseModel):
    """Every engine option. None picks a value that fits the model and the machine."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
    )

    n_ctx: int | None = Field(default=None, ge=0, le=1 << 24)
    """KV cells shared by all requests. 0 is the model's context. Default: that, if there is room.

    One request may use all of them, up to the model's context. The default stays within
    `context_share`, but is 16,384 wherever that [fits](builds.md#fitting-in-memory).
    """
    context_share: float | None = Field(default=None, ge=0, le=1)
    """How much of the free memory a default context may grow to take. Default: 0.25.

    That is, of what the weights leave. A server with one model takes 0.75.
    """
    parallel: int | None = Field(default=None, ge=1, le=255)
    """The most requests that run together. Default: 16.

    Where requests keep checkpoints, as a hybrid model's do, it is from 4 to 16, by `n_seq_max`.
    """
    max_queue: int = Field(default=1024, ge=0)
    """The most requests that wait. With one more, [one](fairness.md) gets BusyError."""
    n_batch: int = Field(default=512, ge=1, le=1 << 16)
    """The most tokens in one step.

    Left out, it is at least `n_ubatch`, and four times that if the layers lie on several GPUs.
    """
    n_ubatch: int | None = Field(default=None, ge=1, le=1 << 16)
    """The most tokens that llama.cpp computes at once. Default: a whole step, or 512.

    A smaller one saves memory, and lets the parts of a step pipeline across GPUs.
    """
    n_seq_max: int | None = Field(default=None, ge=1, le=255)
    """The most running and cached sequences. Default: 64; sliding window 32; recurrent 4 to 48.

    Each sequence of a recurrent or hybrid model has a state, so their number follows memory. At
    most 255, or 127 with a sliding window.
    """
    n_threads: int | None = Field(default=None, ge=1, le=512)
    """The most CPU threads. Default: the physical cores that this process may use.

    That is, within the affinity and the cgroup quota. Fewer run while other work takes cores.
    """
    n_gpu_layers: int | None = Field(default=None, ge=-1, le=(1 << 31) - 1)
    """Layers to run on the GPU, or -1 for all. Default: as many as fit."""
    tensor_split: tuple[_Share, ...] | None = Field(default=None, min_length=1, max_length=16)
    """Each GPU's share of the model. Default: llama.cpp's."""
    split_mode: SplitMode | None = None
    """How several GPUs share the model. Default: by layer, or `none` if only main_gpu is given.

    `none`, `layer`, `row`, `tensor`, or llama.cpp's constant.
    """
    main_gpu: int | None = Field(default=None, ge=0, le=15)
    """The GPU that takes the model when it is not split, counted from 0."""
    flash_attn: bool | None = None
    """Use flash attention. Default: where the device has it.

    Without it, every cell of the pool costs each request time.
    """
    swa_full: bool | None = None
    """Keep the cells that have left a sliding window. Default: if they fit.

    See [sliding windows](builds.md#sliding-windows).
    """
    kv_overrides: Mapping[str, Override] = {}
    """Values to use in place of those in the model's header, by key."""
    use_mmap: bool = True
    """Map the weights instead of reading them."""
    use_mlock: bool = False
    """Keep the weights from being swapped out."""
    trial_run: bool = True
    """Try a new model or projector once in a child process, where a crash does no harm.

    See [damaged models](limits.md#damaged-models). The
    [build is probed](builds.md#choosing-a-code-path) regardless.
    """
    rope_scaling_type: RopeScaling | None = None
    """How positions are scaled. RoPE options default to the model's own.

    `none`, `linear`, `yarn`, `longrope`, or llama.cpp's constant.
    """
    rope_freq_base: float | None = Field(default=None, ge=0)
    """RoPE base frequency.

    Setting this, `rope_freq_scale` or `yarn_orig_ctx` lets a request go past the model's context,
    up to `n_ctx`.
    """
    rope_freq_scale: float | None = Field(default=None, ge=0)
    """RoPE frequency scale. 0.5 doubles the model's context."""
    yarn_ext_factor: float | None = None
    """YaRN extrapolation mix."""
    yarn_attn_factor: float | None = None
    """YaRN magnitude scale."""
    yarn_beta_fast: float | None = None
    """YaRN low correction dimension."""
    yarn_beta_slow: float | None = None
    """YaRN high correction dimension."""
    yarn_orig_ctx: int | None = Field(default=None, ge=0, le=1 << 24)
    """The context that the model had before YaRN."""
    chat_template: str | None = None
    """Jinja source to use in place of the model's chat template."""
    reply_format: ReplyFormat | None = None
    """How replies lay out reasoning and tool calls. Default: derived from the chat template.

    See [formats](tools.md#formats).
    """
    kernels: Literal["auto", "llama.cpp"] = "auto"
    """'llama.cpp' turns llamakv's own CPU kernels off.

    See [the kernels](kernels.md).
    """
    speculation: bool = True
    """Draft tokens and verify them in one step, whenever that is measured to pay.

    See [speculation](architecture.md#speculation).
    """
    draft_model: str | None = None
    """A small attention-only model with the same vocabulary, to draft with."""
    projector: Path | Literal[False] | None = None
    """The mmproj file for images, audio and video. Default: the one beside the model.

    False turns [media](media.md) off.
    """
    image_max_tokens: int | None = Field(default=None, ge=4, le=1 << 16)
    """The most cells of a picture, where the projector can scale. Default: the projector's."""
    media_dirs: tuple[Path, ...] = ()
    """Folders whose files a part's URL may name.

    See [files and hosts](media.md#files-and-hosts).
    """
    media_hosts: tuple[str, ...] = ()
    """Hosts that a part's URL may be fetched from, each as host or host:port."""
    adapters: Mapping[str, tuple[Path, Scale]] = {}
    """LoRA adapters for requests to choose from: by name, a GGUF file, or a file and a scale.

    See [adapters](adapters.md).
    """
    embedding_prompts: Mapping[InputType, str] = {}
    """What `embed` puts before a `query` and before a `document`. Default: the repository's.

    See [prompts](embeddings.md#queries-and-documents).
    """
    auto_truncate: bool = False
    """Cut a text that is too long to embed or rerank, unless the call says otherwise."""
    kv_type: KvType = "f16"
    """How the KV pool and the tiers hold keys and values. q8_0 takes about half the bytes.

    `f16`, `q8_0` or `q4_0`.
    """
    cache_ram_size: ByteSize | None = Field(default=None, le=_MOST_BYTES)
    """RAM for what leaves the pool, such as 2GB, or 0. Default: a quarter of the free, to 4GiB.

    See [tiers](cache.md#tiers).
    """
    cache_dir: Path | None = None
    """A folder to keep KV in, across restarts. Processes may share it."""
    cache_dir_size: ByteSize = Field(default=ByteSize(8 << 30), le=_MOST_BYTES)
    """The most that the folder holds, such as 20GB. 0 turns it off."""
    cache_url: str | None = Field(default=None, repr=False)
    """A Valkey server to keep KV on, across machines: valkey://host:port/0.

    See [Valkey](cache.md#valkey).
    """
    cache_url_size: ByteSize = Field(default=ByteSize(8 << 30), ge=1, le=_MOST_BYTES)
    """The most that the server holds."""
    cache_store: Store | None = None
    """A store of your own, as the last tier.

    See [its contract](cache.md#a-store-of-your-own).
    """
    cache_secret: str | None = Field(default=None, repr=False)
    """Signs what goes to cache_url and cache_store. Engines share KV if they share this.

    At least 16 characters. Default: the user's own.
    """
    defaults: dict[str, Any] = Field(default_factory=dict)
    """Request options for every request that does not set them."""

    @field_validator("defaults", mode="before")
    @classmethod
    def _check_defaults(cls, value: Any) -> Any:
        return check_options(value) if isinstance(value, Mapping) else value or {}

    @field_validator("cache_dir", mode="before")
    @classmethod
    def _check_folder(cls, value: Any) -> Any:
        if isinstance(value, str) and (not value or "://" in value or "\0" in value):
            raise ValueError("cache_dir must be a folder's path. A server goes in cache_url.")
        return value

    @field_validator("projector", mode="before")
    @classmethod
    def _check_projector(cls, value: Any) -> Any:
        if not (value is None or value is False or _is_path(value)):
            raise ValueError("projector takes an mmproj file's path, or False for none.")
        return value

    @field_validator("media_dirs", mode="before")
    @classmethod
    def _check_media_dirs(cls, value: Any) -> Any:
        if not (isinstance(value, list | tuple | set) and all(map(_is_path, value))):
            raise ValueError("media_dirs takes a list of folders, as in ['photos'].")
        return value

    @field_validator("media_hosts")
    @classmethod
    def _check_media_hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        for host in hosts:
            if not _HOST.fullmatch(host):
                raise ValueError(
                    f"media_hosts has {host!r:.60}. Write example.com or example.com:8080, "
                    "with no scheme, path or wildcard."
                )
        return hosts

    @field_validator("adapters", mode="before")
    @classmethod
    def _add_scales(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            raise ValueError("adapters takes names and files, as in {'sql': 'sql-lora.gguf'}.")
        return {name: (given, 1) if _is_path(given) else given for name, given in value.items()}

    @field_validator("cache_secret", mode="before")
    @classmethod
    def _check_secret(cls, value: Any) -> Any:
        if value is not None and not (isinstance(value, str) and len(value) >= 16):
            raise ValueError("cache_secret must be text of 16 characters or more. Make it random.")
        return value

    @field_validator("cache_store")
    @classmethod
    def _check_store_name(cls, store: Store | None) -> Store | None:
        if store is not None and store.name in ("pool", "ram", "disk", "valkey", "file"):
            raise ValueError(f"cache_store is named {store.name!r}, like a built-in. Rename it.")
        return store

    @field_validator("draft_model", mode="before")
    @classmethod
    def _accept_paths(cls, value: Any) -> Any:
        return value.__fspath__() if isinstance(value, PathLike) else value

    @field_validator("rope_scaling_type", mode="before")
    @classmethod
    def _accept_llama_cpp_constants(cls, value: Any) -> Any:
        numbered = {-1: None, **dict(enumerate(ROPE_SCALINGS))}
        return numbered.get(value, value) if isinstance(value, int) else value

    @field_validator("split_mode", mode="before")
    @classmethod
    def _accept_split_constants(cls, value: Any) -> Any:
        return dict(enumerate(SPLIT_MODES)).get(value, value) if type(value) is int else value

    @field_validator("kv_overrides", mode="before")
    @classmethod
    def _check_overrides(cls, overrides: Any) -> Any:
        if not isinstance(overrides, Mapping | None):
            raise ValueError("kv_overrides takes keys and values, as in {'llama.block_count': 2}.")
        for key, value in (overrides or {}).items():
            if not (key and _is_short_text(key) and _is_override(value)):
                raise ValueError(
                    f"kv_overrides has {key!r:.60}: {value!r:.60}. Give a boolean, a number that "
                    f"fits in 32 bits or a text. Keys and texts may have {_LONGEST_OVERRIDE} bytes."
                )
        return overrides or {}

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for name, limit in (("n_seq_max", self.n_seq_max), ("n_batch", self.n_batch)):
            if self.parallel and limit and self.parallel > limit:
                raise ValueError(
                    f"parallel is {self.parallel} but {name} is {limit}. "
                    f"Lower parallel, or raise {name}."
                )
        if self.tensor_split is not None and not any(self.tensor_split):
            raise ValueError("tensor_split gives no GPU a share. Make one of its values positive.")
        if self.flash_attn is False and self.kv_type != "f16":
            raise ValueError(f"kv_type={self.kv_type!r} needs flash attention. Remove one of them.")
        if self.draft_model and not self.speculation:
            raise ValueError("draft_model has no effect with speculation=False. Remove one.")
        return self


class EngineOptions(TypedDict, total=False):
    """`EngineConfig`'s fields as keywords, for editors and type checkers."""

    n_ctx: int | None
    context_share: float | None
    parallel: int | None
    max_queue: int
    n_batch: int
    n_ubatch: int | None
    n_seq_max: int | None
    n_threads: int | None
    n_gpu_layers: int | None
    tensor_split: Sequence[float] | None
    split_mode: SplitMode | int | None
    main_gpu: int | None
    flash_attn: bool | None
    swa_full: bool | None
    kv_overrides: Mapping[str, Override] | None
    use_mmap: bool
    use_mlock: bool
    trial_run: bool
    rope_scaling_type: RopeScaling | int | None
    rope_freq_base: float | None
    rope_freq_scale: float | None
    yarn_ext_factor: float | None
    yarn_attn_factor: float | None
    yarn_beta_fast: float | None
    yarn_beta_slow: float | None
    yarn_orig_ctx: int | None
    chat_template: str | None
    reply_format: ReplyFormat | Mapping[str, Any] | None
    kernels: Literal["auto", "llama.cpp"]
    speculation: bool
    draft_model: str | PathLike[str] | None
    projector: _PathName | Literal[False] | None
    image_max_tokens: int | None
    media_dirs: Sequence[_PathName]
    media_hosts: Sequence[str]
    adapters: Mapping[str, _PathName | tuple[_PathName, float]]
    embedding_prompts: Mapping[InputType, str]
    auto_truncate: bool
    kv_type: KvType
    cache_ram_size: int | str | None
    cache_dir: str | PathLike[str] | None
    cache_dir_size: int | str
    cache_url: str | None
    cache_url_size: int | str
    cache_store: Store | None
    cache_secret: str | None
    defaults: RequestOptions | None


def _is_path(value: object) -> bool:
    return isinstance(value, PathLike) or (isinstance(value, str) and "\0" not in value != "")


def _is_short_text(value: object) -> bool:
    if not isinstance(value, str) or not value.isprintable():
        return False
    return len(value.encode()) <= _LONGEST_OVERRIDE


def _is_override(value: object) -> bool:
    if isinstance(value, int):
        return -(1 << 31) <= value < 1 << 32
    return isinstance(value, float) or _is_short_text(value)


def refuse_engine_options(options: Mapping[str, Any]) -> None:
    """For a request's options."""
    if misplaced := sorted(options.keys() & EngineOptions.__annotations__.keys()):
        raise InvalidRequestError(f"{misplaced[0]!r} is an engine option. Pass it to Engine().")


def make_config(base: EngineConfig | None, options: Mapping[str, Any]) -> EngineConfig:
    """`base` with `options` applied, or a typed error that names the bad option."""
    if not isinstance(base, EngineConfig | None):
        raise InvalidRequestError("config must be an EngineConfig. Pass a dict as **keywords.")
    if misplaced := sorted(options.keys() & RequestOptions.__annotations__.keys()):
        raise InvalidRequestError(
            f"{misplaced[0]!r} is a request option. Pass it to chat() or complete(), "
            f"or give the engine defaults={{{misplaced[0]!r}: ...}}."
        )
    try:
        given = {name: getattr(base, name) for name in base.model_fields_set} if base else {}
        return EngineConfig.model_validate({**given, **options})
    except ValidationError as error:
        raise InvalidRequestError(explain(error, EngineConfig.model_fields)) from None
