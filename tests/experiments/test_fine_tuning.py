import csv
import dataclasses

import pytest
import torch
from torch import nn

from experiments import fine_tuning
from fedsketch.problem.recipe import Recipe
from fedsketch.tasks import language
from tests.wiring import toy_task


def text_task(*_, **__):
    tokens = torch.randint(30, (48, 5), generator=torch.Generator().manual_seed(0))
    windows = tokens[:, :-1], tokens[:, 1:]
    return dataclasses.replace(
        toy_task(clients=1),
        build_model=lambda: nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 30)),
        loss=language.loss,
        score=language.score,
        client_data=lambda _: windows,
        test_data=windows,
        recipe=Recipe(name="text"),
    )


def test_validation_windows_are_not_trained_on():
    validated, tested = fine_tuning._split(text_task())
    trained, held_out = validated.client_data(0)[0], validated.test_data[0]
    assert (len(trained), len(held_out), len(torch.cat([trained, held_out]).unique(dim=0))) == (44, 4, 48)
    assert len(tested.test_data[0]) == 48


def test_a_frozen_factor_does_not_train():
    model = nn.ModuleDict({"lora_A": nn.Linear(2, 1, False), "lora_B": nn.Linear(1, 2, False)})
    assert [p.requires_grad for p in fine_tuning._one_factor(model).parameters()] == [False, True]


def test_a_head_alone_leaves_the_embedding_that_it_was_tied_to():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, False))
    model[1].weight, model.get_output_embeddings = model[0].weight, lambda: model[1]
    embedding, head = fine_tuning._head_alone(model).parameters()
    assert (embedding.requires_grad, head.requires_grad) == (False, True) and torch.equal(embedding, head)


def test_it_resumes_without_running_anything_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(fine_tuning, "load_task", text_task)
    monkeypatch.setattr(fine_tuning, "best_power", lambda score, first: max((first, first + 1), key=score))
    monkeypatch.setitem(fine_tuning.SERIES, "aimed", {"4x": {"method": "aimed", "compression": 4}})
    flags = ["--series", "aimed", "dp-adam", "--rounds=2", "--device=cpu", f"--out={tmp_path}"]
    fine_tuning.main(flags)
    first = (tmp_path / "fine_tuning.csv").read_text()
    aimed, adam = csv.DictReader(first.splitlines())
    assert float(aimed["bytes"]) < float(adam["bytes"]) / 2 and (tmp_path / "fine_tuning.png").is_file()
    monkeypatch.setattr(fine_tuning.Runs, "_train", lambda *_: pytest.fail("a stored run was repeated"))
    fine_tuning.main(flags)
    assert (tmp_path / "fine_tuning.csv").read_text() == first
