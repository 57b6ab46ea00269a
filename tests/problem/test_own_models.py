"""What `train` makes of Hugging Face's models, of mixed types, and of losses that compare examples."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import fedsketch
from fedsketch import Clipper, FedsketchError, Task
from fedsketch.clipping.batches import take
from fedsketch.problem.own_loss import each_example
from tests.oracle import Wired

hf = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:.*sign of learning")

SIZES = {"vocab_size": 12, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
QUICK = {"rounds": 2, "noise_multiplier": 2, "quiet": True}


def causal():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES))


def tokens(length=12):  # as many as there are words, so that no shape tells which axis holds the classes
    return torch.randint(3, 12, (5, length))


def padded(labels):
    return labels.masked_fill(torch.arange(labels.shape[1]) > torch.arange(2, 7)[:, None], -100)


def bert(kind, **config):
    return lambda: kind(hf.BertConfig(**SIZES, **config))


def t5():
    config = hf.T5Config(vocab_size=12, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0)
    return hf.T5ForConditionalGeneration(config)


KINDS = {
    "causal": (causal, padded, nn.CrossEntropyLoss()),
    "encoder-decoder": (t5, lambda _: padded(tokens(7)), nn.CrossEntropyLoss()),
    "masked": (bert(hf.BertForMaskedLM), padded, F.cross_entropy),
    "classes": (bert(hf.BertForSequenceClassification), lambda x: x[:, 0] % 2, nn.CrossEntropyLoss()),
    "regression": (bert(hf.BertForSequenceClassification, num_labels=1), lambda x: x[:, 0] / 9, nn.MSELoss()),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("own", [False, True])
def test_an_examples_loss_is_the_one_that_the_model_gives_it_alone(kind, own, recwarn):
    (build, labels_of, loss_fn), x = KINDS[kind], tokens()
    model, labels = build().eval(), labels_of(x)
    rows = [hf.BatchEncoding({"text": "raw", "input_ids": a, "labels": b}) for a, b in zip(x, labels, strict=True)]
    task = Task.from_datasets(model, [rows], None if own else loss_fn)
    alone = torch.stack([model(input_ids=x[[i]], labels=labels[[i]]).loss for i in range(5)])
    torch.testing.assert_close(task.loss(model, task.client_data(0)), alone)
    torch.testing.assert_close(task.score(model, task.client_data(0))["loss"], alone)
    if own and kind in ("causal", "classes"):
        norms = Clipper(model, task.loss, 1.0)(task.client_data(0)).norms
        first = torch.autograd.grad(alone[0], list(model.parameters()))
        torch.testing.assert_close(norms[0], torch.cat([x.flatten() for x in first]).norm(), rtol=1e-3, atol=0)
        assert not [warning for warning in recwarn if "pass of its own" in str(warning.message)]


def test_targets_are_shifted_once():
    model, x = causal(), tokens()
    expected = torch.stack([model(row, labels=row).loss for row in x.split(1)])
    alone = [
        {"input_ids": row, "attention_mask": torch.ones_like(row)} for row in x.split(1)
    ]  # as a tokenizer gives it
    for data in (TensorDataset(x, x), TensorDataset(x[:, :-1], x[:, 1:]), alone):
        task = Task.from_datasets(model, [data], nn.CrossEntropyLoss())
        torch.testing.assert_close(task.loss(model, task.client_data(0)), expected)
    with pytest.raises(FedsketchError, match=r"transpose.*shift"):
        task.loss(lambda x: model(x).logits, (x[:, :5], x[:, :5]))


def plain(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def packed(x, targets):
    return nn.utils.rnn.pack_padded_sequence(x, (targets > 0).sum(1), batch_first=True).data


MEANS = {
    "by hand": lambda x, t: x.square().mean(),
    "picked rows": lambda x, t: F.cross_entropy(x[t > 0], t[t > 0].view(-1)),
    "joined rows": lambda x, t: F.cross_entropy(x[t > 0], torch.cat([row[row > 0] for row in t])),
    "packed rows": lambda x, t: F.cross_entropy(packed(x, t), packed(t, t)),
    "time first": lambda x, t: plain(x.transpose(0, 1), t.T),
    "with a mean over tokens": lambda x, t: plain(x, t) + x[t > 0].square().mean(),
    "with one added in place": lambda x, t: plain(x, t).add_(x[t > 0].square().mean()),
    "over a count": lambda x, t: plain(x, t) / (t > 0).sum(),
    "read into Python": lambda x, t: plain(x, t) / plain(x, t).item(),
}


@pytest.mark.parametrize("loss", MEANS)
def test_a_mean_that_cannot_be_split_is_taken_for_each_example_alone(loss):
    def mean(batch):
        return MEANS[loss](*batch)

    batch = torch.randn(2, 3, 4), torch.tensor([[1, 2, 3], [0, 0, 1]])  # four are picked, but not two of each
    torch.testing.assert_close(each_example(mean, batch), torch.stack([mean(take(batch, [i])) for i in range(2)]))


def test_a_weighted_sum_of_torchs_losses_takes_one_pass():
    def mean(batch):
        passes.append(len(batch[0]))
        return (plain(*batch) + 0.5 * F.mse_loss(batch[0][..., 0], batch[1].float())) / 2

    passes, batch = [], (torch.randn(2, 3, 4), torch.randint(4, (2, 3)))
    torch.testing.assert_close(each_example(mean, batch), torch.stack([mean(take(batch, [i])) for i in range(2)]))
    assert passes == [2, 1, 1]


def test_train_takes_a_causal_model_and_a_data_set_as_they_come(tmp_path):
    datasets, model = pytest.importorskip("datasets"), causal()
    data = datasets.Dataset.from_dict({"text": ["3 4 5 6"] * 8, "input_ids": [[3, 4, 5, 6]] * 8})
    summary = fedsketch.train(
        model, [data], test_dataset=data, rounds=8, lr=0.3, privacy=False, quiet=True, out=tmp_path
    )
    x = torch.tensor([[3, 4, 5, 6]])
    assert summary["loss"] == pytest.approx(model(x, labels=x).loss.item(), abs=1e-4) and summary["loss"] < 2
    with pytest.raises(FedsketchError, match="needs a loss_fn"):
        fedsketch.train(nn.Linear(4, 2), [data])


@pytest.mark.parametrize(
    "settings", [{}, {"method": "fedavg", "local_steps": 2}, {"unit": "client"}, {"noise": "worker"}], ids=str
)
def test_each_parameter_keeps_its_type_and_trains(settings, tmp_path):
    model = Wired(lambda m, x: m.b(m.a(x.bfloat16()).float()), a=nn.Linear(4, 4).bfloat16(), b=nn.Linear(4, 1))
    before, data = model.a.weight.clone(), TensorDataset(torch.randn(20, 4), torch.randn(20, 1))
    summary = fedsketch.train(model, [data, data], nn.MSELoss(), test_dataset=data, out=tmp_path, **QUICK, **settings)
    assert model.a.weight.dtype == torch.bfloat16 and not torch.equal(model.a.weight, before)
    assert summary["loss"] == pytest.approx(F.mse_loss(model(data.tensors[0]), data.tensors[1]).item(), rel=1e-3)


def cox(outputs, targets):
    order = targets[:, 0].argsort(descending=True)
    risk, has_event = outputs[order, 0], targets[order, 1] == 1
    return (risk.logcumsumexp(0) - risk)[has_event].mean()


def in_batch_negatives(outputs, targets):
    return F.cross_entropy(outputs @ targets.T, torch.arange(len(outputs)))


def dice(outputs, targets):
    return 1 - 2 * (outputs.sigmoid() * targets).sum() / (outputs.sigmoid() + targets).sum()


def train_with(loss_fn, out, **options):
    data = TensorDataset(torch.randn(9, 4), torch.rand(9, 2).round())
    return fedsketch.train(nn.Linear(4, 2), [data], loss_fn, out=out, **QUICK, **options)


@pytest.mark.parametrize(
    "loss_fn",
    [
        cox,
        in_batch_negatives,
        lambda o, t: F.mse_loss(o, t) + 0.3 * in_batch_negatives(o, o),
        lambda o, t: -torch.corrcoef(torch.stack([o[:, 0], t[:, 0]]))[0, 1],
        lambda o, t: F.relu(1 - (o[:, :1] - o[:, 0]) * (t[:, :1] - t[:, 0]).sign()).mean(),
    ],
)
@pytest.mark.filterwarnings("ignore:cov")
def test_a_loss_that_compares_examples_is_refused_with_no_test_set_before_anything_is_spent(loss_fn, tmp_path):
    with pytest.raises(FedsketchError, match="compares examples"):
        train_with(loss_fn, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("loss_fn", "pools"),
    [
        (
            lambda o, t: ((1 - o.sigmoid()) ** 2 * F.binary_cross_entropy_with_logits(o, t, reduction="none")).sum(),
            False,
        ),
        (lambda o, t: F.mse_loss(o + torch.randn_like(o), t), False),
        (lambda o, t: F.cross_entropy(o, t.argmax(1), torch.tensor([1.0, 9.0])), False),
        (lambda o, t: F.mse_loss(o, t).sqrt(), True),
        (dice, True),
    ],
)
def test_a_loss_that_means_something_for_one_example_is_taken(loss_fn, pools, tmp_path, recwarn):
    assert train_with(loss_fn, tmp_path)["updates"] == 2
    assert any("not a mean or a sum" in str(warning.message) for warning in recwarn) == pools


@pytest.mark.parametrize("unit", ["example", "client"])
def test_a_failure_on_the_test_set_is_named_and_keeps_its_cause(unit, tmp_path):
    with pytest.raises(FedsketchError, match=r"fails on the test set.*\(5,\).*shapes") as raised:
        train_with(nn.MSELoss(), tmp_path, unit=unit, test_dataset=TensorDataset(torch.zeros(3, 5), torch.zeros(3, 2)))
    assert isinstance(raised.value.__cause__, RuntimeError)


def test_a_column_of_text_is_named(tmp_path):
    rows = [{"x": torch.zeros(4), "text": "words", "label": 0}] * 3
    with pytest.raises(FedsketchError, match="column 'text'"):
        fedsketch.train(nn.Linear(4, 2), [rows], nn.CrossEntropyLoss(), out=tmp_path, **QUICK)
