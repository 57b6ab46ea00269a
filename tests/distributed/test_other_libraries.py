"""make_private beside Accelerate, a GradScaler and a tokenizer, with layers that thaw, and inside the Trainer."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler, default_collate

from fedsketch import FedsketchError
from fedsketch.distributed import make_private
from fedsketch.privacy import accounting

hf, accelerate = pytest.importorskip("transformers"), pytest.importorskip("accelerate")
from fedsketch.distributed import PrivateTrainer  # noqa: E402

DATA = TensorDataset(torch.randn(8, 4, generator=torch.Generator().manual_seed(0)), torch.arange(8) % 2)


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


@pytest.fixture
def deviations(monkeypatch):
    """Of the noise, which is left out."""
    seen = []
    monkeypatch.setattr("fedsketch.distributed.private.add_noise", lambda x, size, _: (seen.append(size), x)[1])
    return seen


def losses(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def parts(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2))
    return model, torch.optim.SGD(model.parameters(), lr=0.5, **options), DataLoader(DATA, 8, shuffle=True)


def private_with(model, optimizer, loader, loss_fn=losses, **options):
    options = {"max_grad_norm": 100.0, "epochs": 2, "target_delta": 1e-5, "noise_multiplier": 2} | options
    return make_private(module=model, optimizer=optimizer, data_loader=loader, loss_fn=loss_fn, **options)


def assert_took_two_plain_steps(model, tolerance=1e-5):
    plain, optimizer, _ = parts()
    for _ in range(2):
        optimizer.zero_grad()
        losses(plain, DATA.tensors).mean().backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_accelerate_may_prepare_before_or_after(first, precision, deviations):
    accelerator, (model, optimizer, loader) = accelerate.Accelerator(cpu=True, mixed_precision=precision), parts()
    if precision != "no":  # as it has on a GPU, under fp16
        accelerator.scaler = torch.amp.GradScaler("cpu")
    if first:
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    private = private_with(model, optimizer, loader)
    model, optimizer, loader = accelerator.prepare(model, optimizer, private.data_loader)
    for _ in range(2):
        for batch in loader:
            private.backward(batch)
            optimizer.step()
            optimizer.zero_grad()
    assert private.steps == 2 and deviations == [200, 200]
    assert_took_two_plain_steps(model, 1e-5 if precision == "no" else 0.02)
    with pytest.raises(FedsketchError, match="private already"):
        private_with(model, optimizer, parts()[2])


@pytest.mark.parametrize(("split", "rate"), [(False, 0.5), (True, 0.25)])
def test_a_loader_that_was_prepared_for_two_processes_is_sampled_at_their_joint_rate(split, rate):
    options = {"num_processes": 2, "process_index": 1, "split_batches": split, "use_seedable_sampler": True}
    accelerate.PartialState(cpu=True)
    loader = accelerate.data_loader.prepare_data_loader(DataLoader(DATA, 2, shuffle=True), **options)
    private = private_with(*parts()[:2], loader)
    assert private.data_loader.rate == rate and len(private.data_loader) == len(loader)


def test_a_prepared_loader_does_not_hide_its_sampler():
    loader = DataLoader(DATA, 2, sampler=WeightedRandomSampler([1.0] * 8, 8))
    with pytest.raises(FedsketchError, match="WeightedRandomSampler"):
        private_with(*parts()[:2], accelerate.Accelerator(cpu=True).prepare(loader))


@pytest.mark.parametrize("how", ["plain", "unscaled", "fused", "only in the step"])
def test_a_scaler_changes_neither_the_gradient_nor_what_is_clipped(how, deviations):
    scaler, scale, (model, optimizer, loader) = (
        torch.amp.GradScaler("cpu"),
        torch.amp.GradScaler.scale,
        parts(fused=how == "fused"),
    )
    private = private_with(model, optimizer, loader, losses if "step" in how else lambda *x: scaler.scale(losses(*x)))
    for _ in range(2):
        for batch in private.data_loader:
            with torch.autocast("cpu", torch.float16):
                private.backward(batch)
            if how == "unscaled":
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    assert_took_two_plain_steps(model, 3e-3)
    assert torch.amp.GradScaler.scale is scale


def test_a_tokenizers_batches_keep_their_type_in_the_loop_and_in_the_loss():
    def loss_fn(model, batch):
        return F.cross_entropy(model(batch.x), batch.y, reduction="none")

    rows = [{"x": x, "y": y} for x, y in DATA] * 5
    loader = DataLoader(rows, 1, collate_fn=lambda some: hf.BatchEncoding(default_collate(some)))
    model, optimizer, _ = parts()
    private, sizes = private_with(model, optimizer, loader, loss_fn), set()
    for batch in private.data_loader:
        sizes.add(len(batch.x))
        private.backward(batch.to("cpu"))
        optimizer.step()
    assert {0, 1} <= sizes  # but for a chance of 2e-8


def test_layers_may_thaw_and_freeze_while_the_noise_follows_the_bound_and_epsilon_counts_on(deviations):
    model, optimizer, loader = parts()
    model[0].requires_grad_(False)
    private, moved = private_with(model, optimizer, loader, epochs=3, max_grad_norm={"": 3.0, "0": 4.0}), []
    for following in ((True, True), (True, False), (True, True)):
        before = [layer.weight.clone() for layer in model]
        for batch in private.data_loader:
            private.backward(batch)
            optimizer.step()
        moved.append([not torch.equal(layer.weight, old) for layer, old in zip(model, before, strict=True)])
        for layer, trains in zip(model, following, strict=True):
            layer.requires_grad_(trains)
    assert moved == [[False, True], [True, True], [True, False]] and deviations == [6, 10, 8]
    assert private.epsilon() == accounting.epsilon(2.0, 1.0, 3, 1e-5)


ROWS = [{"input_ids": [3 + i % 5] * (6 + i % 2), "label": i % 2, "text": "raw"} for i in range(12)]


def collate(rows):
    ids = nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return hf.BatchEncoding(
        {"input_ids": ids, "attention_mask": ids > 0, "labels": torch.tensor([x["label"] for x in rows])}
    )


def trainer_for(out, kind=PrivateTrainer, options=None, **arguments):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = hf.BertConfig(vocab_size=9, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    defaults = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    args = hf.TrainingArguments(out, use_cpu=True, report_to=[], disable_tqdm=True, **defaults | arguments)
    privacy = {} if kind is hf.Trainer else {"target_delta": 1e-5, "noise_multiplier": 2}
    return kind(hf.BertForSequenceClassification(config), args, collate, ROWS, **privacy | (options or {}))


def test_without_noise_or_clipping_the_trainer_takes_the_plain_ones_steps(tmp_path, deviations):
    arguments = {"optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 1e3, "save_strategy": "no"}
    ours = trainer_for(tmp_path, per_device_train_batch_size=6, **arguments)
    theirs = trainer_for(
        tmp_path, hf.Trainer, per_device_train_batch_size=12, gradient_accumulation_steps=1, **arguments
    )
    ours.train(), theirs.train()
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict())
    assert deviations == [2e3, 2e3]


def test_the_trainer_logs_epsilon_in_place_of_what_no_noise_covers_and_resumes_its_count(tmp_path):
    options, arguments = {"eval_dataset": ROWS[:4]}, {"logging_steps": 2, "save_steps": 4, "eval_strategy": "epoch"}
    result = trainer_for(tmp_path, options=options, **arguments).train()
    assert result.global_step == 6 and math.isnan(result.training_loss) and "train_loss" not in result.metrics
    state = json.loads((tmp_path / "checkpoint-4/trainer_state.json").read_text())
    assert state["total_flos"] == 0 and not any({"loss", "grad_norm"} & set(x) for x in state["log_history"])
    resumed = trainer_for(tmp_path, options=options, **arguments)
    resumed.train(str(tmp_path / "checkpoint-4"))
    history = resumed.state.log_history
    assert all(x["epsilon"] == accounting.epsilon(2.0, 4 / 12, x["step"], 1e-5) for x in history)
    assert [x["step"] for x in history if "eval_loss" in x] == [3, 6] and history[-1]["epoch"] == 2
    with pytest.raises(FedsketchError, match="all 6 planned steps"):
        resumed.train()
    (tmp_path / "checkpoint-4/optimizer.pt").unlink()
    with pytest.raises(FedsketchError, match="no count"):
        trainer_for(tmp_path).train(str(tmp_path / "checkpoint-4"))


def test_the_trainers_trial_of_the_loss_leaves_no_example_in_the_model(tmp_path):
    def initialise(layer, inputs):
        if not hasattr(layer, "is_initialised"):
            layer.is_initialised = True
            layer.bias.data.copy_(inputs[0][0, :2])

    trainer = trainer_for(tmp_path, per_device_train_batch_size=6, save_strategy="no")
    trainer.model.classifier.register_forward_pre_hook(initialise)
    with pytest.raises(FedsketchError, match="by the examples"):
        trainer.train()
    assert not trainer.model.classifier.bias.any()


def test_what_compute_loss_logs_of_private_examples_is_left_out(tmp_path):
    class Telling(PrivateTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            self.log({"positives": inputs["labels"].sum().item()})
            return super().compute_loss(model, inputs, **kwargs)

    trainer = trainer_for(tmp_path, Telling, per_device_train_batch_size=6, save_strategy="no", logging_steps=1)
    trainer.train()
    assert ["positives" in entry for entry in trainer.state.log_history] == [False] * 3


def ranked(outputs, labels, num_items_in_batch):
    return (outputs.logits[:, 0].logcumsumexp(0) - outputs.logits[:, 0]).mean()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"auto_find_batch_size": True}, "sample rate"),
        ({"include_num_input_tokens_seen": "all"}, "no noise covers"),
        ({"max_grad_norm": 0}, "positive"),
        ({"options": {"eval_dataset": ROWS}}, "must be public"),
        ({"options": {"compute_loss_func": ranked}, "per_device_train_batch_size": 6}, "compares examples"),
        ({"options": {"target_epsilon": 1}}, "either"),
    ],
)
def test_the_trainer_refuses_what_it_cannot_account(arguments, words, tmp_path):
    with pytest.raises(FedsketchError, match=words):
        trainer_for(tmp_path, **arguments).train()
