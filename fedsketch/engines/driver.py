"""The server's loop, which every engine runs: rounds, checkpoints, and stopping so that the run can go on."""

import contextlib
import dataclasses
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator

from fedsketch.config.preparation import Job
from fedsketch.engines.health import Baseline, DivergenceGuard, LearningCheck
from fedsketch.errors import Diverged, FedsketchError
from fedsketch.federation import checkpoints
from fedsketch.federation.evidence import Tally
from fedsketch.federation.hub import Hub, Link
from fedsketch.federation.round import Outcome
from fedsketch.privacy.stages import AFTER, BEFORE, HELD_OUT
from fedsketch.problem.scoring import for_loss_alone
from fedsketch.reports import folder
from fedsketch.reports.history import OnRound

_MOST_ABANDONED = 3  # in a row: each spends epsilon and gains nothing
_CHECKPOINT_SHARE = 0.02  # of the time


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM lets the round finish, and the second does not."""
    asked = threading.Event()

    def ask(*_: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, ask) for number in numbers}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class _Run:
    def __init__(
        self, job: Job, hub: Hub, baseline: Baseline, totals: dict, on_round: OnRound | None, quiet: bool
    ) -> None:
        from fedsketch.reports.report import Report  # clients do without TensorBoard

        self._job, self._hub, self._server = job, hub, job.server
        self.report = Report(job.server, job.task, job.outline, job.out, totals, quiet)
        self._guard = DivergenceGuard(job.server, baseline, self.report.warn)
        self._tally = Tally(**totals.get("evidence", {}))
        self.learning = LearningCheck(job.server.replica, baseline, self._tally, self.report.warn)
        self._checkpoint_due, self._on_round = 0.0, on_round
        self._ended_early, self._stored_run = False, checkpoints.read_run(job.out)
        self.failure: Exception | None = None  # between rounds, as of a metric or `on_round`

    @property
    def is_finished(self) -> bool:
        played_all = self._server.replica.round == self._server.setup.plan.rounds
        return (played_all or self._ended_early) and self.failure is None

    def checkpoint(self) -> None:
        began = time.monotonic()
        totals = self.report.totals() | {"evidence": dataclasses.asdict(self._tally)}
        checkpoints.save(self._job.out, self._server, totals)
        self._checkpoint_due = time.monotonic() + max(0.1, (time.monotonic() - began) / _CHECKPOINT_SHARE)

    def _wait_for_quorum(self) -> None:
        """This comes before the journal's note that a round or a stage has begun, so waiting spends nothing."""
        try:
            self._hub.wait_for_quorum()
        except FedsketchError as error:
            self.checkpoint()
            raise FedsketchError(f"{error}. {self.how_to_go_on}") from None
        if self._server.run != self._stored_run:
            checkpoints.write_run(self._job.out, self._server.run)
            self._stored_run = self._server.run

    def play(self, last: int, stop: threading.Event, goes_on: Callable[[], bool]) -> None:
        """All that is left of the run, up to round `last`."""
        self._play_stages(BEFORE)
        self._train(last, stop, goes_on)
        if self._server.replica.round == self._server.setup.plan.rounds and self.failure is None:
            if self._server.setup.plan.stages:  # or a crash in one would lose the latest rounds
                self.checkpoint()
            self._play_stages(AFTER, HELD_OUT)

    def _play_stages(self, *when: str) -> None:
        plan, results = self._server.setup.plan, self._server.replica.results
        for index, stage in ((index, stage) for index, stage in enumerate(plan.stages) if stage.when in when):
            why = "the run was cut off in it"
            for _ in range(_MOST_ABANDONED):
                if index in results or not self._begin_stage(index, why):
                    break
                outcome = self._hub.play_round(index)
                assert outcome is not None
                self.report.stage_done(stage, outcome)
                self.checkpoint()
                why = outcome.abandoned or why
            if index not in results and stage.when == BEFORE:
                raise FedsketchError(f"stage {stage.name!r} left no result, as {why}. {self.how_to_go_on}")
            if index not in results:
                self.report.warn(f"stage {stage.name!r} left no result, as {why}; the run finishes without it")

    def _begin_stage(self, index: int, why: str) -> bool:
        """A stage that was begun is spent. One that the training needs is played again, in place of some rounds."""
        plan, replica, out = self._server.setup.plan, self._server.replica, self._job.out
        name, price = plan.stages[index].name, plan.rounds_to_repeat(index)
        if index >= checkpoints.stages_begun(out):
            self._wait_for_quorum()
            checkpoints.spend_round(out, is_stage=True)
            return True
        if plan.stages[index].when != BEFORE:
            return False
        if price is None or replica.round + price >= plan.rounds:
            raise FedsketchError(
                f"stage {name!r} left no result, as {why}, and no budget is left for it: start a new run"
            )
        self._wait_for_quorum()
        self.report.warn(f"stage {name!r} left no result, as {why}; it is played again, for {price} of the rounds")
        for _ in range(price):
            checkpoints.spend_round(out)
        replica.round += price
        return True

    def _train(self, last: int, stop: threading.Event, goes_on: Callable[[], bool]) -> None:
        replica, every, abandoned = self._server.replica, self._job.checkpoint_every, 0
        if replica.round < last:
            self._guard.begin()
        while replica.round < last and not stop.is_set():
            self._wait_for_quorum()
            checkpoints.spend_round(self._job.out)
            outcome = self._play_round()
            self._report_round(outcome)
            if self._ended_early or self.failure is not None:
                return
            if outcome:
                abandoned = abandoned + 1 if outcome.abandoned else 0
            if outcome and abandoned == _MOST_ABANDONED:
                if self._server.dropped["non_finite"]:
                    raise Diverged("the clients' tables are not finite")
                self.checkpoint()
                raise FedsketchError(
                    f"{abandoned} rounds in a row were abandoned: {outcome.abandoned}. {self.how_to_go_on}"
                )
            if replica.round % every == 0 if every else time.monotonic() >= self._checkpoint_due:
                self.checkpoint()
            if not goes_on():
                return

    def _play_round(self) -> Outcome | None:
        self.learning.evidence.before_round()
        outcome = self._hub.play_round()
        if outcome and outcome.total:
            self.learning.evidence.after_round(outcome.total)
            self._guard.check()
            self.learning.check()
        return outcome

    def _report_round(self, outcome: Outcome | None) -> None:
        """This runs the caller's code. An error in it is kept until the run is saved, so that no round is lost."""
        try:
            self.report.round_done(outcome, self._hub.seconds)
            if self._on_round is not None and self._on_round(self.report.record()):
                self.report.evaluate()
                self._ended_early = True
        except Exception as error:
            self.failure = error

    def roll_back(self) -> str:
        """Leaves a checkpoint of good weights, with the latest one set aside, and says how to go on."""
        path = self._job.out / checkpoints.CHECKPOINT
        self._server.replica.round = checkpoints.read_journal(self._job.out)[1]  # one may have broken off
        spent, good = self.report.spent(), self._guard.roll_back()
        if path.exists():
            path.replace(path.with_name(f"diverged-{path.name}"))
        self.checkpoint()
        weights = f"the weights of round {good}" if good else "the first weights"
        cost = f", having spent {spent}" if self._server.setup.plan.noise else ""
        return f"{self.how_to_go_on} --lr, from {weights}{cost}"

    @property
    def how_to_go_on(self) -> str:
        return f"The run in {self._job.out} goes on with --resume"


def _say_where_it_stands(job: Job) -> None:
    replica = job.server.replica
    lost = replica.round - replica.applied
    print(
        f"Resuming after round {replica.round}" + f"; {lost} of those are spent and left no update" * bool(lost),
        file=sys.stderr,
    )


def drive(
    job: Job,
    link: Link,
    goes_on: Callable[[], bool] = lambda: True,
    *,
    on_round: OnRound | None = None,
    quiet: bool = False,
    patience: float | None = None,
    keeps_checkpoint: bool = False,
) -> None:
    """After each round, a true `on_round` finishes the run, and a false `goes_on` stops it as --stop-after does.

    A new run waits `patience` seconds for its clients, if that is given. With `keeps_checkpoint`, a finished run leaves
    a checkpoint of its end.
    """
    server, out = job.server, job.out
    if job.resumes and (out / folder.SUMMARY).exists():
        if not quiet:
            print(f"The run in {out} is already finished.")
        return
    hub = Hub(server, link, job.timeout)
    try:
        with contextlib.ExitStack() as stack:
            if not job.resumes:
                hub.wait_for_quorum(everyone=True, seconds=patience)  # a client's refusal leaves no folder behind
                out.mkdir(parents=True, exist_ok=True)
            stack.enter_context(checkpoints.locked(out))
            if not job.resumes:
                folder.require_free(out)
                checkpoints.begin_journal(out, server.setup, job.has_ledger)
            baseline = Baseline(server, for_loss_alone(job.task))
            totals = checkpoints.restore(out, server, job.sole_ledger)
            folder.describe(out, job.outline.toml, job.task.files)
            if job.resumes:
                if not quiet:
                    _say_where_it_stands(job)
                hub.wait_for_quorum(everyone=True)
            run, stop = _Run(job, hub, baseline, totals, on_round, quiet), stack.enter_context(_stop_requests())
            try:
                with contextlib.closing(run.report):
                    run.play(job.last_round, stop, goes_on)
                    if run.is_finished:
                        run.report.evaluate()  # a resumed run may have had no round left
            except Diverged as error:
                raise FedsketchError(f"{error}, or scale the data. {run.roll_back()}") from None
            if run.is_finished:
                if keeps_checkpoint:
                    run.checkpoint()
                run.report.finish(hub.kernels)
                if not keeps_checkpoint:
                    (out / checkpoints.CHECKPOINT).unlink(missing_ok=True)
                hub.share_model()
                run.learning.finish()
                return
            hub.collect_memories()
            run.checkpoint()
    except OSError as error:
        kept = ". The last checkpoint is whole, for --resume" if (out / checkpoints.CHECKPOINT).exists() else ""
        raise FedsketchError(f"cannot write results to {out}: {error.strerror or error}{kept}") from error
    stopped = f"Stopped after round {server.replica.round}, {run.report.spent()}. {run.how_to_go_on}."
    if run.failure is not None:
        run.failure.add_note(stopped)
        raise run.failure
    if not quiet:
        print(stopped, file=sys.stderr)
    if stop.is_set():
        raise KeyboardInterrupt
