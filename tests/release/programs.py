"""Programs written against the public names, as the manual describes them. Each returns what it saw.

They run in a copy of the recorded folder, and today's results must be the release's.
"""

import copy
import pickle

import numpy as np
import torch
from flwr.app import ArrayRecord, MetricRecord
from opacus import PrivacyEngine
from opacus.optimizers import DPOptimizer
from torch import nn
from torch.utils.data import DataLoader

import fedsketch
from fedsketch.distributed import SketchedDPOptimizer, make_private
from fedsketch.engines.flower import SketchStrategy, respond_with
from fedsketch.sketch import CSVec, TopHCS
from fedsketch.sketchedsgd import SketchedModel, SketchedSGD, SketchedSum
from tests.release import flower, toy


def _vector(seed):
    """A few values stand out, each by another amount."""
    vector = toy.numbers(seed, 200)
    vector[[3, 50, 120]] = torch.tensor([30.0, -20.0, 12.0])
    return vector


def _sketch(seed):
    sketch = CSVec(d=200, c=20, r=3, doInitialize=True, device="cpu", numBlocks=1, seed=7)
    sketch.accumulateVec(_vector(seed))
    return sketch


def csvec():
    a, b, c = map(_sketch, range(3))
    seen = {"table": a.table.clone(), "top": a.unSketch(k=3), "large": a.unSketch(epsilon=0.4), "l2": a.l2estimate()}
    seen |= {name: getattr(a, name) for name in ("d", "c", "r", "buckets", "signs", "blockOffsets", "blockSigns")}
    combined = [a + b, sum([a, b, c]), np.sum([a, b]), a * 2, a / 4, CSVec.median([a, b, c]), CSVec.median([a, b])]
    copies = [copy.deepcopy(a), pickle.loads(pickle.dumps(a))]
    seen["others"] = [sketch.table.clone() for sketch in combined + copies]
    a += b
    a += _vector(3)
    a *= 3
    a /= 2
    a.accumulateTable(c.table)
    received = CSVec(200, 20, 3, False, "cpu")
    received.table, received.buckets, received.signs = a.table.clone(), a.buckets, a.signs
    seen["received"] = received.unSketch(k=3)
    a.half_()
    seen["half"] = str(a.table.dtype)
    a.float_()
    a.cpu_()
    a.zero()
    return seen | {"cleared": a.table}


def _top(seed):
    worker = TopHCS(d=200, c=20, r=3, h=2, numBlocks=1, device="cpu", seed=7)
    worker.accumulateVec(_vector(seed))
    return worker


def tophcs():
    a, b = _top(0), _top(1)
    a.store(_vector(2))
    b.accumulateTable(_sketch(3).table / 10)
    seen = {"exact": a.topH.clone(), "rest": a.csvec.table.clone(), "sum": TopHCS.topKSum([a, b], k=3)}
    b.topH = _vector(4)
    seen["few"] = TopHCS.topKSum(workers=[a, b], k=3, unSketchNum=1)
    a.zero()
    return seen | {"cleared": [a.topH, a.csvec.table]}


def sketches():
    """Those that are stored."""
    half, listed = _sketch(1), CSVec(200, 20, 3, device="cpu")
    half.half_()
    listed.buckets, listed.signs = (10 * toy.numbers(5, 3, 200) + 10).long(), toy.numbers(6, 3, 200).sign()
    listed.accumulateVec(_vector(2))
    return {"plain": _sketch(0), "half": half, "listed": listed, "tophcs": _top(0)}


def use_sketches(stored):
    """Adding to a sketch shows that it still has its hash."""
    seen = {}
    for name, sketch in stored.items():
        inner = sketch.csvec if name == "tophcs" else sketch
        seen[name] = {"table": inner.table.clone()}
        inner.float_()
        sketch.accumulateVec(_vector(9))
        top = TopHCS.topKSum([sketch], 3) if name == "tophcs" else sketch.unSketch(k=3)
        seen[name] |= {"added": inner.table, "top": top}
    return seen


def _sketched_training(options, **method):
    model, (x, y) = SketchedModel(toy.model(), sketchBiases=False, sketchParamsLargerThan=30), toy.dataset(0).tensors
    sgd = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, weight_decay=0.01)
    optimizer = SketchedSGD(opt=sgd, k=4, **options)
    summer, steps = SketchedSum(opt=optimizer, c=16, r=3, numWorkers=3, numBlocks=1, **method), []
    for how in ({}, {"doAggregate": False}, {}, {"flushVs": True}):
        optimizer.zero_grad()
        loss = summer(toy.example_losses(model, (x, y))) * 2 / len(x)
        steps.append([loss.item(), loss.backward(**how)])
        optimizer.step()
    return {"sketched": [p.do_sketching for p in model.parameters()], "steps": steps, "weights": model.state_dict()}


def sketchedsgd():
    return {
        "sketch": _sketched_training({"accumulateError": True, "p1": 4, "p2": 2, "transferHalf": True}),
        "signum": _sketched_training({"accumulateError": False}, method="signum"),
        "Pkk": _sketched_training({"p2": 2}, method="Pkk"),
        **{name: _sketched_training({}, method=name) for name in ("trueTopk", "localTopk", "randomK")},
        **{name: _sketched_training({}, **{name: True}) for name in ("doTrueTopk", "doLocalTopk", "doRandomK")},
    }


def clipper():
    batch, seen = toy.dataset(0).tensors, {}
    choices = {mode: {"mode": mode} for mode in ("auto", "naive", "reweight", "fused", "elegant")} | {
        "list": {"max_norm": [0.5, 0.1, 0.4, 0.2]},
        "dict": {"max_norm": {"0": 0.5, "2.bias": 0.1, "": 0.3}},
        "layout": {"compression": 1.5, "rows": 2, "whole": ["2.bias"], "microbatch": 5},
    }
    for name, choice in choices.items():
        arguments = {"model": toy.model(), "loss_fn": toy.example_losses, "max_norm": 1.5, "compression": 2} | choice
        result = fedsketch.Clipper(**arguments)(batch, seed=3)
        seen[name] = {"norms": result.norms, "table": result.table, "grads": result.grads()}
    plain = fedsketch.Clipper(toy.model(), lambda model, rows: toy.example_losses(model, (rows["x"], rows["y"])), 1.0)
    return seen | {"each": plain.per_example_grads({"x": batch[0][:3], "y": batch[1][:3]})}


def register_rule():
    class Mixer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(toy.numbers(0, 4, 4))

        def forward(self, x):
            return torch.einsum("btc,st->bsc", x, self.weight)

    calls = []

    @fedsketch.register_rule(Mixer)
    def rule(module, inputs, output_gradient):
        calls.append(module)
        return {"weight": torch.einsum("bsc,btc->bst", output_gradient, inputs[0])}

    clipper = fedsketch.Clipper(Mixer(), lambda model, batch: model(*batch).square().sum((1, 2)), 1.0)
    return {"grads": clipper((toy.numbers(1, 5, 4, 6),)).grads(), "used": bool(calls)}


def replace_batch_norm():
    model = nn.Sequential(nn.BatchNorm1d(4))
    try:
        fedsketch.Clipper(model, toy.example_losses, 1.0)
        refusal = None
    except fedsketch.FedsketchError as error:
        refusal = [isinstance(error, ValueError), "BatchNorm" in str(error)]
    replaced = fedsketch.replace_batch_norm(model, groups=2)
    return {"refusal": refusal, "kept": type(model[0]).__name__, "output": replaced(toy.numbers(0, 3, 4, 5))}


def _seen_of(task):
    data, model = task.client_data(1), task.build_model()
    return {
        "sizes": [task.clients, task.train_size, len(task.test_data[0]), len(data[0])],
        "names": [task.model, task.client_name(1), sorted(task.files), task.redrawn_data is None],
        "first": [x[:2] for x in data],
        "shapes": {name: list(x.shape) for name, x in model.state_dict().items()},
        "scores": [list(task.loss(model, data).shape), sorted(task.score(model, data))],
    }


def tasks():
    by_fields = fedsketch.Task(
        build_model=toy.model,
        loss=toy.example_losses,
        score=lambda model, batch: {"loss": toy.example_losses(model, batch)},
        client_data=lambda client: toy.dataset(client).tensors,
        clients=2,
        train_size=24,
        test_data=toy.dataset("test").tensors,
        client_name=lambda client: f"site{client}",
        redrawn_data=lambda client, epoch: toy.dataset(client + epoch).tensors,
        model="toy",
        files={"note.txt": b"public"},
    )
    from_datasets = fedsketch.Task.from_datasets(
        model=toy.model(),
        client_datasets=toy.datasets(),
        loss_fn=toy.LOSS,
        test_dataset=toy.dataset("test"),
        metrics=toy.METRICS,
        examples=40,
    )
    digits = fedsketch.load_task("digits", clients=4, partition="dirichlet", dirichlet_alpha=1.0, seed=1)
    tables = fedsketch.load_task("csv", data_dir="files/tables", test_data="files/public.csv", label="diagnosis")
    return [_seen_of(task) for task in (by_fields, from_datasets, digits, tables)]


_SHORT = {"compression": 2, "noise_multiplier": 1.0, "batch_size": 20, "repeatable_noise": True, "device": "cpu"}


def train():
    model = toy.model()
    arguments = {"model": model, "client_datasets": list(toy.datasets().values()), "loss_fn": toy.LOSS}
    arguments |= {"test_dataset": toy.dataset("test"), "metrics": toy.METRICS, "rounds": 3, "out": "trained", **_SHORT}
    stopped = fedsketch.train(**arguments, stop_after=1)
    summary = fedsketch.train(**arguments, resume=True)
    kept = {name: summary[name] for name in ("out", "metrics", "epsilon", "updates")}
    return {"stopped": stopped["out"], "summary": kept, "weights": model.state_dict()}


def private_training(before=None, after=None, **noise):
    """A plan of 6 steps. The optimizer loads a state `before` make_private, or `after` it."""
    model = toy.model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    if before:
        optimizer.load_state_dict(before)
    private = make_private(
        module=model,
        optimizer=optimizer,
        data_loader=DataLoader(toy.dataset(0), batch_size=4),
        loss_fn=toy.example_losses,
        max_grad_norm=1.0,
        epochs=2,
        target_delta=1e-5,
        compression=2,
        microbatch=3,
        **(noise or {"noise_multiplier": 2.0}),
    )
    if after:
        optimizer.load_state_dict(after)
    return private, optimizer


def one_epoch(private, optimizer):
    for batch in private.data_loader:
        private.backward(batch)
        optimizer.step()
    return {name: getattr(private, name) for name in ("steps", "planned_steps", "noise_multiplier")} | {
        "epsilon": private.epsilon(),
        "batches": len(private.data_loader),
    }


def private_epochs():
    return [one_epoch(*private_training()), one_epoch(*private_training(target_epsilon=3.0))]


def _opacus_step(**choice):
    engine, data = PrivacyEngine(), toy.dataset(0)
    model = toy.model()
    model, theirs, _ = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.5),
        data_loader=DataLoader(data, batch_size=6),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
    arguments = {"noise_multiplier": 0.0, "max_grad_norm": 1.5, "expected_batch_size": 6} | choice
    optimizer = SketchedDPOptimizer(theirs.original_optimizer, **arguments)
    optimizer.attach_step_hook(theirs.step_hook)

    def closure():
        loss = toy.example_losses(model, data.tensors).mean()
        loss.backward()
        return loss

    optimizer.zero_grad()
    seen = {"loss": optimizer.step(closure), "history": engine.accountant.history}
    seen["is Opacus's"] = isinstance(optimizer, DPOptimizer)
    return seen if optimizer.noise_multiplier else seen | {"weights": list(model.parameters())}


def opacus_optimizer():
    return [
        _opacus_step(compression=1),
        _opacus_step(max_grad_norm=[0.5, 0.1, 0.4, 0.2], loss_reduction="sum"),
        _opacus_step(noise_multiplier=1.0, secure_mode=True, compression=2),
        _opacus_step(noise_multiplier=1.0, generator=torch.Generator().manual_seed(0)),
    ]


def flower_strategy():
    def frozen():
        model = toy.model()
        model[0].bias.requires_grad_(False)
        return model

    def app(message, context):
        dataset = toy.dataset(context.node_config["partition-id"])
        return respond_with(message=message, context=context, model=frozen(), dataset=dataset, loss_fn=toy.LOSS)

    def evaluate(round, arrays):
        return MetricRecord({"norm": arrays.to_torch_state_dict()["2.weight"].norm().item()})

    with flower.grid_of(app, [{}, {}]) as grid:
        result = SketchStrategy(model=frozen(), clients=2, examples=24, noise="worker", out="app", **_SHORT).start(
            grid=grid,
            initial_arrays=ArrayRecord(frozen().state_dict()),
            num_rounds=2,
            timeout=60,
            train_config=None,
            evaluate_config=None,
            evaluate_fn=evaluate,
        )
    metrics = {round: dict(record) for round, record in result.evaluate_metrics_serverapp.items()}
    return {"weights": result.arrays.to_torch_state_dict(), "metrics": metrics}


PROGRAMS = {
    program.__name__: program
    for program in (
        csvec, tophcs, sketchedsgd, clipper, register_rule, replace_batch_norm, tasks, train, private_epochs,
        opacus_optimizer, flower_strategy,
    )
}  # fmt: skip
