"""A simulated model whose integer distribution depends on `weight_seed` and `watermark`, as in a real model."""

import random
import zlib
from itertools import compress

import numpy as np

from markprobe_probe.experiments.integers import CHAT_MESSAGES
from markprobe_probe.targets.base import Response
from tests.support.simulation import SimulatedModel, build_synthetic_recording


class DriftingModel:
    """Applies `watermark` to `watermarked_fraction` of its responses."""

    def __init__(self, watermark=None, weight_seed=0, watermarked_fraction=1.0, seed=0, name="one", **sampling_options):
        self.name, self._watermarked_fraction, self._rng = name, watermarked_fraction, random.Random(seed)
        watermarks = (None, watermark)
        self._models = [
            SimulatedModel(build_synthetic_recording(seed=weight_seed), spec, seed=seed, **sampling_options)
            for spec in watermarks
        ]
        distribution_seeds = [zlib.crc32(f"{weight_seed}{spec}".encode()) for spec in watermarks]
        self._cumulative_weights = [
            np.cumsum(np.random.default_rng(distribution_seed).dirichlet(np.full(100, 0.5))).tolist()
            for distribution_seed in distribution_seeds
        ]

    def __call__(self, messages):
        is_watermarked = self._rng.random() < self._watermarked_fraction
        return (
            self._sample_integer(is_watermarked)
            if list(messages) == CHAT_MESSAGES
            else self._models[is_watermarked](messages)
        )

    def generate_responses(self, prompts):
        watermark_flags = [self._rng.random() < self._watermarked_fraction for _ in prompts]
        if list(prompts[0].messages) == CHAT_MESSAGES:
            return [
                Response(self._sample_integer(is_watermarked), model=self.name) for is_watermarked in watermark_flags
            ]
        response_iterators = [
            iter(model.generate_responses(list(compress(prompts, np.equal(watermark_flags, model_index)))))
            for model_index, model in enumerate(self._models)
        ]
        return [
            Response(next(response_iterators[is_watermarked]).text, model=self.name)
            for is_watermarked in watermark_flags
        ]

    def _sample_integer(self, is_watermarked):
        return str(self._rng.choices(range(1, 101), cum_weights=self._cumulative_weights[is_watermarked])[0])
