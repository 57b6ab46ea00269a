"""From the user's run to one with the same guarantee that takes milliseconds."""

from fedsketch.commands.audit.canary import Canary
from fedsketch.commands.dry_run import dry_run
from fedsketch.config.preparation import Job
from fedsketch.errors import FedsketchError
from fedsketch.settings import Settings, flag_name

_MEMBERS = 4  # of a cohort, unless the quorum and the colluders need more
_LOCAL_STEPS = 4
_TOP_K = 16
_UNCOUNTED = 1000  # units that stand in where a run takes all and declares no number
_OF_THE_MODEL = ("top_h", "unsketched", "unsketched_below")
_SHOWN = ("rounds", "local_steps", "clients", "clients_per_round", "top_k", *_OF_THE_MODEL)


def scaled_down(job: Job, most_rounds: int) -> tuple[Job, Canary]:
    """A named epsilon is calibrated anew for the shorter run, which has no stages. A noise multiplier is kept."""
    setup, asked = job.server.setup, job.settings
    changes = dict.fromkeys(_OF_THE_MODEL) | {
        "rounds": max(1, min(setup.plan.rounds, most_rounds)),
        "local_steps": asked.local_steps and min(asked.local_steps, _LOCAL_STEPS),
        "top_k": asked.top_k and min(asked.top_k, _TOP_K),
        "least_bytes": asked.least_bytes and 0,  # or the canary's small model would never be compressed
        "ledger": None,
        "holdout": 0.0 if setup.plan.protected.within_client else None,
    }
    train_size = job.task.train_size
    if setup.units is None:
        train_size = changes["batch_size"] = _UNCOUNTED
    canary = Canary(asked, job.server.replica.method)
    members = min(max(_MEMBERS, setup.plan.sites_per_unit), setup.members)
    while True:
        sizes = {"clients": members}
        if asked.unit == "client":
            sizes = {"clients": round(members / setup.plan.sample_rate), "clients_per_round": members}
        try:
            task = canary.task(train_size, sizes["clients"])
            return dry_run(asked.model_copy(update=changes | sizes), task), canary
        except FedsketchError:
            if members == setup.members:
                raise
            members = min(members + 1 + members // 4, setup.members)


def differences(asked: Settings, audited: Settings) -> list[str]:
    pairs = {name: (getattr(asked, name), getattr(audited, name)) for name in _SHOWN}
    return [f"{flag_name(name)} {was} to {now or 'unset'}" for name, (was, now) in pairs.items() if was != now]
