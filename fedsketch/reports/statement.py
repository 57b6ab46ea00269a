"""The closing privacy statement, in plain words."""

import math

from fedsketch.privacy.plan import Plan


def rounded_up(epsilon: float) -> str:
    """Three decimals, never below the bound itself."""
    return f"{math.ceil(epsilon * 1000) / 1000:.15g}"


def privacy_statement(plan: Plan, train_size: int) -> list[str]:
    epsilon = plan.epsilon()
    if epsilon is None:
        return ["Privacy: none. No noise was added, so the model and the messages may reveal training examples."]
    guarantee = f"({rounded_up(epsilon)}, {plan.delta:g})-differentially private"
    if plan.repeatable_seed is not None:
        return [
            "Privacy: the guarantee is void. The noise and the sampling came from the seed, so anyone who "
            f"knows it can remove them. With secret noise this run would have been {guarantee}."
        ]
    steps = f"{plan.rounds} rounds"
    if plan.local_steps > 1:
        steps = f"{plan.steps} steps, {plan.local_steps} to a round,"
    paragraphs = [
        f"Privacy: this run is {guarantee} for adding or removing one training example, against anyone "
        "who sees the model or the broadcasts, other clients included.",
        "Each client added the whole noise itself, so the same guarantee holds against the server. "
        "Both take as fixed which client holds each of the other examples."
        if plan.noise == "worker"
        else "The server is trusted: it saw each client's table before the noise, and the guarantee does not "
        "hold against it, or against anyone who can read the uploads.",
        f"In each of {steps} every example was sampled with probability {plan.sample_rate:.4g}, its "
        f"table was clipped to norm {plan.clip_norm:g}, and Gaussian noise of {plan.noise_multiplier:.4g} times "
        "that norm was added. The number of examples and the test set are treated as public. Other runs on "
        "the same data, tuning included, spend more, and a person with several examples is protected less.",
    ]
    if plan.delta * train_size >= 1:
        paragraphs.append(f"Delta is not below 1 / {train_size}, one over the number of examples, so it is weak.")
    return paragraphs
