"""Follows a run round by round. Timings apart, all that it records is public or comes after the noise.

The one exception is the compressibility dashboard, which must be asked for and is stored apart.
"""

import sys
import textwrap
import time
from collections import Counter
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fedsketch.federation.round import Outcome
from fedsketch.federation.server import Server
from fedsketch.privacy.stages import Stage
from fedsketch.problem.scoring import mean_scores
from fedsketch.problem.task import Task
from fedsketch.reports import compressibility, folder, history, summary
from fedsketch.reports.charts import Charts
from fedsketch.reports.outline import Outline
from fedsketch.reports.statement import rounded_up


class Report:
    def __init__(
        self, server: Server, task: Task, outline: Outline, out: Path, totals: dict[str, Any], quiet: bool = False
    ) -> None:
        """`totals` are those of a checkpoint, or empty. A `quiet` report prints only warnings."""
        self._server, self._task, self._out, self._quiet = server, task, out, quiet
        self._outline, self._plan = outline, server.setup.plan
        self._charts = Charts(out, outline.settings, server.replica.round)
        self._dashboard = compressibility.Dashboard(server, task, out) if outline.charts_gradients else None
        self._totals: dict[str, Any] = {"upload": 0.0, "download": 0.0, "played": 0, "seconds": 0.0, "faults": {}}
        self._totals |= {"history": [], "stages": {}} | totals
        self._metrics: dict[str, float] | None = None  # of the latest round, if it was evaluated
        self._began = time.perf_counter()
        # A log cannot redraw a bar, so it gets a line for each evaluation.
        self._bar = tqdm(
            total=self._plan.rounds,
            initial=server.replica.round,
            unit="round",
            disable=quiet or None,
            dynamic_ncols=True,
        )

    def totals(self) -> dict[str, Any]:
        faults = Counter(self._totals["faults"]) + self._server.dropped
        seconds = self._totals["seconds"] + time.perf_counter() - self._began
        return self._totals | {"seconds": seconds, "faults": {} if self._plan.cohorts.secret else dict(faults)}

    def round_done(self, outcome: Outcome | None, seconds: dict[str, float]) -> None:
        """`seconds` is by phase."""
        done, totals, scalars = self._server.replica.round, self._totals, {}
        if outcome and outcome.abandoned:
            self._bar.write(f"round {done} was abandoned: {outcome.abandoned}", sys.stderr)
        elif outcome:
            for name, value in (("upload", outcome.upload), ("download", outcome.download), ("played", 1)):
                totals[name] += value
            scalars = {"bytes/upload": outcome.upload, "bytes/download": outcome.download, **outcome.figures}
            scalars["bytes/total"] = self._bytes()
            scalars |= {f"seconds/{phase}": value for phase, value in seconds.items()}
        self._bar.update()
        self._charts.add(scalars, done)
        self._metrics = None
        if done % self._outline.eval_every == 0 or done == self._plan.rounds:
            self.evaluate()

    def stage_done(self, stage: Stage, outcome: Outcome) -> None:
        self._totals["stages"][stage.name] = {"upload_bytes": outcome.upload, "download_bytes": outcome.download}
        self._metrics = None  # it may have changed the model
        if not self._quiet:
            self._bar.write(
                f"stage {stage.name}: up {summary.size(outcome.upload)}, down {summary.size(outcome.download)}",
                sys.stderr,
            )

    def _bytes(self) -> float:
        stages = sum(sum(each.values()) for each in self._totals["stages"].values())
        return self._totals["upload"] + self._totals["download"] + stages

    def record(self) -> history.Record:
        """Of the latest round."""
        return history.record(self._plan, self._server.replica.round, self._bytes(), self._metrics or {})

    def warn(self, text: str) -> None:
        self._bar.write(f"fedsketch: warning: {text}", sys.stderr)

    def spent(self) -> str:
        epsilon = self._plan.epsilon(self._server.replica.round)
        return "no privacy" if epsilon is None else f"epsilon {rounded_up(epsilon)}{' (void)' * self._plan.is_void}"

    def evaluate(self) -> dict[str, float]:
        """Scores the latest round's model, once, and records that."""
        if self._metrics is not None:
            return self._metrics
        began, done = time.perf_counter(), self._server.replica.round
        held_out = summary.held_out_scores(self._server.replica) or {"metrics": {}}
        self._metrics = mean_scores(self._task, self._server.replica.model) or held_out["metrics"]
        epsilon = self._plan.epsilon(done)
        self._totals["history"] = [*(x for x in self._totals["history"] if x["round"] < done), self.record()]
        scalars = {f"test/{name}": value for name, value in self._metrics.items()}
        if epsilon is not None:
            scalars["privacy/void_epsilon" if self._plan.is_void else "privacy/epsilon"] = epsilon
        up, down = (summary.size(self._totals[way]) for way in ("upload", "download"))
        status = f"{summary.headline(self._metrics)}, {self.spent()}, up {up}, down {down}"
        if not self._bar.disable:
            self._bar.set_postfix_str(status)
        elif not self._quiet:
            print(f"round {done}/{self._plan.rounds}: {status}", file=sys.stderr, flush=True)
        self._charts.add(scalars | {"seconds/evaluation": time.perf_counter() - began}, done)
        if self._dashboard:
            self._dashboard.record()
        return self._metrics

    def close(self) -> None:
        self._bar.close()
        self._charts.close()
        if self._dashboard:
            self._dashboard.close()
        if self._server.dropped:
            counts = ", ".join(f"{count} {fault}" for fault, count in sorted(self._server.dropped.items()))
            print(f"Faults, none of which reached a sum: {counts}", file=sys.stderr)
        if projected := self._server.projected:  # for the operator alone
            worst = ", ".join(f"{count} from client {client}" for client, count in projected.most_common(10))
            print(
                f"{projected.total()} messages were too long to be honest, and were scaled down: {worst}",
                file=sys.stderr,
            )

    def finish(self, kernels: set[str]) -> None:
        """Stores the results, and prints the result and the privacy statement."""
        from fedsketch.reports import description, results  # the page's code, which no round waits for

        metrics = self.evaluate()
        totals, replica = self.totals() | {"kernels": kernels}, self._server.replica
        stored = results.store(self._out, replica, self._task, self._outline, metrics, totals)
        if self._quiet:
            return
        paragraphs = [summary.result(stored.summary, stored.metrics)]
        if stored.facts and not self._plan.rounds:
            print("\n" + description.table(stored.facts))
            paragraphs = [description.basis(stored.facts), *stored.facts.notes]
        for paragraph in (*paragraphs, *summary.statement(replica, self._task, self._outline)):
            print("\n" + textwrap.fill(paragraph, 100))
        if stored.facts:
            print(f"\nThe report is {(self._out / folder.PAGE).resolve()}", end="")
        print(f"\nResults are in {self._out.resolve()}", flush=True)
