"""Who runs each workload, with which flags, and the targets."""

from dataclasses import dataclass, field, replace

from benchmarks import workloads
from benchmarks.workloads import Workload

OURS, SERVER, LLAMA, FORK = "llamakv", "llama-server", "Llama", "ik_llama.cpp"
SERVED, OPENVINO = "llamakv serve", "openvino-genai"


@dataclass(frozen=True)
class Entry:
    """A side with one set of flags: command-line flags for a server, else JSON keywords.

    Of the entries with the same `column`, the fastest is reported.
    """

    side: str
    flags: str
    name: str = ""

    @property
    def column(self) -> str:
        return f"{self.side} {self.name}".strip()


@dataclass(frozen=True)
class Race:
    """`targets` gives, for groups of columns, how much faster than their best `ours` must be."""

    title: str
    workload: Workload
    ours: Entry
    others: list[Entry]
    targets: dict[tuple[str, ...], float] = field(default_factory=dict)
    rounds_factor: int = 1
    """Short races get more rounds."""


# Speculation is off wherever it is not the subject, so that its gain and the kernels' stay apart.
_PLAIN = Entry(OURS, '{"speculation": false}')
_DRAFTING = Entry(OURS, "{}")
_NO_DRAFTS = Entry(OURS, '{"speculation": false}', "without speculation")
_NO_KERNELS = Entry(OURS, '{"speculation": false, "kernels": "llama.cpp"}', "without kernels")

_SLOTS = "-np 8 -c 26624 --cache-ram 0"
_ONE = "-np 1 -c 4096 --cache-ram 0"
_DEFAULTS = Entry(SERVER, "", "defaults")
_SMALL_BATCH = Entry(SERVER, "-b 64", "-b 64")
_SERVERS = [Entry(SERVER, f"{_SLOTS} -no-kvu -fa {flash}") for flash in ("on", "off")]
_UNIFIED = Entry(SERVER, f"{_SLOTS} -kvu -fa on --no-cache-idle-slots")
_SERIAL = [Entry(SERVER, f"{_ONE} -fa {flash}") for flash in ("on", "off")]
_LLAMAS = [Entry(LLAMA, f'{{"flash_attn": {flash}}}') for flash in ("true", "false")]
_FORKS = [Entry(FORK, f"{_ONE} -rtr -fa {flash}") for flash in ("on", "off")]
_SINGLE = [*_SERVERS, *_LLAMAS, *_FORKS]
# Behind one long prompt a shared pool only makes a server slower: it holds a copy for each slot.
_MANY = [*_SINGLE, _UNIFIED, Entry(FORK, f"{_SLOTS} -rtr")]
_NGRAM = "--spec-type ngram-simple --spec-ngram-simple-size-n"
_SPECULATING = [
    *(
        Entry(SERVER, f"{_ONE} -fa {flash} {drafts}")
        for flash in ("on", "off")
        for drafts in (
            "--spec-default",
            f"{_NGRAM} 3 --spec-ngram-simple-size-m 8",
            f"{_NGRAM} 4 --spec-ngram-simple-size-m 16",
            f"{_NGRAM} 8 --spec-ngram-simple-size-m 32",
        )
    ),
    *(Entry(LLAMA, f'{{"flash_attn": false, "lookup": {n}}}') for n in (0, 4, 10)),
    *(
        Entry(FORK, f"{_ONE} -rtr --spec-type {drafts}")
        for drafts in (
            "ngram-mod:n_max=32,n_min=2,ngram_size_n=8",
            "ngram-simple:n_max=16,ngram_size_n=4,ngram_size_m=16",
            "suffix:n_max=16,n_min=2,suffix_min_match_len=3",
        )
    ),
]
_PEERS = (SERVER, LLAMA)


def _over_http(races: list[Race]) -> list[Race]:
    """Against a server, ours is one too. The engine in process stays as a column."""
    return [
        replace(race, ours=replace(race.ours, side=SERVED), others=[race.ours, *race.others])
        if any(entry.side == SERVER for entry in race.others)
        else race
        for race in races
    ]


def engine_races() -> list[Race]:
    """Scheduling and prefix sharing, on the real model."""
    defaults = (_DEFAULTS.column,)
    single = [_NO_KERNELS, _DEFAULTS, *_SERIAL, *_LLAMAS, *_FORKS]
    races = [
        Race("One cold request", workloads.cold_request, _PLAIN, single, {defaults: 0.97}),
        Race("One long stream", workloads.long_stream, _PLAIN, single, {defaults: 0.97}),
        Race(
            "Eight callers, one new system prompt",
            workloads.shared_system,
            _PLAIN,
            single,
            {_PEERS: 1.4, defaults: 2},
        ),
        Race(
            "Next caller after a cancel",
            workloads.cancel,
            _PLAIN,
            [_NO_KERNELS, _DEFAULTS, _SMALL_BATCH, Entry(LLAMA, '{"n_ctx": 4096}', "defaults")],
            {(*defaults, f"{LLAMA} defaults"): 10, (_SMALL_BATCH.column,): 1},
        ),
    ]
    return _over_http(races)


def kernel_races(*, real: bool, avx2: bool) -> list[Race]:
    """In an order that lets each find the long prefix that the one before left cached."""

    def targets(for_real: float, for_shape: float) -> dict[tuple[str, ...], float]:
        if avx2:
            return {_PEERS: 1}
        return {_PEERS: for_real if real else for_shape, (FORK,): 1}

    chats = targets(1.6, 1.5) | ({(LLAMA,): 2} if real and not avx2 else {})
    races = [
        Race("Cold prefill", workloads.cold_prefill, _PLAIN, _SINGLE, targets(2.5, 2)),
        Race("Generating, deep", workloads.deep_stream, _PLAIN, _SINGLE, targets(1.6, 1.5)),
        Race("Eight callers, deep", workloads.deep_callers, _PLAIN, _SINGLE, targets(3, 2.5)),
        Race("First token of a turn", workloads.next_turn, _PLAIN, _SINGLE, targets(3, 2.2), 3),
        Race("Eight short chats", workloads.short_chats, _PLAIN, _MANY, chats),
        Race("Generating, shallow", workloads.shallow_stream, _PLAIN, _SINGLE, {_PEERS: 1}, 2),
    ]
    if real:
        editors = [_NO_DRAFTS, *_SPECULATING]
        no_drafts: dict[tuple[str, ...], float] = {(_NO_DRAFTS.column,): 1 / 1.03}
        races += [
            Race("Editing code", workloads.edit_code, _DRAFTING, editors, targets(1.5, 1.5)),
            Race("Free prose", workloads.free_prose, _DRAFTING, [_NO_DRAFTS], no_drafts, 3),
        ]
    return _over_http(races)


def tier_races() -> list[Race]:
    small = Entry(OURS, '{"speculation": false, "n_ctx": 2048}')
    servers = [
        Entry(SERVER, f"{slots} --cache-ram 8192 -fa {flash}")
        for slots in ("-np 4 -c 2048 -no-kvu", "-np 1 -c 2048")
        for flash in ("on", "off")
    ]
    disk = Entry(OURS, '{"speculation": false, "cache_dir": true}')
    off = Entry(OURS, _PLAIN.flags, "with no disk tier")
    return [
        Race("32 conversations", workloads.many_conversations, small, servers, {(SERVER,): 1}),
        Race("Disk tier on", workloads.replies_in_a_row, disk, [off], {(off.column,): 1 / 1.03}, 5),
    ]


def voice_races() -> list[Race]:
    cut_off = Entry(OURS, '{"interrupts": true}')
    whole = Entry(OURS, "{}", "uninterrupted")
    # Both compute the same tokens, so the margin is for the clock's noise.
    level: dict[tuple[str, ...], float] = {(whole.column,): 1 / 1.03}
    peers = [*_SERIAL, *_LLAMAS, *_FORKS]
    return [
        Race("A warmed turn", workloads.spoken_turn, _DRAFTING, peers, {_PEERS: 4}, 3),
        Race("After an interruption", workloads.after_a_reply, cut_off, [whole], level, 8),
    ]
