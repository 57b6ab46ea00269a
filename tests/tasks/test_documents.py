"""A causal model on documents, or on prompts and replies, and the JSON Lines that hold them."""

import json

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import fedsketch
from fedsketch import FedsketchError
from fedsketch.commands.evaluate import evaluate
from fedsketch.tasks.tables import raw
from tests import tiny_models
from tests.tasks.test_pretrained import run, task_of
from tests.tiny_models import hf

pytestmark = pytest.mark.filterwarnings("error:.*pass of its own")
END = "<|endoftext|>"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_models.language_model(tmp_path_factory.mktemp("llama"))


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def chats(tmp_path, llama):
    for name in ("sites/a", "sites/b", "test"):
        write(tmp_path / f"{name}.jsonl", [{"q": f"{name[-1]}{i}?", "a": "yes yes", "by": i // 2} for i in range(6)])
    files = {"data_dir": tmp_path / "sites", "test_data": tmp_path / "test.jsonl"}
    return {"task": "csv", "text_column": "a", "model": llama, "context": 16, **files}


def read_back(settings, rows):
    """What the model is given, and what it must predict, for each row."""
    write(settings["test_data"], rows)
    tokenizer, (tokens, targets) = hf.AutoTokenizer.from_pretrained(settings["model"]), task_of(settings).test_data
    counted = targets[:, :-1] >= 0
    assert tokens.shape == (len(rows), 16) and torch.equal(tokens[:, 1:][counted], targets[:, :-1][counted])
    return [
        (tokenizer.decode(x).rstrip(END), tokenizer.decode(y[y >= 0])) for x, y in zip(tokens, targets, strict=True)
    ]


@pytest.mark.filterwarnings("ignore:texts are cut")
def test_a_document_is_one_example_and_a_long_one_is_cut(chats):
    with pytest.warns(match="cut to fit 16 tokens"):
        found = read_back(chats, [{"a": "ab", "n": 1}, {"a": None, "n": 2}, {"a": "0123456789" * 3, "n": 3}])
    assert found == [(f"{END}ab", f"ab{END}"), ("", END), (f"{END}012345678901234", "0123456789012345")]
    assert (task_of(chats).train_size, task_of(chats | {"person_column": "by"}).train_size) == (12, 6)


@pytest.mark.filterwarnings("ignore:texts are cut")
def test_only_a_reply_is_predicted_and_its_prompt_is_in_the_chat_template(tmp_path, chats):
    rows = [{"q": "Q", "a": "AB"}, {"q": "0123456789" * 2, "a": "AB"}, {"q": "0123456789", "a": "X" * 20}]
    plain = [("Q\nAB", f"AB{END}"), ("7890123456789\nAB", f"AB{END}"), ("3456789\n" + "X" * 8, "X" * 9)]
    assert read_back(chats | {"prompt_column": "q"}, rows) == plain
    chat = tiny_models.language_model(tmp_path / "chat", "[{{ messages[0].content }}]{{ '=' * add_generation_prompt }}")
    assert read_back(chats | {"prompt_column": "q", "model": chat}, rows[:1]) == [("[Q]=AB", f"AB{END}")]


@pytest.mark.parametrize(
    "settings", [{"tune": "full"}, {"tune": "lora", "frozen_dtype": "bfloat16", "person_column": "by"}]
)
def test_a_run_learns_and_the_library_loads_what_it_has_learned(tmp_path, chats, settings):
    from peft import PeftModel

    chats, out = chats | {"prompt_column": "q"} | settings, tmp_path / "run"
    task, steps = task_of(chats), {"rounds": 4, "batch_size": 6, "lr": 3, "method": "none"}
    before, loss = task.loss(task.build_model(), task.test_data).mean(), run(out, chats | steps)["metrics"]["loss"]
    assert loss < before - 0.01 and evaluate(out, {})["loss"] == pytest.approx(loss, abs=1e-4)
    pipeline = hf.pipeline("text-generation", str(out / "pretrained"))
    assert pipeline("a1?\n", max_new_tokens=2)[0]["generated_text"].startswith("a1?\n")
    models, is_lora = [pipeline.model], settings["tune"] == "lora"
    if is_lora:
        models += [
            PeftModel.from_pretrained(hf.AutoModelForCausalLM.from_pretrained(chats["model"]), out / "pretrained")
        ]
        assert {p.dtype for p in task.build_model().parameters() if not p.requires_grad} == {torch.bfloat16}
    stored = safetensors.torch.load_file(out / "model.safetensors")
    assert all(".lora_" in name for name in stored) == is_lora != (out / "pretrained" / "model.safetensors").exists()
    for model in models:
        tokens, targets = task.test_data
        assert F.cross_entropy(model(tokens).logits.mT, targets).item() == pytest.approx(loss, abs=2e-3)
    with pytest.raises(FedsketchError, match="holds a language model"):
        fedsketch.load(out)
    if is_lora:  # release 0.1.0 stored the frozen weights too
        whole = {name: x.clone() for name, x in task.build_model().state_dict().items()}
        safetensors.torch.save_file(whole | stored, out / "model.safetensors")
        assert evaluate(out, {})["loss"] == pytest.approx(loss, abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"tune": "head"}, "no new head"),
        ({"frozen_dtype": "bfloat16"}, "only with --tune lora"),
        ({"context": 33}, "32"),
    ],
)
def test_a_mistake_is_named(chats, settings, words):
    with pytest.raises(FedsketchError, match=words):
        task_of(chats | settings)


def test_json_lines_read_as_the_same_table_in_csv_does(tmp_path):
    lines = (
        '\ufeff{"n": 1.50, "t": "a\\nb\u2028"}\r\n\r\n{"t": null, "n": 12345678901234567891}\r\n{"n": "7", "t": true}'
    )
    (tmp_path / "t.jsonl").write_bytes(lines.encode())
    (tmp_path / "t.csv").write_text('n,t\n1.5,"a\nb"\n12345678901234567891,\n7,true\n')
    ours, theirs = (raw.read(raw.read_sheet(tmp_path / x, ["n", "t"]), ["n", "t"]) for x in ("t.jsonl", "t.csv"))
    assert len(ours.hashes) == 3 and torch.equal(ours.hashes, theirs.hashes)


@pytest.mark.parametrize(
    ("line", "words"),
    [("{'t': 1}", "not JSON"), ("[1]", "one object"), ('{"t": 1, "u": 2}', "only some lines have 'u'")],
)
def test_a_bad_line_is_named(tmp_path, line, words):
    (tmp_path / "t.jsonl").write_text(f'{{"t": "fine"}}\n{line}\n')
    with pytest.raises(FedsketchError, match=f"line 2: .*{words}"):
        raw.read_sheet(tmp_path / "t.jsonl", ["t"])
