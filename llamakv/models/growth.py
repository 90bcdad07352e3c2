"""Let a default context, and the sequences of a model with states, grow into spare memory."""

from bisect import bisect_left
from dataclasses import replace

from llamakv.models.fit import windowed, with_packing
from llamakv.models.plan import Estimator, Need, Plan
from llamakv.native.sizes import Sizes

_SHARE = 0.25
_STRIDE = 4096
_SEQUENCES = (48, 32, 24)
# Keeping only a window costs reuse. Whoever sets a share, as a server does, pays that to reach
# a context of this size, which holds a coding agent's first request and its reply.
_WORKING_CONTEXT = 32768


def grow(estimator: Estimator, base: Plan) -> Plan:
    """`base` fits. The result keeps as many layers on the GPU, and is never smaller."""
    shape, config = estimator.shape, estimator.config
    if base.pages or not shape.generates or config.draft_model:  # That needs as many cells again.
        return base
    growth = _Growth(estimator, base)
    sizes = base.sizes
    if shape.keeps_states and config.n_seq_max is None:
        more = (replace(sizes, n_seq_max=count) for count in _SEQUENCES if count > sizes.n_seq_max)
        sizes = next((each for each in more if growth.allows(each, growth.share / 2)), sizes)
    if config.n_ctx is not None:
        return growth.plan(sizes)
    longest = growth.longest(sizes)
    working = replace(sizes, n_ctx=min(_WORKING_CONTEXT, growth.limit))
    if longest.n_ctx < working.n_ctx and sizes.swa_full and config.context_share is not None:
        ways = (way for way in windowed(estimator, working) if growth.allows(way, growth.share))
        longest = next(map(growth.longest, ways), longest)
    return growth.plan(longest)


class _Growth:
    def __init__(self, estimator: Estimator, base: Plan) -> None:
        shape, share = estimator.shape, estimator.config.context_share
        self._estimator, self._base = estimator, base
        self.share = _SHARE if share is None else share
        self.limit = min(shape.n_ctx_train, 1 << 24)
        if shape.long_rope_from is not None and shape.long_rope_from >= base.sizes.cells:
            self.limit = min(self.limit, shape.long_rope_from)

    def plan(self, sizes: Sizes) -> Plan:
        return with_packing(self._estimator, sizes, self._base.n_gpu_layers)

    def longest(self, sizes: Sizes) -> Sizes:
        first = (sizes.n_ctx // _STRIDE + 1) * _STRIDE
        lengths = [sizes.n_ctx, *range(first, self.limit, _STRIDE), max(self.limit, sizes.n_ctx)]

        def is_too_long(n_ctx: int) -> bool:
            return not self.allows(replace(sizes, n_ctx=n_ctx), self.share)

        return replace(sizes, n_ctx=lengths[bisect_left(lengths, True, lo=1, key=is_too_long) - 1])

    def allows(self, sizes: Sizes, share: float) -> bool:
        base, plan = self._base, self.plan(sizes)
        packs_less = (plan.packs, plan.expands) < (base.packs, base.expands)
        if not plan.fits or packs_less or (plan.cpu_experts and not base.cpu_experts):
            return False
        ram, *gpus = plan.needs
        # Where some experts are in RAM anyway, the others fill whatever the context leaves.
        rooms = [_room(ram), *(_room(gpu) + gpu.experts * bool(base.cpu_experts) for gpu in gpus)]
        shares = zip(plan.needs, rooms, strict=True)
        return all(need.kv + need.buffers <= share * room for need, room in shares)


def _room(need: Need) -> int:
    """What is free once everything but the context is loaded."""
    return need.free - need.total + need.kv + need.buffers
