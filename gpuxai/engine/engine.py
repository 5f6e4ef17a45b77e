"""The engine, and the one way to open an evaluation."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpuxai.core.masker import DeviceMasker
from gpuxai.core.method import Needs
from gpuxai.core.model import ModelAdapter
from gpuxai.engine.batches import Batcher, Batching
from gpuxai.engine.devices import check_device
from gpuxai.engine.evaluator import ModelEvaluator
from gpuxai.engine.options import EngineOptions
from gpuxai.engine.precision import choose_tunings
from gpuxai.engine.probe import Probe, Query
from gpuxai.engine.prober import Prober
from gpuxai.engine.replica import Replica
from gpuxai.engine.runners import FrozenRunners, Runners
from gpuxai.engine.variants import TunedVariants, make_variant

# Up to this many features, the fit is so small that one thread does it as fast as many.
_MOST_FEATURES_FOR_ONE_THREAD = 256


class Evaluation(NamedTuple):
    """An open evaluation of some inputs. Both parts know an input by its index among the queries."""

    probes: tuple[Probe, ...]
    evaluator: ModelEvaluator


class Engine:
    """Runs one model.

    Between evaluations it keeps only the memory for its copies of the weights, and fills that anew each time. So a
    model that is trained or moved in between is always seen as it now is.
    """

    def __init__(self, model: ModelAdapter, options: EngineOptions) -> None:
        self.model = model
        self.options = options
        self._moved_copy = Replica()  # of a module that is on another device than the one asked for
        self._tuned_copy = Replica()
        self._frozen_runners: dict[int, FrozenRunners] = {}  # by thread, while it is in `frozen_weights`

    def device(self, input_device: torch.device) -> torch.device:
        """Where the model runs: where the user asks, else where its weights are, else where the input is."""
        return self.options.device or check_device(self.model.device or input_device)

    def batch_size(self, masker: DeviceMasker) -> int:
        if self.model.max_batch_size is not None:
            return self.model.max_batch_size
        return self.options.batch_size or masker.batch_size(self.device(masker.device))

    @contextmanager
    def open(
        self,
        queries: Sequence[Query],
        needs: Needs,
        *,
        class_names: Sequence[str] | None = None,
        tolerance: float | None = None,
        on_progress: Callable[[float], Any] | None = None,
    ) -> Iterator[Evaluation]:
        """Probe some inputs, and give what was learnt with an evaluator of their masks, for use inside the block.

        Args:
            queries: inputs whose maskers have one `batch_key`.
            needs: what the method asks for.
            tolerance: the relative error that the user wants, which 16-bit arithmetic must stay well under.
            on_progress: called with the number of masks in each finished batch.
        """
        if any(query.masker.batch_key != queries[0].masker.batch_key for query in queries[1:]):
            raise ValueError("These inputs cannot share a batch. Open an evaluation for each kind.")
        device = self.device(queries[0].masker.device)
        batcher = Batcher(self.batch_size(queries[0].masker), on_progress)
        model = self.model
        if needs.own_decision and model.has_own_decision_rule and model.predictor is not None:
            model = model.predictor
        with model.eval_no_grad(device):
            # First, a few masks on the model as given settle the targets, and show what kind of model it is.
            prober = Prober(self.options, batcher, make_variant(model, device, self._moved_copy))
            probes, observed = prober.probe(queries, needs, class_names)
            as_given = prober.as_given

            # Then the same masks run on faster variants, and each input takes the first that agrees.
            tuned = TunedVariants(as_given.model, device, self._tuned_copy, observed.folds)
            probes = choose_tunings(probes, tuned, batcher, self.options, needs, tolerance)

            # Compiling needs batches of one shape, which texts without padding are not.
            has_one_shape = batcher.batching is Batching.ANY or not queries[0].masker.pads_rows
            frozen = self._frozen_runners.get(threading.get_ident())
            runners = Runners(as_given, tuned, batcher, self.options.compile and has_one_shape, frozen)
            evaluator = ModelEvaluator(as_given.model, probes, runners, batcher)
            is_small = all(probe.game.n_features <= _MOST_FEATURES_FOR_ONE_THREAD for probe in probes)
            threads = batcher.leaving_threads_to_model() if observed.is_non_torch and is_small else nullcontext()
            with threads, closing(evaluator):
                yield Evaluation(tuple(probes), evaluator)

    def scores(self, masker: DeviceMasker, masks: Tensor, backgrounds: Tensor) -> Tensor:
        """All scores `[M, C]` of the model as given, for masks `[M, D]` that each name one background.

        Nothing is probed or explained: this is for a caller that wants the model's plain answers on some rows.
        """
        device = self.device(masker.device)
        batcher = Batcher(self.batch_size(masker))
        with self.model.eval_no_grad(device):
            as_given = make_variant(self.model, device, self._moved_copy)
            (masker,), _ = Prober(self.options, batcher, as_given).accepted_forms([masker])
            return batcher.scores(as_given.runner(), [masker], [masks], [backgrounds])[0]

    @contextmanager
    def frozen_weights(self) -> Iterator[None]:
        """Promise that the weights do not change in this block.

        The evaluations that are opened inside it then share one compiled model, which holds the weights as constants.
        """
        thread = threading.get_ident()
        self._frozen_runners[thread] = {}
        try:
            yield
        finally:
            self._frozen_runners.pop(thread, None)
