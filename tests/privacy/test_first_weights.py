"""A node compares its first weights with a server's guess only if they are public."""

import dataclasses

from torch import nn

import fedsketch
from fedsketch.federation.replica import first_weights_are_public


def test_a_users_model_on_a_built_in_task_is_not_public():
    task = fedsketch.load_task("digits")
    assert first_weights_are_public(dataclasses.replace(task, test_data=None))
    assert not first_weights_are_public(dataclasses.replace(task, build_model=lambda: nn.Linear(64, 10)))
