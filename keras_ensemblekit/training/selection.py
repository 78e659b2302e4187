"""Consider the candidate models in order, and train those that are worth their time.

Every decision is stored in the run before it takes effect, so a resumed job and jobs that share
the folds agree. Without a time limit, a decision depends only on the data and on stored
predictions, never on the speed of the machine.
"""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from keras_ensemblekit.errors import InputError
from keras_ensemblekit.runs.manifest import Decision, Status
from keras_ensemblekit.runs.run import Run, StoredModel
from keras_ensemblekit.runs.writer import RunWriter
from keras_ensemblekit.training import scheduling
from keras_ensemblekit.training.estimators.base import DeadlineExceeded
from keras_ensemblekit.training.model_pool import ModelPool, PreparedModel
from keras_ensemblekit.training.run_setup import find_model_differences
from keras_ensemblekit.training.screening import (
    LINEAR_PROBE_RULE,
    TRAINED_MODEL_RULE,
    evaluate_candidate,
)
from keras_ensemblekit.training.selection_context import (
    PredictionsUnavailableError,
    SelectionContext,
)
from keras_ensemblekit.training.time_limit import TimeLimit

logger = logging.getLogger(__name__)

_MIN_SECONDS_TO_CONSIDER = 15.0
# A reduced model has to decode the images and to compile again.
_REDUCTION_MARGIN = 0.8


def select_models(writer: RunWriter, pool: ModelPool, time_limit: TimeLimit | None = None) -> Run:
    """Train the folds that `pool` requests, of every candidate that is not excluded.

    A job that trains only some folds may be unable to decide on a candidate. It then trains its
    folds of that candidate, and the job that provides the missing folds decides.
    """
    run = writer.read_run()
    if finished_count := run.num_folds - len(run.missing_folds):
        logger.info("%d of %d folds are already finished.", finished_count, run.num_folds)
    selector = _Selector(writer, pool, time_limit)
    selector.reduce_first_candidate()
    if time_limit is not None:
        # Decoding for a candidate, building it and timing it cannot be interrupted. The job has
        # just done the same for its first model.
        startup_seconds = max(time.time() - time_limit.start_time, _MIN_SECONDS_TO_CONSIDER)
        selector = replace(selector, seconds_to_consider=startup_seconds)
    # The second pass decides with the folds that other jobs have finished during the first.
    for _ in range(2):
        for decision in writer.read_run().decisions:
            selector.advance(decision.name)
    return writer.read_run()


@dataclass(frozen=True)
class _Selector:
    writer: RunWriter
    pool: ModelPool
    time_limit: TimeLimit | None
    seconds_to_consider: float = 0.0

    def reduce_first_candidate(self) -> None:
        """Log the first model's estimate, and put a cheaper variant before it if it is too slow."""
        run = self.writer.read_run()
        decision = run.decisions[0]
        if self.time_limit is None or run.all_models or decision.reduction:
            return
        model = self.pool.get_model(run.manifest, decision)
        seconds = scheduling.estimate_training_seconds(model, self.pool.fold_indices)
        available_seconds = self._get_deadline([model]) - time.time()
        logger.info(
            "Estimated time for %s: %.0f s, of %.0f s available for training.",
            decision.name,
            seconds,
            max(available_seconds, 0),
        )
        if seconds <= available_seconds:
            return
        config = self.pool.get_config(run.manifest, decision)
        fraction = _REDUCTION_MARGIN * available_seconds / seconds
        if reduction := scheduling.compute_reduction(config, model, fraction):
            option = "fewer epochs" if "epochs" in reduction else "smaller images"
            reason = f"Training {decision.name} with {option}, to fit into `time_limit`."
            name = f"{decision.name} (reduced)"
            self.writer.prepend_decision(Decision(name=name, reason=reason, reduction=reduction))
            logger.info(reason)

    def advance(self, name: str) -> None:
        """Take one candidate as far as the folds of this job allow."""
        if not self._is_eligible(self._read_decision(name)) or not self._apply_condition(name):
            return
        try:
            if self._read_decision(name).status in (Status.PENDING, Status.DEFERRED):
                self._start(name)
            if self._read_decision(name).status is Status.SCREENING:
                self._screen(name)
            self._train(name, self.pool.fold_indices)
        except DeadlineExceeded:
            self._defer(self._read_decision(name), "its training did not finish in time")

    def _is_eligible(self, decision: Decision) -> bool:
        if decision.status is Status.DEFERRED:
            return self.time_limit is None or self.time_limit.seconds > (decision.time_limit or 0)
        return not decision.status.is_excluded

    def _apply_condition(self, name: str) -> bool:
        """Skip the candidate if its condition says so. Return whether it is still in question."""
        run = self.writer.read_run()
        decision = run.manifest.get_decision(name)
        try:
            reason = (
                None if decision.status is Status.SELECTED else self._get_skip_reason(run, name)
            )
        except PredictionsUnavailableError:
            return True
        if reason is not None:
            self._decide(decision, Status.SKIPPED, f"Skipped {name}: {reason}.")
        return reason is None

    def _get_skip_reason(self, run: Run, name: str) -> str | None:
        condition = self.pool.get_config(run.manifest, run.manifest.get_decision(name)).condition
        return None if condition is None else condition(self._get_context(run, name))

    def _start(self, name: str) -> None:
        """Add the candidate's model to the run, or defer it if it cannot finish in time."""
        run = self.writer.read_run()
        decision = run.manifest.get_decision(name)
        if obstacle := self._find_time_obstacle(run, decision):
            self._defer(decision, obstacle)
            return
        model = self.pool.get_model(run.manifest, decision)
        is_optional = self.pool.get_config(run.manifest, decision).is_optional
        status = Status.SCREENING if is_optional else Status.SELECTED
        reason = decision.reason if decision.reduction else ""
        started = replace(decision, status=status, reason=reason, time_limit=None)
        is_added = run.manifest.get_model(name) is None
        is_added &= self.writer.update_decision(decision, started, model.create_record(name))
        if not is_added:
            self._check_same_model(name, model)

    def _check_same_model(self, name: str, model: PreparedModel) -> None:
        """Compare with a record that was added after the run was opened, or that was deferred."""
        run = self.writer.read_run()
        record = run.manifest.get_model(name)
        if record and (differences := find_model_differences(StoredModel(run, record), model)):
            raise InputError(
                f"{self.writer.output_directory} holds a run whose model {name} differs in: "
                f"{', '.join(differences)}. Choose another directory."
            )

    def _screen(self, name: str) -> None:
        """Train the folds that the decision needs, and select or reject the candidate."""
        run = self.writer.read_run()
        config = self.pool.get_config(run.manifest, run.manifest.get_decision(name))
        rule = LINEAR_PROBE_RULE if config.freeze else TRAINED_MODEL_RULE
        fold = rule.fold
        required_folds = set(range(run.num_folds) if fold is None else [fold])
        if config.screening:
            self._train(
                name, [index for index in self.pool.fold_indices if index in required_folds]
            )
        candidate = self.writer.get_model_writer(name)
        run, decision = candidate.run, candidate.decision
        try:
            if decision.status is not Status.SCREENING or self._get_skip_reason(run, name):
                return
            members = self._get_context(run, name).get_member_predictions(fold)
        except PredictionsUnavailableError:
            return
        if not (config.screening and members):
            self._decide(decision, Status.SELECTED, "")
        elif not required_folds & set(candidate.missing_folds):
            is_improvement, losses = evaluate_candidate(
                members, candidate.get_predictions(fold), rule
            )
            evidence = f"{'out of fold' if fold is None else f'on fold {fold}'} ({losses})"
            if is_improvement:
                self._decide(decision, Status.SELECTED, f"Selected {name}: a gain {evidence}.")
            else:
                self._decide(
                    decision, Status.REJECTED, f"Rejected {name}: no clear gain {evidence}."
                )

    def _train(self, name: str, fold_indices: Sequence[int]) -> None:
        run = self.writer.read_run()
        decision = run.manifest.get_decision(name)
        if decision.status.is_excluded:
            return
        writer = self.writer.get_model_writer(name)
        if missing_folds := [index for index in writer.missing_folds if index in fold_indices]:
            model = self.pool.get_model(run.manifest, decision)
            deadline = None
            if self.time_limit is not None:
                deadline = self._get_deadline(self._get_active_models(run))
            # The run needs one whole model, so the first one is shortened rather than deferred.
            model.train_folds(writer, missing_folds, deadline, _is_first_model(run, name))

    def _find_time_obstacle(self, run: Run, decision: Decision) -> str | None:
        """Return why the candidate does not fit into the time limit, or `None` if it does."""
        if self.time_limit is None or _is_first_model(run, decision.name):
            return None
        active_models = self._get_active_models(run)
        if self._get_deadline(active_models) - time.time() < self.seconds_to_consider:
            return "no time is left"
        model = self.pool.get_model(run.manifest, decision)
        fold_indices = self.pool.fold_indices
        if record := run.manifest.get_model(decision.name):
            missing_folds = StoredModel(run, record).missing_folds
            fold_indices = [index for index in fold_indices if index in missing_folds]
        seconds = scheduling.estimate_training_seconds(model, fold_indices)
        available_seconds = max(self._get_deadline([*active_models, model]) - time.time(), 0)
        if seconds > available_seconds:
            return f"it needs about {seconds:.0f} s, and {available_seconds:.0f} s are left"
        logger.info("Estimated time for %s: %.0f s.", decision.name, seconds)
        return None

    def _get_deadline(self, models: Sequence[PreparedModel]) -> float:
        """Return the time at which training must end, if `models` are to form the ensemble."""
        assert self.time_limit is not None
        test = self.pool.data.test
        test_count = 0 if test is None else len(test)
        return self.time_limit.end_time - scheduling.estimate_result_seconds(models, test_count)

    def _get_active_models(self, run: Run) -> list[PreparedModel]:
        return [self.pool.get_model(run.manifest, model.decision) for model in run.models]

    def _get_context(self, run: Run, name: str) -> SelectionContext:
        earlier = _get_earlier_decisions(run, name)
        models = None
        if all(other.status is Status.SELECTED or other.status.is_excluded for other in earlier):
            models = [model for model in run.models if model.decision in earlier]
        return SelectionContext(self.pool.data.images, models)

    def _defer(self, decision: Decision, obstacle: str) -> None:
        assert self.time_limit is not None
        reason = f"Deferred {decision.name}: {obstacle}. A larger `time_limit` extends the run."
        self._decide(decision, Status.DEFERRED, reason, self.time_limit.seconds)

    def _decide(
        self, decision: Decision, status: Status, reason: str, time_limit: float | None = None
    ) -> None:
        new_decision = replace(decision, status=status, reason=reason, time_limit=time_limit)
        if self.writer.update_decision(decision, new_decision) and reason:
            logger.info(reason)
        if status.is_excluded:
            self.pool.release_model(self.writer.read_run().manifest, decision)

    def _read_decision(self, name: str) -> Decision:
        return self.writer.read_run().manifest.get_decision(name)


def _get_earlier_decisions(run: Run, name: str) -> Sequence[Decision]:
    return run.decisions[: run.decisions.index(run.manifest.get_decision(name))]


def _is_first_model(run: Run, name: str) -> bool:
    return all(decision.status.is_excluded for decision in _get_earlier_decisions(run, name))
