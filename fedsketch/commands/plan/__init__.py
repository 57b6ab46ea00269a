"""`fedsketch plan`: what a run would cost and earn. Private."""

import dataclasses
import json as json_module
from collections.abc import Iterator
from typing import Any

from fedsketch import __version__
from fedsketch.commands.dry_run import dry_run
from fedsketch.commands.plan.sketch_error import sketch_error
from fedsketch.commands.plan.stages import stages_of
from fedsketch.commands.plan.traffic import traffic
from fedsketch.config.preparation import Job
from fedsketch.errors import FedsketchError
from fedsketch.federation.accounts import Accounts
from fedsketch.privacy.plan import Plan
from fedsketch.reports.statement import rounded_up
from fedsketch.reports.summary import guarantee, size
from fedsketch.settings import Settings

FORMAT = 1


def _ledger(job: Job) -> dict[str, Any] | None:
    setup = job.server.setup
    if job.settings.ledger is None:
        return None
    accounts = Accounts(job.settings.ledger, setup.plan, range(setup.plan.clients), job.task.client_name)
    try:
        accounts.require_room(0)
    except FedsketchError as reason:
        return {"fits": False, "reason": str(reason)}
    return {"fits": True, "reason": None}


def forecast(job: Job) -> dict[str, Any]:
    """A key that summary.json also has means the same here."""
    replica, setup = job.server.replica, job.server.setup
    ledger, error, first = _ledger(job), sketch_error(job), replica.compression
    start = most = traffic(job.server)
    if auto := setup.compression is None:
        replica.compression = 1.0
        most, replica.compression = dataclasses.replace(traffic(job.server), exact=False), first
    return {
        "format": FORMAT,
        "fedsketch": __version__,
        **guarantee(setup.plan),
        "client_noise_multiplier": setup.plan.mechanism.own_multiplier(setup.members),
        "total_noise_multiplier": setup.plan.mechanism.total_multiplier(setup.members, setup.members),
        "clients": setup.plan.clients,
        "units": setup.units,
        "method": job.settings.method,
        "parameters": replica.weights.numel(),
        "upload_bytes": most.upload,
        "download_bytes": most.download,
        "total_upload_bytes": most.upload * most.rounds,
        "total_download_bytes": most.download * most.rounds,
        "bytes_are_exact": most.exact,
        "first_round": {"compression": first, "upload_bytes": start.upload, "download_bytes": start.download}
        if auto
        else None,
        "sketch_error": error,
        "stages": stages_of(job),
        "held_out_share": setup.plan.held_out,
        "sites_per_person": setup.plan.sites_per_unit if setup.plan.protected.has_ids else None,
        "ledger": ledger,
    }


def _privacy(plan: Plan, facts: dict[str, Any]) -> Iterator[str]:
    if plan.noise is None:
        yield "Privacy: none. No noise is added."
        return
    if plan.rounds:
        yield f"Noise ({plan.noise}), in clip norms of {plan.clip_norm:g}"
        yield f"  {plan.noise_multiplier:<10.4g}the multiplier that is accounted"
        yield f"  {facts['client_noise_multiplier']:<10.4g}added by each client"
        yield f"  {facts['total_noise_multiplier']:<10.4g}in a round's sum"
    if plan.mechanism.counts_colluders:
        yield "  Real nodes that hold several clients each add more, since a colluder is then a whole node."
    void = " (void: the noise comes from the seed)" * plan.is_void
    sites = f" who is at {plan.sites_per_unit} client{'s' * (plan.sites_per_unit > 1)} at most,"
    whole = ", with all stages" * bool(plan.stages)
    yield f"Epsilon for each {plan.unit}{sites * plan.protected.has_ids} at delta {plan.delta:g}{whole}{void}"
    for observer, epsilon in {
        "whoever sees the model or the broadcasts": plan.epsilon(),
        "whoever also sees the cohorts": plan.epsilon_if_cohorts_are_seen(),
        "a server that follows the protocol": plan.epsilon_against_server(),
        "a server that breaks it": plan.epsilon_against_cheating_server(),
    }.items():
        yield f"  {'unbounded' if epsilon is None else rounded_up(epsilon):<10}against {observer}"


def _bytes(plan: Plan, facts: dict[str, Any]) -> Iterator[str]:
    def both(sizes: dict[str, Any], prefix: str = "", share: float = 1) -> str:
        return ", ".join(f"{size(share * sizes[f'{prefix}{way}load_bytes'])} {way}" for way in ("up", "down"))

    most = "" if facts["bytes_are_exact"] else "at most "
    yield f"Bytes for a client that takes part (the float32 model has {size(4 * facts['parameters'])})"
    if first := facts["first_round"]:
        yield f"  {both(first)} in the first round, at compression {first['compression']:g}; the server then steers it"
    yield f"  {most}{both(facts)} in a round"
    yield f"  {most}{both(facts, 'total_')} in all rounds"
    if plan.cohorts.partial:
        yield f"  {most}{both(facts, 'total_', plan.sample_rate)} in the turns that a client can expect"


def _stages(plan: Plan, facts: dict[str, Any]) -> Iterator[str]:
    if not plan.stages:
        return
    row = "  {:<14}{:<10}{:>11}{:>13}{:>12}{:>18}{:>18}".format
    yield "Stages besides the training: one sum each, which a unit moves by at most 1"
    yield row("stage", "when", "multiplier", "by a client", "in the sum", "up", "down")
    for stage in facts["stages"]:
        noise = (f"{stage[f'{part}noise_multiplier']:.4g}" for part in ("", "client_", "total_"))
        sizes = ("at most " * (not stage[f"{x}load_is_exact"]) + size(stage[f"{x}load_bytes"]) for x in ("up", "down"))
        yield row(stage["name"], stage["when"], *noise, *sizes)
    if plan.held_out:
        yield f"  About {plan.held_out:.0%} of the units are held out. Only the evaluation reads them, at no epsilon."


def _errors(plan: Plan, facts: dict[str, Any]) -> Iterator[str]:
    if (error := facts["sketch_error"]) is None:
        why = (
            "no noise is added to a sketch" if plan.noise is None or facts["units"] else "the units are not counted yet"
        )
        yield f"Sketch error: not estimated, as {why}."
        return
    at = f", at compression {facts['first_round']['compression']:g}" if facts["first_round"] else ""
    yield f"Sketch error, as a multiple of the noise's variance{at}"
    if error["first_model"] is None:
        yield f"  {'unknown':<10}for the first model: that needs a test set"
    else:
        yield f"  {error['first_model']:<10.3g}for the first model, measured on the test set"
    yield f"  {error['none_agree']:<10.3g}the floor: a trained model's {plan.unit}s, at the clip norm, no longer agree"
    yield f"  {error['all_agree']:<10.3g}the ceiling: all {plan.unit}s agree"


def main(settings: Settings, json: bool = False) -> int:
    job = dry_run(settings)
    plan, facts = job.server.setup.plan, forecast(job)
    ledger = facts["ledger"]
    sections = (_privacy, _bytes, _stages, _errors) if plan.rounds else (_privacy, _stages)
    lines = [
        f"{plan.rounds} rounds of method {facts['method']} on {facts['parameters']:,} parameters, with "
        f"{plan.clients:,} clients and each {plan.unit} sampled at rate {plan.sample_rate:.4g}.",
        *(line for section in sections for line in section(plan, facts)),
    ]
    if ledger:
        fits = "a turn fits, and a client takes turns while they do" if plan.cohorts.partial else "the run fits"
        verdict = fits if ledger["fits"] else f"the run does not fit: {ledger['reason']}"
        lines.append(f"Ledger: {verdict}. Nothing was charged.")
    print(json_module.dumps(facts, indent=2) if json else "\n".join(lines))
    return int(bool(ledger) and not ledger["fits"])
