"""openvino-genai as a runner. docs/benchmark.md says how to install it without its telemetry."""

import contextlib
import importlib
import itertools
import threading
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.runners import expect


class OpenVino:
    """Its batching pipeline, in process. Whichever caller holds the lock runs the next step."""

    def __init__(self, model: Path, threads: int, options: dict[str, Any]) -> None:
        self._genai = importlib.import_module("openvino_genai")
        self._tensor = importlib.import_module("openvino").Tensor
        scheduler = self._genai.SchedulerConfig()
        scheduler.enable_prefix_caching, scheduler.cache_size = True, 1
        scheduler.max_num_batched_tokens = options.pop("max_num_batched_tokens")
        properties = {"INFERENCE_NUM_THREADS": threads, **options}
        self._pipeline = self._genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)
        self._ids = itertools.count()
        self._stepping = threading.Lock()
        self.computed = 0  # It does not say.

    def generate(
        self, prompt: list[int], count: int, *, caller: int = 0, stream: bool = False
    ) -> list[int]:
        config = self._genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        ids = self._tensor(np.array([prompt], np.int64))
        request = self._pipeline.add_request(next(self._ids), ids, config)
        running = self._genai.GenerationStatus.RUNNING
        while request.get_status() == running:
            with self._stepping:
                if request.get_status() == running:
                    self._pipeline.step()
        tokens = list(request.read_all()[0].generated_ids)
        expect(len(tokens), count)
        return tokens

    def forget(self) -> None:
        """It cannot, so its workloads begin each round with another token."""

    def share(self, prefix: list[int]) -> None:
        self.generate(prefix, 1)

    def abandoned(self, prompt: list[int]) -> contextlib.AbstractContextManager[None]:
        raise NotImplementedError("openvino-genai is in no race with a cancel.")

    def close(self) -> None:
        del self._pipeline
