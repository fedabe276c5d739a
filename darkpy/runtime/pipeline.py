"""Photos in, boxes out: resizing, the forward pass, decoding and NMS as one recording. On a GPU, one CUDA graph."""

from collections.abc import Sequence
from functools import lru_cache, partial

from darkpy.backends.replay import Replay
from darkpy.graph.plan import Plan
from darkpy.graph.steps import Watcher
from darkpy.layers.detector import candidates
from darkpy.ops.nms import Nms, NmsLimits, RawDetections
from darkpy.ops.resize import Piece, Sampler, fit_one_launch, sample_images

KEPT_RECORDINGS = 4  # a recording freezes the limits of NMS, so each pair of them has its own


class Pipeline:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._sampler = Sampler(plan.device, out=plan.input, max_pieces=1)
        self._recording = lru_cache(KEPT_RECORDINGS)(partial(_Recording, plan))

    def run(
        self, pieces: Sequence[Piece], limits: NmsLimits | None, watchers: Sequence[Watcher]
    ) -> list[RawDetections]:
        """Without limits it stops after the forward pass, whose results are the plan's outputs."""
        images = [[piece] for piece in pieces]
        if fit_one_launch(self.plan.device, images):
            with self._sampler.showing(images):
                nms = self._recording(self._sampler, limits).launch(watchers)
        else:
            sample_images(self.plan.device, images, out=self.plan.input)
            nms = self._recording(None, limits).launch(watchers)
        return nms.download() if nms else []


class _Recording:
    def __init__(self, plan: Plan, sampler: Sampler | None, limits: NmsLimits | None) -> None:
        self._plan = plan
        self._nms = limits and Nms(plan.device, limits)
        self._work = partial(_launch, plan, sampler, self._nms)
        self._replay = Replay(plan.device, self._work, version=lambda: plan.architecture.weights_version)

    def launch(self, watchers: Sequence[Watcher]) -> Nms | None:
        if watchers or not self._plan.recordable:
            self._work(watchers)
        else:
            self._replay()
        return self._nms


def _launch(plan: Plan, sampler: Sampler | None, nms: Nms | None, watchers: Sequence[Watcher] = ()) -> None:
    if sampler:
        sampler.launch()
    plan.launch(watchers)
    if nms:
        boxes, scores = candidates(plan.device, plan.architecture.detectors, plan.outputs)
        nms.launch(boxes, scores)
