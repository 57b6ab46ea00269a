"""A proposed run in plain words, for the operator who must accept it. Every figure is the site's own."""

import tomllib
from collections.abc import Mapping, Sequence

from fedsketch.config.sites import SiteFolder
from fedsketch.federation.roster import Roster
from fedsketch.privacy.accounting import rounded_up
from fedsketch.privacy.plan import Plan
from fedsketch.tasks import schemas
from fedsketch.tasks.folders import key

_LONGEST_CLASS, _MOST_SHOWN = 40, 10
_NOISE = {
    "nobody": "This site adds all the noise itself, so the guarantee holds whatever anyone else does.",
    "secure-sum": "Each site adds a share of the noise, and the server sees only totals of {fewest} sites or more. The "
    "guarantee holds even if the server cheats and {colluders} other site(s) side with it.",
    "server": "The guarantee does NOT hold against the server, which is trusted to follow the protocol.",
}


def inputs_of(files: Mapping[str, bytes], columns: Sequence[str], trains: bool = False) -> dict[str, str]:
    """What a run on a table reads. The files have been checked by the task that was loaded from them."""
    if schemas.HEADER not in files:
        return {}
    header = tomllib.loads(files[schemas.HEADER].decode())
    own = {key(name): name for name in columns}  # a server's spelling could hide what a column is
    classes = header.get("classes", [])
    more = f", and {len(classes) - _MOST_SHOWN} more" * (len(classes) > _MOST_SHOWN)
    predicted = ", ".join(map(_quoted, classes[:_MOST_SHOWN])) + more or "a number"
    unlabelled = "the texts themselves, as a language model" if trains else "nothing: it describes the columns"
    label = f"{own[key(header['label'])]!r} ({predicted})" if header["label"] else unlabelled
    return {"Predicts": label, "From": ", ".join(repr(own[key(name)]) for name in header["inputs"])}


def _quoted(name: object) -> str:
    """With escapes for all that a terminal would obey."""
    return repr(str(name)[:_LONGEST_CLASS]) + "..." * (len(str(name)) > _LONGEST_CLASS)


def describe(site: SiteFolder, roster: Roster, run: str, facts: Mapping[str, str], plan: Plan, after: float) -> str:
    """`facts` say what is trained on what. `after` is the epsilon that the ledger would show at the run's end."""
    terms, before = site.ledger.terms, site.ledger.epsilon_of(site.ledger.statement()[1])
    epsilon = site.policy.epsilon_of(plan, terms.delta)
    rows = {
        **facts,
        "Sites": ", ".join(roster.names),
        "Work": f"{plan.rounds} rounds of training" + f" and {len(plan.stages)} sums of statistics" * bool(plan.stages),
        "Privacy": f"epsilon {rounded_up(epsilon)} at delta {terms.delta:g}, for each {site.policy.unit}",
        "Noise": _NOISE[plan.mechanism.trust].format(fewest=plan.min_clients(plan.clients), colluders=plan.colluders),
        "Ledger": f"from epsilon {rounded_up(before)} to {rounded_up(after)}, of a limit of {terms.epsilon:g}",
    }
    lines = (f"  {name:<10}{text}" for name, text in rows.items())
    return "\n".join([f"The server {roster.server.name} proposes run {run}:", *lines])
