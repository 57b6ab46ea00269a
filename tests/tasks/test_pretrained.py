"""Classifiers on pretrained models: from files to a run, its predictions, and what Hugging Face loads."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from PIL import Image

import fedsketch
from fedsketch import FedsketchError
from fedsketch.cli import main
from fedsketch.clipping.model import trainable
from fedsketch.commands.evaluate import evaluate
from fedsketch.config.sites import SiteFolder
from fedsketch.methods.mask import whole_names
from fedsketch.reports.folder import save_pretrained
from fedsketch.settings import parse, read_file
from fedsketch.tasks import load_task
from fedsketch.tasks.pretrained.encoders import TextEncoder
from tests import tiny_models
from tests.config.test_defaults import resolved
from tests.tiny_models import hf

pytestmark = pytest.mark.filterwarnings("error:.*pass of its own")
TEXTS = ["the ice", "sun fire the sand sun", "", "unheard of", "rain " * 40]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_models.text_encoder(tmp_path_factory.mktemp("bert"), pooling="mean_tokens")


@pytest.fixture
def table(tmp_path, bert):
    for seed, name in enumerate(["sites/a.csv", "sites/b.csv", "test.csv"]):
        tiny_models.sentences(tmp_path / name, 24, seed)
    files = {"data_dir": tmp_path / "sites", "test_data": tmp_path / "test.csv"}
    return {"task": "csv", "text_column": "Text", "label": "kind", "model": bert, **files}


def flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items() if value is not None]


def run(out, settings):
    assert (
        main(["run", "--repeatable-noise", *flags({"device": "cpu", "noise_multiplier": 0.3, **settings, "out": out})])
        == 0
    )
    return json.loads((out / "summary.json").read_text())


def task_of(settings):
    return load_task(parse({name: value for name, value in settings.items() if value is not None}))


def chances(predicted, classes):
    return np.array([predicted[f"probability_{name}"] for name in classes]).T


def piped(results, classes):
    return np.array([[next(x["score"] for x in row if x["label"] == name) for name in classes] for row in results])


def shaken(task):
    """The task's model, with every trainable weight moved, so that an export must carry them all."""
    model = task.build_model().eval()
    for p in filter(lambda p: p.requires_grad, model.parameters()):
        p.data += 0.02 * torch.randn_like(p)
    return model


def test_a_head_learns_and_its_run_predicts_as_the_pipeline_does_without_the_first_model(tmp_path, table):
    out, source = tmp_path / "run", shutil.copytree(table["model"], tmp_path / "model")
    summary = run(out, table | {"model": source})
    assert summary["metrics"]["accuracy"] > 0.9 and summary["rounds"] == 10 and (out / "report.html").exists()
    assert read_file(out / "settings.toml").items() >= {"tune": "head", "context": 12}.items()
    assert evaluate(out, {})["loss"] == pytest.approx(summary["metrics"]["loss"], rel=1e-4)
    shutil.rmtree(source)
    (tmp_path / "new.jsonl").write_text("".join(json.dumps({"text": x, "id": "007"}) + "\n" for x in TEXTS))
    model = fedsketch.load(out)
    ours = model.columns(tmp_path / "new.jsonl", ["id"])
    assert list(ours["prediction"][:2]) == ["cold", "warm"] and set(ours["id"]) == {"007"}
    theirs = hf.pipeline("text-classification", out / "pretrained")(TEXTS, top_k=None, truncation=True, batch_size=3)
    np.testing.assert_allclose(piped(theirs, model.classes), chances(ours, model.classes), atol=1e-4)


@pytest.mark.parametrize(("more", "expected"), [(7, (10, 0.2)), (8, (20, 0.1))])
def test_many_classes_get_more_rounds_and_more_of_the_rows(table, more, expected):
    task = task_of(table | {"test_data": None, "classes": ",".join([*tiny_models.WORDS, *"abcdefgh"[:more]])})
    settings = resolved(task)
    assert (settings.rounds, settings.holdout) == expected


def test_a_head_moves_as_fast_over_adapters_as_over_all_weights_and_is_not_folded(table):
    paces = []
    for tune in ("lora", "full"):
        task = task_of(table | {"tune": tune})
        settings, model = resolved(task), task.build_model()
        paces.append(settings.lr * float(model.head.gain))
        assert whole_names(trainable(model), [settings.unsketched], 0) == {"head.linear.weight"}
        assert resolved(task, method="none").unsketched is resolved(task, compression=9).unsketched is None
    assert paces[0] == pytest.approx(paces[1], rel=0.01)


def test_an_export_that_fails_leaves_nothing_and_one_from_before_a_crash_is_kept_aside(tmp_path):
    with pytest.raises(ZeroDivisionError):
        save_pretrained(tmp_path, lambda path: (path / "a").write_text("half") / 0)
    assert not list(tmp_path.iterdir())
    for text in ("old", "new"):
        save_pretrained(tmp_path, lambda path, text=text: (path / "a").write_text(text))
    assert {x.name: (x / "a").read_text() for x in tmp_path.iterdir()} == {"pretrained": "new", "pretrained-2": "old"}


def test_people_are_held_out_and_scored_privately_by_a_node_that_trusts_no_server(tmp_path, table):
    tiny_models.sentences(table["data_dir"] / "a.csv", 240, 0)
    private = {"test_data": None, "classes": "cold,warm,wet", "person_column": "author", "holdout": 0.5}
    summary = run(tmp_path / "run", table | private | {"noise": "worker", "noise_multiplier": None, "epsilon": 80})
    assert summary["unit"] == "person" and summary["held_out"]["metrics"]["accuracy"] > 0.6


@pytest.mark.parametrize("pooling", [None, "cls_token", "lasttoken"])
def test_features_are_the_models_own_pooling_whatever_the_padding(tmp_path, table, pooling):
    name = tiny_models.text_encoder(tmp_path / "model", pooling=pooling)
    texts = tiny_models.sentences(table["test_data"], 6, 0)
    network, tokenizer = hf.AutoModel.from_pretrained(name).double(), hf.AutoTokenizer.from_pretrained(name)
    states = [network(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in texts]
    pooled = torch.stack([{None: x.mean(0), "cls_token": x[0], "lasttoken": x[-1]}[pooling] for x in states])
    padded = task_of(table | {"model": name, "tune": "full"})
    for features in (
        task_of(table | {"model": name}).test_data[0],
        padded.build_model().encoder(*padded.test_data[:2]),
    ):
        torch.testing.assert_close(features, F.layer_norm(pooled, [16]).float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("tune", ["head", "lora"])
def test_a_row_keeps_its_bits_and_its_id_beside_any_other_rows(table, tune):
    before = task_of(table | {"tune": tune})
    rows, ids = before.client_data(0), before.recipe.row_ids(0)
    header, *lines = (path := table["data_dir"] / "a.csv").read_text().splitlines()
    path.write_text("\n".join([header, "sea " * 99 + ",wet,x", *lines[:5]]))
    after = task_of(table | {"tune": tune})
    assert all(torch.equal(x[1:], y[:5]) for x, y in zip(after.client_data(0), rows, strict=True))
    rounded = task_of(table | {"tune": tune, "frozen_dtype": "bfloat16"})  # as another device would round otherwise
    assert torch.equal(rounded.recipe.row_ids(0)[1:], ids[:5]) and not rounded.has_fixed_rows
    assert len(ids.unique()) > 15


def test_a_text_on_which_the_model_fails_is_blank_and_changes_no_other(table, monkeypatch, caplog):
    task, forward = task_of(table), TextEncoder.forward
    whole = task.client_data(0)[0]
    monkeypatch.setattr(TextEncoder, "forward", lambda self, x, mask: forward(self, x + 99 * (x.numel() == 6), mask))
    features = task.client_data(0)[0]
    blank = ~features.any(1)
    assert 0 < blank.sum() < 12 and torch.equal(features[~blank], whole[~blank]) and "blank" in caplog.text


@pytest.mark.parametrize(("family", "pooling"), [("roberta", "cls_token"), ("distilbert", None)])
def test_a_fully_tuned_encoder_is_exported_as_the_librarys_own_classifier(tmp_path, table, family, pooling):
    task = task_of(table | {"model": tiny_models.text_encoder(tmp_path / "model", family, pooling), "tune": "full"})
    model, (tokens, mask, _) = shaken(task), task.test_data
    task.recipe.export(model, tmp_path / "out")
    stock = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(stock(tokens, mask).logits, model(tokens, mask), atol=1e-3, rtol=0)


def test_an_encoder_with_no_such_classifier_is_exported_beside_its_head(tmp_path, table):
    task = task_of(table | {"model": tiny_models.text_encoder(tmp_path / "model", "mpnet"), "tune": "full"})
    model, (tokens, mask, _) = shaken(task), task.test_data
    (out := tmp_path / "out").mkdir()
    task.recipe.export(model, out)
    states = hf.AutoModel.from_pretrained(out)(tokens[:1, : mask[0].sum()]).last_hidden_state
    logits = F.linear(F.layer_norm(states.mean(1), [16]), **safetensors.torch.load_file(out / "head.safetensors"))
    torch.testing.assert_close(logits, model(tokens, mask)[:1], atol=1e-3, rtol=0)


def test_a_lora_run_stores_no_base_model_and_its_adapter_loads_with_peft(tmp_path, table):
    from peft import PeftModel

    out = tmp_path / "run"
    summary = run(out, table | {"tune": "lora", "rounds": 6, "batch_size": 48, "method": "none"})
    assert summary["metrics"]["accuracy"] > 0.6 and not (out / "pretrained" / "model.safetensors").exists()
    stored = safetensors.torch.load_file(out / "model.safetensors")
    assert all(".lora_" in x or x.startswith("head.") for x in stored)
    assert all(x.any() for name, x in stored.items() if "lora_B" in name)
    config = hf.AutoConfig.from_pretrained(out / "pretrained" / "base")
    base = hf.AutoModelForSequenceClassification.from_pretrained(table["model"], config=config)
    tuned = PeftModel.from_pretrained(base, out / "pretrained")
    pipeline = hf.pipeline("text-classification", tuned, tokenizer=str(out / "pretrained"))
    theirs, model = pipeline(tiny_models.sentences(tmp_path / "new.csv", 4, 9), top_k=None), fedsketch.load(out)
    ours = chances(model.columns(tmp_path / "new.csv"), model.classes)
    np.testing.assert_allclose(piped(theirs, model.classes), ours, atol=1e-4)


@pytest.fixture
def album(tmp_path):
    for seed, name in enumerate(["sites/a", "sites/b", "test"]):
        tiny_models.pictures(tmp_path / name, 12, seed)
    return {"task": "images", "data_dir": tmp_path / "sites", "test_data": tmp_path / "test"}


@pytest.mark.parametrize(
    ("family", "settings"), [("dinov2", {}), ("resnet", {"tune": "full", "rounds": 8, "batch_size": 24})]
)
def test_pictures_get_the_models_own_preprocessing_and_its_batch_norm_stays_frozen(tmp_path, album, family, settings):
    out, name = tmp_path / "run", tiny_models.picture_model(tmp_path / "model", family)
    assert run(out, album | {"model": name, **settings})["metrics"]["accuracy"] > 0.9
    model = fedsketch.load(out)
    ours = model.columns(album["test_data"])
    pipeline = hf.pipeline("image-classification", out / "pretrained")
    theirs = pipeline([Image.open(album["test_data"] / file) for file in ours["file"]])
    np.testing.assert_allclose(piped(theirs, model.classes), chances(ours, model.classes), atol=1e-4)
    first, last = (safetensors.torch.load_file(f"{x}/model.safetensors") for x in (name, out / "pretrained"))
    assert all(torch.equal(last[key], x) for key, x in first.items() if "running" in key)


def test_convolutions_get_adapters_where_there_is_no_linear_layer(tmp_path, album):
    from peft import PeftModel

    name = tiny_models.picture_model(tmp_path / "model")
    task = task_of(album | {"model": name, "lora_rank": 2})
    model, pixels = shaken(task), task.test_data[0]
    assert fedsketch.Clipper(model, task.loss, 1.0)(task.test_data).norms.gt(0).all()
    task.recipe.export(model, tmp_path / "out")
    config = hf.AutoConfig.from_pretrained(tmp_path / "out" / "base")
    base = hf.AutoModelForImageClassification.from_pretrained(name, config=config, ignore_mismatched_sizes=True)
    tuned = PeftModel.from_pretrained(base, tmp_path / "out")
    torch.testing.assert_close(tuned(pixels).logits, model(pixels), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model": None}, "text-column is for a pretrained model"),
        ({"text_column": None}, "go together"),
        ({"text_column": "kind"}, "a column of their own"),
        ({"text_column": "body"}, "no header with the columns 'body'"),
        ({"test_data": None}, "needs --classes"),
        ({"label": None}, "give --label"),
        ({"context": 13}, "at most 12 tokens"),
        ({"batch_size": 8}, "every example or person"),
        ({"tune": "head", "lora_rank": 2}, "only with tune lora"),
        ({"tune": "full", "frozen_dtype": "bfloat16"}, "only with tune head or lora"),
        ({"task": "text", "label": None}, "it is for task csv"),
    ],
)
def test_a_mistake_is_named(table, settings, words):
    with pytest.raises(FedsketchError, match=words):
        task_of(table | settings)


def test_pickled_weights_own_code_and_an_unknown_pooling_are_refused(tmp_path, table):
    with pytest.raises(FedsketchError, match="pools its tokens by max_tokens"):
        task_of(table | {"model": tiny_models.text_encoder(tmp_path / "max", pooling="max_tokens")})
    folder = shutil.copytree(table["model"], tmp_path / "model")
    torch.save(safetensors.torch.load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(FedsketchError, match="safetensors"):
        task_of(table | {"model": str(folder)})
    config = json.loads((folder / "config.json").read_text())
    for file, content, words in [
        ("model.safetensors.index.json", {"weight_map": {"x": "pytorch_model.bin"}}, "in 'pytorch_model.bin'"),
        ("config.json", config | {"transformers_weights": "adapter_model.bin"}, "in 'adapter_model.bin'"),
        ("adapter_config.json", {}, "is an adapter"),
    ]:
        (folder / file).write_text(json.dumps(content))
        with pytest.raises(FedsketchError, match=words):
            task_of(table | {"model": str(folder)})
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(FedsketchError, match="custom code"):
        task_of(table | {"model": str(folder)})
    assert not (tmp_path / "ran").exists()


def test_a_site_reads_only_a_column_that_it_offers_and_drops_rows_of_other_classes(tmp_path, table):
    words = ["init", "site", tmp_path / "site", "--epsilon", 8, "--data-dir", table["data_dir"] / "a.csv"]
    assert main(list(map(str, words))) == 0
    site = SiteFolder.open(tmp_path / "site")
    site = type(site)(
        site.path, site.identity, site.policy.model_copy(update={"columns": ["Text", "kind"]}), site.ledger
    )
    own = {name: table[name] for name in ("task", "label", "model")} | {"clients": 1, "classes": "cold,warm"}
    asked, prying = (parse(own | {"text_column": name}) for name in ("Text", "author"))
    files = load_task(asked).files
    with pytest.warns(match="rows are left out"):
        assert len(site._task(0, 1, asked, files).client_data(0)[0]) == 16
    with pytest.raises(FedsketchError, match="does not offer the column 'author'"):
        site._task(0, 1, prying, load_task(prying).files)
    with pytest.raises(FedsketchError, match="loading the task"):
        site._task(0, 1, prying, files)
