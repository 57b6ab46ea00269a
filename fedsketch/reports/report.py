"""Follows a run round by round. Timings apart, all that it records is public or comes after the noise.

The one exception is the compressibility dashboard, which must be asked for and is stored apart.
"""

import sys
import textwrap
import time
from typing import Any

from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from fedsketch import __version__
from fedsketch.protocol.server import Server
from fedsketch.protocol.task import Task
from fedsketch.reports import compressibility, folder
from fedsketch.reports.statement import privacy_statement, rounded_up

SUMMARY_FORMAT = 1


def _size(count: float) -> str:
    return str(tqdm.format_sizeof(count, "B"))


class Report:
    def __init__(self, server: Server, task: Task) -> None:
        self._server, self._train_size = server, task.train_size
        self._settings, self._plan = server.setup.settings, server.setup.plan
        self._out = folder.claim(self._settings)
        self._events = SummaryWriter(str(self._out))
        self._dashboard = compressibility.Dashboard(server, task, self._out) if self._settings.compressibility else None
        self._bytes = {"upload": 0.0, "download": 0.0}
        self._metrics: dict[str, float] = {}
        self._began = time.perf_counter()
        # A log cannot redraw a bar, so it gets a line for each evaluation.
        self._bar = tqdm(total=self._plan.rounds, unit="round", disable=None, dynamic_ncols=True)

    def round_done(self, upload: float, download: float, seconds: dict[str, float]) -> None:
        """Bytes are for one client; `seconds` is by phase."""
        done = self._server.replica.round
        self._bytes["upload"] += upload
        self._bytes["download"] += download
        scalars = {"bytes/upload": upload, "bytes/download": download, "bytes/total": sum(self._bytes.values())}
        scalars |= {f"seconds/{phase}": value for phase, value in seconds.items()}
        self._bar.update()
        if done % (self._settings.eval_every or 1) == 0 or done == self._plan.rounds:
            scalars |= self._evaluate(done)
            if self._dashboard:
                self._dashboard.record()
        for tag, value in scalars.items():
            self._events.add_scalar(tag, value, done)

    def _evaluate(self, done: int) -> dict[str, float]:
        began = time.perf_counter()
        self._metrics, epsilon = self._server.evaluate(), self._plan.epsilon(done)
        scalars = {f"test/{name}": value for name, value in self._metrics.items()}
        spent = "no privacy"
        if epsilon is not None:
            scalars["privacy/void_epsilon" if self._settings.repeatable_noise else "privacy/epsilon"] = epsilon
            spent = f"epsilon {rounded_up(epsilon)}" + (" (void)" if self._settings.repeatable_noise else "")
        status = (
            f"accuracy {self._metrics['accuracy']:.1%}, {spent}, "
            f"up {_size(self._bytes['upload'])}, down {_size(self._bytes['download'])}"
        )
        if self._bar.disable:
            print(f"round {done}/{self._plan.rounds}: {status}", file=sys.stderr, flush=True)
        else:
            self._bar.set_postfix_str(status)
        return scalars | {"seconds/evaluation": time.perf_counter() - began}

    def close(self) -> None:
        self._bar.close()
        self._events.close()
        if self._dashboard:
            self._dashboard.close()

    def finish(self) -> None:
        """Stores the model and the summary, and prints the result and the privacy statement."""
        summary = self._summary()
        folder.save(self._out, self._server.replica.model, summary)
        dense, up, down = 4 * summary["parameters"], summary["upload_bytes"], summary["download_bytes"]
        result = (
            f"Test accuracy {summary['accuracy']:.1%} after {summary['rounds']} rounds in {summary['seconds']:.1f} s. "
            f"In a round each client sent {_size(up)} and received {_size(down)}; the float32 model, at "
            f"{_size(dense)}, is {dense / up:.1f} and {dense / down:.1f} times that."
        )
        for paragraph in (result, *self._statement()):
            print("\n" + textwrap.fill(paragraph, 100))
        print(f"\nResults are in {self._out}", flush=True)

    def _statement(self) -> list[str]:
        return privacy_statement(self._plan, self._train_size) + ([compressibility.WARNING] if self._dashboard else [])

    def _summary(self) -> dict[str, Any]:
        plan, settings = self._plan, self._settings
        return {
            "format": SUMMARY_FORMAT,
            "fedsketch": __version__,
            **self._metrics,
            "guarantee": "none" if plan.noise is None else "void" if settings.repeatable_noise else "holds",
            "epsilon": plan.epsilon(),
            "epsilon_against_server": plan.epsilon_against_server(),
            "delta": plan.delta if plan.noise else None,
            "unit": "example",
            "noise": plan.noise,
            "noise_multiplier": plan.noise_multiplier,
            "clip_norm": plan.clip_norm,
            "sample_rate": plan.sample_rate,
            "rounds": plan.rounds,
            "local_steps": plan.local_steps,
            "not_private": [compressibility.FOLDER] if self._dashboard else [],
            "clients": settings.clients,
            "method": settings.method,
            "engine": settings.engine,
            "parameters": self._server.replica.weights.numel(),
            "upload_bytes": self._bytes["upload"] / plan.rounds,
            "download_bytes": self._bytes["download"] / plan.rounds,
            "kernels": "+".join(sorted(self._server.kernels)),
            "seconds": time.perf_counter() - self._began,
            "privacy_statement": " ".join(self._statement()),
        }
