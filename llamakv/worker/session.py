"""Everything that exists while a model is loaded, put together."""

import contextlib
import functools
import os
from collections.abc import Callable
from dataclasses import asdict

from llamakv.cache.pool import Pool
from llamakv.core.config import EngineConfig
from llamakv.core.options import Scope
from llamakv.core.progress import LoadMonitor
from llamakv.core.recent import Recent
from llamakv.core.stats import RequestStats, Stats, TierStats
from llamakv.models.companions import check_companions, companion_bytes, find_projector
from llamakv.models.info import model_info
from llamakv.models.locate import explaining_layout, saved_options
from llamakv.native.scratch import ScratchContexts
from llamakv.output.choice import UsualScores
from llamakv.output.compiler import Compiler
from llamakv.prompt.builder import PromptBuilder
from llamakv.prompt.template.render import ChatTemplate
from llamakv.worker.drafting.choice import load_drafters
from llamakv.worker.drafting.speculation import Speculation
from llamakv.worker.dropping.dropper import Dropper
from llamakv.worker.embedder import Embedder
from llamakv.worker.facts import ModelFacts
from llamakv.worker.jobs import Jobs
from llamakv.worker.loading.adapters import Adapters
from llamakv.worker.loading.load import load
from llamakv.worker.media.encoder import Encoder
from llamakv.worker.media.projector import LoadedProjector, load_projector
from llamakv.worker.media.reader import MediaReader
from llamakv.worker.scheduling.branches import Brancher
from llamakv.worker.scheduling.busy_host import BusyHost
from llamakv.worker.scheduling.scheduler import Scheduler
from llamakv.worker.scheduling.stepper import Stepper
from llamakv.worker.tiering.replies import StoredReplies
from llamakv.worker.tiering.stores import Stores
from llamakv.worker.tiering.tiers import Tiers

_TIDY_EVERY_TOKENS, _OVERDUE_TOKENS = 256, 4096
_SALTS_WITH_SCORES = 64
_WORTH_RELEASING_BYTES = 256 << 20


class Session:
    """The parts that work on one loaded model.

    Built on the worker. `cleanup` gets whatever must be freed, even if building fails.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        config: EngineConfig,
        monitor: LoadMonitor,
        cleanup: contextlib.ExitStack,
        wake: Callable[[], None],
    ) -> None:
        if config.chat_template is not None:
            ChatTemplate(config.chat_template)  # Refuse a bad one before any download.
        check_companions(config)
        self.stores = Stores(config, cleanup)
        saved = saved_options(name)
        with explaining_layout(name):
            self.loaded = loaded = load(
                name, config, monitor, functools.partial(companion_bytes, config)
            )
        cleanup.callback(loaded.close)
        model, context, sizes = loaded.model, loaded.context, loaded.context.sizes
        self.adapters = Adapters(model, config.adapters, monitor)
        self.adapters.choose(config.defaults.get("adapter"))
        projector_path = find_projector(model.files[0], config)
        projector = load_projector(projector_path, loaded, config, monitor, cleanup)
        self.media = MediaReader(projector, config, sizes.micro_batch)
        self.encoder = None
        self._kernels = [model.kernels]
        if isinstance(projector, LoadedProjector):
            self._kernels.append(projector.native.kernels)
            self.encoder = cleanup.enter_context(contextlib.closing(Encoder(projector, wake)))
        template = config.chat_template or model.metadata("tokenizer.chat_template")
        self.prompts = PromptBuilder(
            model.vocabulary,
            template,
            loaded.limit,
            loaded.overflow_advice(),
            checkpoints=not context.memory.can_roll_back,
            media=self.media,
            reply_format=config.reply_format,
        )
        encode = functools.partial(self.prompts.tokenizer.encode_plain, leading_space=False)
        self.compiler = Compiler(model.vocabulary, self.prompts.reply_format, encode)
        cleanup.callback(self.compiler.close)
        self.usual_scores = Recent[UsualScores](_SALTS_WITH_SCORES, lambda _: 1)
        pool = Pool(context.memory, sizes.n_ctx, sizes.n_seq_max)
        ram, lasting = self.stores.tiers(loaded, monitor.check)
        self.tiers = Tiers(pool, context.states, ram, lasting, wake, self.stores.unused(loaded))
        cleanup.callback(self.tiers.close)
        if links := [link for link in self.tiers.links if not link.in_process]:
            self.prompts.replies.lasting = StoredReplies(links)
        states, jobs = context.states if context.can_edit else None, Jobs(wake)
        scratch = cleanup.enter_context(contextlib.closing(ScratchContexts(model, config, sizes)))
        dropper = Dropper(pool, states, scratch, loaded.limit, wake)
        cleanup.callback(jobs.end_all)
        needs = [dropper.job_for, *([self.encoder.job_for] if self.encoder else [])]
        self.scheduler = Scheduler(pool, self.tiers, jobs, loaded.parallel, sizes.n_batch, needs)
        self.scheduler.budget.seed(loaded.pace)
        self.speculation = None
        self._tidy_at = _TIDY_EVERY_TOKENS
        self._released_at = 0
        if config.speculation and model.generates:
            drafters = load_drafters(loaded, config, monitor, cleanup)
            self.speculation = Speculation(pool, min(sizes.n_batch, sizes.n_outputs), drafters)
            self.speculation.costs.seed(loaded.pace)
        self.embedder = Embedder(loaded, config, self.prompts.tokenizer)
        may = functools.partial(_may_run_ahead, self.scheduler, self.embedder, self.speculation)
        host = BusyHost(context, pool, may)
        brancher = Brancher(self.scheduler, jobs, sizes.n_batch, sizes.n_outputs)
        self.stepper = Stepper(context, self.scheduler, brancher, self.speculation, host)
        self.facts = ModelFacts(
            model=model_info(name, loaded.shape, model.vocabulary, loaded.limit),
            file_name=model.files[0].name,
            limit=loaded.limit,
            parallel=loaded.parallel,
            defaults={**loaded.sampling_defaults(), **saved, **config.defaults},
            end_of_generation=model.vocabulary.end_of_generation,
            needs_checkpoints=self.prompts.needs_checkpoints,
            generates=model.generates,
            scores_pairs=model.reranks,
            width=model.width,
            framing=self.embedder.framing,
            reply_format=self.prompts.reply_format,
            tool_support=self.prompts.tool_support,
            media=self.media.kinds,
        )

    def forget(self, scope: Scope) -> None:
        """Clear the media and the scores that are kept for a salt. Any thread may call it."""
        self.usual_scores.forget(scope)
        self.media.layouts.forget(scope)
        if self.encoder is not None:
            self.encoder.recent.forget(scope)

    def tidy(self) -> None:
        """For whenever there is no work."""
        if self.speculation is not None:
            self.speculation.tidy()
        decoded = self.stepper.work.decoded_tokens
        if decoded > self._tidy_at + _OVERDUE_TOKENS:  # A caller that never pauses gives no rest.
            self._release_file_pages()
        filled = (decoded - self._released_at) * self.loaded.context.cell_bytes
        if filled > _WORTH_RELEASING_BYTES and not self.scheduler.pool.sequences:
            self._released_at = decoded
            self.loaded.context.release_cells()

    def rest(self) -> None:
        """For a pause between requests. Done any sooner, it would delay the last one's reply."""
        self._release_file_pages()
        self.tiers.look_further()

    def _release_file_pages(self) -> None:
        model, decoded = self.loaded.model, self.stepper.work.decoded_tokens
        if model.packs_nearly_all and decoded > self._tidy_at:
            self._tidy_at = decoded + _TIDY_EVERY_TOKENS
            model.release_file_pages()  # Lookups in other tables bring their pages back.

    def extend_headroom(self, is_wanted: Callable[[], bool]) -> None:
        """For idle time. It leaves off once the worker `is_wanted`."""
        pool = self.scheduler.pool
        states = len(pool.sequences) + pool.sequences_per_turn
        for _ in self.loaded.context.headroom.extend(pool.used_cells, states):
            if is_wanted():
                break

    def stats(self, requests: tuple[RequestStats, ...]) -> Stats:
        """May be called from any thread, and after the model is freed."""
        model, sizes, pool = self.loaded.model, self.loaded.context.sizes, self.scheduler.pool
        running = sum(request.state in ("prefilling", "generating") for request in requests)
        totals = self.scheduler.totals
        tiers = [("pool", pool.used_cells * self.loaded.context.cell_bytes, 0)]
        tiers += [(link.tier.name, link.tier.size, link.tier.faults) for link in self.tiers.links]
        return Stats(
            n_ctx=sizes.n_ctx,
            n_threads=sizes.n_threads,
            n_gpu_layers=model.n_gpu_layers,
            parallel=self.loaded.parallel,
            kernels=tuple(
                dict.fromkeys(name for each in self._kernels if each for name in each.running())
            ),
            queued=len(requests) - running,
            running=running,
            requests=requests,
            used_cells=pool.used_cells,
            used_sequences=len(pool.sequences),
            prompt_tokens=totals.prompt_tokens,
            cached_tokens=totals.cached_tokens,
            completion_tokens=totals.completion_tokens,
            encoded_spans=self.encoder.count if self.encoder else 0,
            tiers={
                name: TierStats(
                    hits=totals.hits[name], tokens_saved=totals.saved[name], bytes=size, faults=bad
                )
                for name, size, bad in tiers
            },
            **asdict(self.stepper.work),
        )


def _may_run_ahead(scheduler: Scheduler, embedder: Embedder, drafts: Speculation | None) -> bool:
    """Others get their turns by the step, and a whole run would count as one."""
    is_alone = len(scheduler.running) == 1 and not embedder.has_jobs
    return is_alone and (drafts is None or not drafts.reads_every_step)
