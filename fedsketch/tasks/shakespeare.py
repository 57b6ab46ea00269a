"""Tiny Shakespeare (from Andrej Karpathy's char-rnn, MIT licence), with a client for each speaking role."""

import hashlib
import re
from collections import defaultdict
from pathlib import Path

from fedsketch.errors import FedsketchError
from fedsketch.problem.task import Task
from fedsketch.tasks import download, language
from fedsketch.tasks.folders import key, read_text
from fedsketch.tasks.request import Request

URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


def is_held_out(role: str) -> bool:
    """About one role in ten, whatever the seed and whoever else speaks."""
    return hashlib.sha256(role.encode()).digest()[0] % 10 == 0


def _roles(path: Path) -> dict[str, list[str]]:
    """Each role's speeches. They lie between empty lines and begin with `NAME:`."""
    roles: dict[str, list[str]] = defaultdict(list)
    for speech in re.split(r"\n\s*\n", read_text(path).strip()):
        heading, _, words = speech.partition("\n")
        if not heading.rstrip().endswith(":"):
            raise FedsketchError(f"{path} is not a play: a speech begins with {heading[:60]!r}, and not with 'NAME:'")
        if words:
            roles[key(heading.rstrip()[:-1])].append(f"{words}\n")
    return roles


def load(request: Request) -> Task:
    settings, chosen = request.settings, language.choose(request, "ascii")
    path = settings.data_dir or download.cached("shakespeare/input.txt", URL, SHA256, 2_000_000)
    roles = _roles(path / "input.txt" if path.is_dir() else path)
    names = sorted(role for role in roles if not is_held_out(role))
    held_out = ["".join(roles[role]) for role in sorted(roles) if is_held_out(role)]
    clients = settings.clients or len(names)
    if not 0 < clients <= len(names):
        raise FedsketchError(f"{path} has {len(names)} roles to train on, which is too few for {clients or 1} clients")
    if chosen.longest_passage is None:  # windows then run on from one of a role's speeches into the next
        roles = {role: ["".join(speeches)] for role, speeches in roles.items()}
    data = [chosen.windows(x for role in names[client::clients] for x in roles[role]) for client in range(clients)]
    examples = sum(len(tokens) for tokens, _ in data)
    request.require_examples(examples)
    return Task(
        client_data=data.__getitem__,
        # With fewer clients than roles, a role's client depends on their number.
        client_name=names.__getitem__ if clients == len(names) else lambda _: settings.task,
        clients=clients,
        train_size=examples,
        test_data=chosen.test_windows(held_out) if held_out and not request.node else None,
        **chosen.fields(),
    )
