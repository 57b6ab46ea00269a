"""A proposed run in plain words, for the operator who must accept it. Every figure is the site's own."""

import tomllib
from collections.abc import Mapping

from fedsketch.config.sites import SiteFolder
from fedsketch.federation.hub import printable
from fedsketch.federation.roster import Roster
from fedsketch.privacy.accounting import rounded_up
from fedsketch.privacy.plan import Plan
from fedsketch.tasks import schemas

_NOISE = {
    "nobody": "This site adds all the noise itself, so the guarantee holds whatever anyone else does.",
    "secure-sum": "Each site adds a share of the noise, and the server sees only totals of {fewest} sites or more. The "
    "guarantee holds even if the server cheats and {colluders} other site(s) side with it.",
    "server": "The guarantee does NOT hold against the server, which is trusted to follow the protocol.",
}


def inputs_of(files: Mapping[str, bytes]) -> dict[str, str]:
    """What a run on a table reads. The files have been checked by the task that was loaded from them."""
    if schemas.HEADER not in files:
        return {}
    header = tomllib.loads(files[schemas.HEADER].decode())
    predicted = ", ".join(map(str, header.get("classes", ["a number"])))
    label = f"{header['label']} ({predicted})" if header["label"] else "nothing: it describes the columns"
    return {"Predicts": label, "From": ", ".join(map(str, header["inputs"]))}


def describe(site: SiteFolder, roster: Roster, run: str, facts: Mapping[str, str], plan: Plan, after: float) -> str:
    """`facts` say what is trained on what. `after` is the epsilon that the ledger would show at the run's end."""
    terms, before = site.ledger.terms, site.ledger.epsilon_of(site.ledger.statement()[1])
    rows = {
        **facts,
        "Sites": ", ".join(roster.names),
        "Work": f"{plan.rounds} rounds of training" + f" and {len(plan.stages)} sums of statistics" * bool(plan.stages),
        "Privacy": f"epsilon {rounded_up(plan.epsilon() or 0)} at delta {plan.delta:g}, for each {plan.unit}",
        "Noise": _NOISE[plan.mechanism.trust].format(fewest=plan.min_clients(plan.clients), colluders=plan.colluders),
        "Ledger": f"from epsilon {rounded_up(before)} to {rounded_up(after)}, of a limit of {terms.epsilon:g}",
    }
    lines = (f"  {name:<10}{printable(text)}" for name, text in rows.items())
    return "\n".join([f"The server {roster.server.name} proposes run {run}:", *lines])
