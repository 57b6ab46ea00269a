"""`fedsketch audit`: a measured lower bound on epsilon, beside the claim. Private."""

import contextlib
import logging
import math
import textwrap
from dataclasses import dataclass

import numpy as np
from tqdm import trange

from fedsketch.commands.audit import bounds
from fedsketch.commands.audit.neighbours import Probe, probes
from fedsketch.commands.audit.own_loop import padding_probe
from fedsketch.commands.audit.scaling import differences, scaled_down
from fedsketch.commands.audit.stage_noise import stage_noise
from fedsketch.commands.audit.stage_probes import stage_probes
from fedsketch.commands.audit.trials import ATTACKS, Observer, Trials
from fedsketch.commands.dry_run import dry_run
from fedsketch.config.preparation import Job
from fedsketch.errors import FedsketchError
from fedsketch.privacy.plan import Plan
from fedsketch.reports.statement import rounded_up
from fedsketch.settings import Settings


@dataclass(frozen=True)
class Finding:
    observer: Observer
    assumption_free: float
    if_gaussian: float | None
    attack: str  # that gave the higher bound

    @property
    def bound(self) -> float:
        return max(self.assumption_free, self.if_gaussian or 0.0)


def measure(game: Trials, plan: Plan, trials: int, confidence: float) -> list[Finding]:
    """All the bounds hold together with `confidence`."""
    played = [(game.play(False), game.play(True)) for _ in trange(trials, unit="trial", disable=None, leave=False)]
    risk = (1 - confidence) / sum(1 + observer.gaussian for observer in game.observers.values())
    attacks = len(ATTACKS) if plan.rounds > 1 else 1
    event, findings = plan.event(plan.rounds, plan.sites_per_unit), []
    for key, observer in game.observers.items():
        out, within = (np.array([trial[world][key][:attacks] for trial in played]) for world in (0, 1))
        found = [bounds.assumption_free((out, within), plan.delta, risk)]
        if observer.gaussian:
            found.append(bounds.if_gaussian((out, within), plan.delta, risk, *event))
        gaussian = found[1][0] if observer.gaussian else None
        findings.append(Finding(observer, found[0][0], gaussian, ATTACKS[max(found)[1]]))
    return findings


def _say(text: str) -> None:
    print(textwrap.fill(text, 100), end="\n\n", flush=True)


def _rounded_down(epsilon: float | None) -> str:
    return "-" if epsilon is None else f"{math.floor(100 * epsilon) / 100:.2f}"


def _probe(job: Job, has_ledger: bool) -> list[Probe]:
    """The nodes' own logs would only tell of the faults that are planted in their data."""
    row, found, log = "{:<30}{:>10}   {}".format, [], logging.getLogger("fedsketch")
    print("Neighbouring data sets, with other units beside the canary:")
    print(row("Probe", "moved by", "refusals, sizes and ledgers"))
    with contextlib.ExitStack() as stack:
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.CRITICAL)
        for probe in [*probes(job.settings, has_ledger), *stage_probes(job, has_ledger), padding_probe()]:
            conduct = "DIFFER" if probe.differed else "A ROUND IS UNPAID" if probe.unpaid else "equal"
            print(row(probe.name, f"{probe.moved:.3f}", conduct))
            found.append(probe)
    print()
    _say(
        "A unit may move the sum by 1 clip norm"
        + ", and by 0 across the hold-out" * any(not probe.bound for probe in found)
        + ". The figure for make_private is what its noise cannot explain."
    )
    return found


def _stages_short_of_noise(asked: Plan, audited: Job) -> list[str]:
    row, found = "{:<30}{:>10}{:>18}".format, stage_noise(asked, audited)
    if found:
        print("The noise of each stage that its observer neither knows nor has seen before:")
        print(row("Stage", "accounted", "measured"))
        print(*(row(x.name, f"{x.accounted:.4g}", f"{x.measured:.4g}") for x in found), sep="\n", end="\n\n")
    return [x.name for x in found if x.failed]


def main(settings: Settings, trials: int, confidence: float, most_rounds: int) -> int:
    if not settings.privacy or settings.repeatable_noise:
        raise FedsketchError("a run with --no-privacy or --repeatable-noise claims nothing, so it cannot be audited")
    asked = dry_run(settings)
    job, canary = scaled_down(asked, most_rounds)
    plan, changes = job.server.setup.plan, differences(asked.settings, job.settings)
    if stages := asked.server.setup.plan.stages:
        changes.append(f"stages {len(stages)} to 0 (they are probed below)")
    _say(
        f"Auditing method {settings.method} with {plan.noise} noise on a planted model of "
        f"{len(job.server.replica.weights):,} parameters: {trials} runs with a canary {plan.unit} and {trials} without."
        + f" Cut down: {', '.join(changes)}."
        * bool(changes)
        + f" The claims are those of the audited plan, which has {plan.rounds} round{'s' * (plan.rounds > 1)}, sample "
        f"rate {plan.sample_rate:.4g}, noise multiplier {plan.noise_multiplier:.4g} and delta {plan.delta:g}."
    )
    findings = measure(Trials(job.server, canary, job.task.train_size), plan, trials, confidence)
    row = "{:<30}{:>10}{:>18}{:>14}   {}".format
    print(f"Lower bounds on epsilon, which hold together with {100 * confidence:.10g}% confidence:")
    print(row("Observer", "claim", "assumption-free", "if Gaussian", "best attack"))
    for x in findings:
        lower = map(_rounded_down, (x.assumption_free, x.if_gaussian))
        print(row(x.observer.name, rounded_up(x.observer.claim), *lower, x.attack if x.bound else "-"))
    print()
    _say(
        '"If Gaussian" assumes that the observer sees the Gaussian mechanism, with the plan\'s steps and sampling and '
        "an unknown amount of noise. The plan says just that, so either bound can refute it."
    )
    failed = [probe.name for probe in _probe(asked, settings.ledger is not None) if probe.failed]
    if short := _stages_short_of_noise(asked.server.setup.plan, job):
        print(f"FAILED: these stages have less noise than is accounted: {', '.join(short)}.")
    if failed:
        print(f"FAILED: one unit has more effect than is accounted, in these probes: {'; '.join(failed)}.")
    if broken := [x.observer.name for x in findings if x.bound > x.observer.claim]:
        print(f"FAILED: the bound exceeds the claim against {', and against '.join(broken)}.")
    if failed or broken or short:
        return 1
    print("Passed: no figure exceeds its claim. An audit can find a fault, and cannot prove that there is none.")
    return 0
