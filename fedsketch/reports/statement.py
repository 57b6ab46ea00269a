"""The closing privacy statement, in words that can go into a paper or an ethics review as they are."""

import functools
import math

from fedsketch import __version__
from fedsketch.privacy.accounting import rounded_up
from fedsketch.privacy.mechanisms import CentralNoise, LocalNoise, Mechanism, SharedNoise, SignedNoise
from fedsketch.privacy.plan import Plan
from fedsketch.privacy.stages import BEFORE, HELD_OUT
from fedsketch.problem.task import Task


def _rounded_down(multiplier: float) -> str:
    return f"{math.floor(multiplier * 1000) / 1000:g}"


def _colluders(plan: Plan) -> str:
    """With whom the server may pool what it knows, and what one of them is."""
    plural, nodes = "s" * (plan.colluders > 1), plan.nodes or plan.exposed_to
    if nodes is None:
        return (
            f"{plan.colluders} client{plural}. A colluder is one client here: the guarantee does not hold against a "
            "process that holds more, as those of a simulation do."
        )
    text = (
        f"{plan.colluders} of the {nodes} nodes. A colluder is a node with all the clients that it holds, and a "
        "server that holds clients is one of them."
    )
    if plan.exposed_to:
        secret = _rounded_down(plan.noise_multiplier * plan.mechanism.secret_share())
        text += (
            " The shares were sized for colluding clients, at least at first, so epsilon counts only the noise that "
            f"such nodes do not know, {secret} times the clip norm."
        )
    return text


@functools.singledispatch
def _observers(mechanism: Mechanism, premise: str) -> str:
    """Against whom else the guarantee holds."""
    raise NotImplementedError(type(mechanism))


@_observers.register
def _(mechanism: CentralNoise, premise: str) -> str:
    text = (
        "The server is trusted: it saw each client's table before the noise, and the guarantee does not "
        f"hold against it, or against anyone who can read the uploads.{premise}"
    )
    if mechanism.plan.cohorts.secret:
        seen = rounded_up(mechanism.plan.epsilon_if_cohorts_are_seen() or 0)
        text += f" Against someone who also learns which clients took part in which round, epsilon is {seen}."
    return text


@_observers.register
def _(mechanism: LocalNoise, premise: str) -> str:
    return f"Each client added the whole noise itself, so the same guarantee holds against the server.{premise}"


@_observers.register
def _(mechanism: SharedNoise, premise: str) -> str:
    plan = mechanism.plan
    return (
        "Each client added a share of the noise, and a secure sum showed the server only the noisy total. So the "
        "same guarantee holds against a server that follows the protocol, even if it pools what it knows with "
        f"{_colluders(plan)}{premise} A round needed {100 * plan.quorum:g}% of its "
        "clients, and was otherwise abandoned before unmasking. Against a server that breaks the protocol only a "
        f"client's own share counts, and epsilon is {rounded_up(plan.epsilon_against_cheating_server() or 0)}."
    )


@_observers.register
def _(mechanism: SignedNoise, premise: str) -> str:
    plan = mechanism.plan
    return (
        "Each client added a share of the noise, and masked its sum with keys that the others had signed. So the same "
        "guarantee holds against a server that breaks the protocol, if the operators have compared their rosters, "
        f"even if it pools what it knows with {_colluders(plan)}{premise} A round needed at least "
        f"{plan.min_clients(plan.clients)} clients, and showed nothing unless all of its cohort answered."
    )


def _early_ending(plan: Plan, done: int) -> str:
    """An ending that depends on noisy results is adaptive. What it leaves is still a part of the planned run."""
    spent, planned = (rounded_up(plan.epsilon(rounds) or 0) for rounds in (done, plan.rounds))
    return (
        f"The run ended after {done} of its {plan.rounds} planned rounds, having spent epsilon {spent}. That figure is "
        f"a guarantee only if the last round was fixed in advance; the planned epsilon, {planned}, also holds if it "
        "was chosen from the run's results. All other figures here are for the planned rounds."
    )


def _mechanism(plan: Plan, ended_early: bool) -> str:
    steps = f"{plan.rounds} rounds"
    if plan.local_steps > 1:
        steps = f"{plan.steps} steps, {plan.local_steps} to a round,"
    joins = f"every {plan.unit} was sampled independently with probability {plan.sample_rate:.4g}"
    if plan.sample_rate == 1 or plan.cycle == 1:
        joins = f"every {plan.unit} was used"
    if plan.cohorts.partial and plan.cycle:
        joins = f"one client in {plan.cycle} took its turn"
    counted = ", with a count that steered the clipping," * bool(plan.count_share)
    text = (
        f"In each of {'up to ' * ended_early}{steps} {joins}, the table that encodes its "
        f"{plan.protected.contribution}{counted} was clipped to L2 norm {plan.clip_norm:g}, and Gaussian noise of "
        f"{'at least ' * plan.mechanism.counts_colluders}"
        f"{_rounded_down(plan.noise_multiplier)} times that norm was added."
    )
    if plan.bands > 1:
        text += (
            f" Within each cycle that noise was correlated by a matrix mechanism of {plan.bands} bands, whose columns "
            "have norm at most 1."
        )
    if plan.cohorts.partial and not plan.cohorts.secret:
        text += (
            f" The cohorts are public, so they amplify nothing: epsilon is for {plan.event(plan.rounds)[1]} rounds, "
            "the most that any client joined."
        )
    return f"{text} Epsilon is an upper bound from the privacy loss distribution (fedsketch {__version__})."


def _stages(plan: Plan) -> list[str]:
    own = [stage for stage in plan.stages if stage.when != HELD_OUT]
    listed = ", ".join(f"{stage.name} ({_rounded_down(stage.noise_multiplier)})" for stage in own)
    texts = [
        f"Epsilon includes these statistics, each a sum over every {plan.unit} with Gaussian noise of at least the "
        f"given multiple of its bound: {listed}."
    ] * bool(own)
    for stage in plan.stages[len(own) :]:
        texts.append(
            f"A hash of each {plan.unit} held out about {100 * plan.held_out:g}% of them. Those entered only the "
            f"evaluation, one such sum with noise of {_rounded_down(stage.noise_multiplier)} times its bound, so "
            "epsilon is the larger of the two sides'."
        )
    return [" ".join(texts)] if texts else []


def _sites(plan: Plan) -> str:
    if not plan.protected.has_ids:
        return ""
    if plan.sites_per_unit == 1:
        return " Each person is taken to appear at only one site; one who appears at more is protected less."
    return f" Each person is taken to appear at no more than {plan.sites_per_unit} sites."


def privacy_statement(plan: Plan, train_size: int, example: str = Task.example, done: int | None = None) -> list[str]:
    """`example` says what one is, and `done` how many rounds ran, if not all.

    Where the unit is the client, nothing here depends on `train_size`.
    """
    epsilon = plan.epsilon()
    if epsilon is None:
        return ["Privacy: none. No noise was added, so the model and the messages may reveal training examples."]
    guarantee = f"({rounded_up(epsilon)}, {plan.delta:g})-differentially private"
    if plan.is_void:
        return [
            "Privacy: the guarantee is void. The noise and the sampling came from the seed, so anyone who "
            f"knows it can remove them. With secret noise this run would have been {guarantee}."
        ]
    unit = plan.protected
    units = train_size if unit.within_client else plan.clients
    is_counted = any(stage.when == BEFORE for stage in plan.stages)  # by a stage, with noise
    public = "number of clients, the names of the columns and classes" if is_counted else unit.public
    ending = [_early_ending(plan, done)] if done is not None and done < plan.rounds else []
    paragraphs = [
        f"Privacy: this run is {guarantee} for {unit.neighbours}, against anyone who sees the model or the broadcasts, "
        f"other clients included. One example is {example}.{_sites(plan)}",
        *ending,
        _observers(plan.mechanism, unit.premise),
        *[_mechanism(plan, bool(ending))] * bool(plan.rounds),
        *_stages(plan),
        f"The {public}, the test set and which clients were reachable are treated as public, and "
        f"timing is not covered. Other runs on the same data, tuning included, spend more, and "
        f"{unit.protected_less} is protected less.",
    ]
    if plan.delta * units >= 1:
        paragraphs.append(f"Delta is not below 1 / {units}, one over the number of {plan.unit}s, so it is weak.")
    return paragraphs
