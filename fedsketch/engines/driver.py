"""The server's loop, which every engine runs: rounds, checkpoints, and stopping so that the run can go on."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator

from fedsketch.engines.hub import Hub, Link
from fedsketch.engines.preparation import Job
from fedsketch.errors import Diverged, FedsketchError
from fedsketch.protocol import checkpoints
from fedsketch.reports import folder

_MOST_ABANDONED = 3  # in a row: each spends epsilon and gains nothing
_CHECKPOINT_SHARE = 0.02  # of the time
_BLOWN_UP = 10  # times the first weights' norm, in a run that went on to diverge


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


def _norm(job: Job) -> float:
    return float(job.server.replica.weights.norm())


class _Run:
    def __init__(self, job: Job, hub: Hub, totals: dict) -> None:
        from fedsketch.reports.report import Report  # clients do without TensorBoard

        self._job, self._hub, self._server = job, hub, job.server
        self.report = Report(job.server, job.task, job.out, totals)
        self._checkpoint_due, self.saved_norm = 0.0, _norm(job)

    def checkpoint(self) -> None:
        began = time.monotonic()
        checkpoints.save(self._job.out, self._server, self.report.totals())
        self.saved_norm = _norm(self._job)
        self._checkpoint_due = time.monotonic() + max(0.1, (time.monotonic() - began) / _CHECKPOINT_SHARE)

    def play(self, last: int, stop: threading.Event, goes_on: Callable[[], bool]) -> None:
        replica, every, abandoned = self._server.replica, self._server.setup.settings.checkpoint_every, 0
        while replica.round < last and not stop.is_set():
            try:
                self._hub.muster()
            except FedsketchError as error:
                self.checkpoint()
                raise FedsketchError(f"{error}. {self.how_to_go_on}") from None
            checkpoints.spend_round(self._job.out)
            outcome = self._hub.play_round()
            self.report.round_done(outcome, self._hub.seconds)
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


def drive(job: Job, link: Link, goes_on: Callable[[], bool] = lambda: True) -> None:
    """`goes_on` is called after each round, and False stops the run as --stop-after does."""
    server, out = job.server, job.out
    settings, rounds = server.setup.settings, server.setup.plan.rounds
    if job.resumes and (out / folder.SUMMARY).exists():
        print(f"The run in {out} is already finished.")
        return
    hub = Hub(server, link)
    try:
        with contextlib.ExitStack() as stack:
            if not job.resumes:
                hub.muster(everyone=True)  # a client's refusal leaves no folder behind
                out.mkdir(parents=True, exist_ok=True)
            stack.enter_context(checkpoints.locked(out))
            if not job.resumes:
                folder.require_free(out)
                checkpoints.begin_journal(out, server.setup)
            first_norm, totals = _norm(job), checkpoints.restore(out, server)
            folder.describe(out, settings, job.task.files)
            if job.resumes:
                _say_where_it_stands(job)
                hub.muster(everyone=True)
            run, stop = _Run(job, hub, totals), stack.enter_context(_stop_requests())
            try:
                with contextlib.closing(run.report):
                    run.play(min(settings.stop_after or rounds, rounds), stop, goes_on)
            except Diverged as error:
                if not run.saved_norm <= _BLOWN_UP * (first_norm + 1):
                    (out / checkpoints.CHECKPOINT).replace(out / f"diverged-{checkpoints.CHECKPOINT}")
                raise FedsketchError(f"{error}, or scale the data. {run.how_to_go_on} --lr") from None
            if server.replica.round == rounds:
                run.report.finish(hub.kernels)
                (out / checkpoints.CHECKPOINT).unlink(missing_ok=True)
                hub.share_model()
                return
            hub.collect_memories()
            run.checkpoint()
    except OSError as error:
        kept = ". The last checkpoint is whole, for --resume" if (out / checkpoints.CHECKPOINT).exists() else ""
        raise FedsketchError(f"cannot write results to {out}: {error.strerror or error}{kept}") from None
    print(f"Stopped after round {server.replica.round}, {run.report.spent()}. {run.how_to_go_on}.", file=sys.stderr)
    if stop.is_set():
        raise KeyboardInterrupt
