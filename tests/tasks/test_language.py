"""Tasks shakespeare and text, with character models and a tiny pretrained one."""

import hashlib
import os

import pytest
import torch
import torch.nn.functional as F

import fedsketch
from fedsketch import Clipper, FedsketchError
from fedsketch.tasks import shakespeare

pytestmark = pytest.mark.filterwarnings("error:.*pass of its own")
LINE = "to be or not to be that is the question\n"
HELD_OUT = next(name for name in (f"lord {i}" for i in range(99)) if shakespeare.is_held_out(name))


@pytest.fixture
def play(tmp_path):
    speeches = [
        ("ROMEO", LINE),
        ("Juliet", "ay me\n"),
        (HELD_OUT, LINE.upper() * 2),
        ("Romeo", LINE),
        ("Paris", "no\n"),
    ]
    (tmp_path / "input.txt").write_text("\n".join(f"{name}:\n{words}" for name, words in speeches), newline="\r\n")
    return tmp_path


def text_of(windows):
    tokens = torch.cat([windows[0][:, :1], windows[1]], 1)
    return bytes(tokens[tokens >= 0].tolist()).decode()


def test_each_role_is_a_client_and_the_test_roles_are_held_out(play):
    task = fedsketch.load_task("shakespeare", data_dir=play)
    said = {task.client_name(client): text_of(task.client_data(client)) for client in range(task.clients)}
    assert said == {"juliet": "ay me\n", "paris": "no\n", "romeo": LINE * 2}
    assert (task.train_size, text_of(task.test_data)) == (6, (LINE.upper() * 2)[:64])
    fixed = fedsketch.load_task("shakespeare", data_dir=play, windows="fixed")  # these run on into the next speech
    assert (fixed.train_size, text_of(fixed.test_data)) == (5, text_of(task.test_data))
    fewer = fedsketch.load_task("shakespeare", data_dir=play, clients=2)
    assert [text_of(fewer.client_data(client)) for client in (0, 1)] == ["ay me\n" + LINE * 2, "no\n"]
    assert fewer.client_name(0) == fewer.client_name(1)


@pytest.mark.parametrize("model", ["cnn", "lstm"])
def test_a_character_model_sees_no_later_character_and_learns_on_the_fast_path(play, model):
    task = fedsketch.load_task("shakespeare", data_dir=play, model=model)
    network, batch = task.build_model(), task.client_data(2)
    clipper = Clipper(network, task.loss, 1.0)
    for _ in range(12):
        for name, gradient in clipper(batch).grads().items():
            network.get_parameter(name).data -= 0.3 * gradient
    assert task.score(network, batch)["loss"].mean() < 3.5
    torch.testing.assert_close(network(batch[0])[:, :9], network(batch[0][:, :9]))


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    hf, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    folder, letters = tmp_path_factory.mktemp("gpt2"), sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    hf.GPT2Tokenizer(vocab={x: i for i, x in enumerate([*letters, "<|endoftext|>"])}, merges=[]).save_pretrained(folder)
    config = hf.GPT2Config(
        vocab_size=257, n_positions=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    hf.GPT2LMHeadModel(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def texts(tmp_path):
    for name, text in {
        "data/a.txt": LINE,
        "data/b/1.txt": "\ufeffe\u0301\r\n",
        "data/b/2.md": "hi",
        "t.txt": LINE * 20,
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    return {"data_dir": tmp_path / "data", "test_data": tmp_path / "t.txt"}


def test_a_file_or_a_folder_of_text_is_a_client(texts):
    task = fedsketch.load_task("text", **texts)
    said = {task.client_name(client): text_of(task.client_data(client)) for client in range(task.clients)}
    assert (said, task.train_size) == ({"a": LINE, "b": "é\nhi"}, 4)


@pytest.mark.parametrize("rank", [None, 2])
def test_a_pretrained_model_trains_on_the_fast_path_in_full_or_by_adapters(gpt2, texts, rank):
    if rank:
        pytest.importorskip("peft")
    task = fedsketch.load_task("text", model=gpt2, lora_rank=rank, **texts)
    network, (tokens, targets) = task.build_model(), task.client_data(0)
    result = Clipper(network, task.loss, 1.0, compression=2)((tokens, targets))
    assert result.norms.gt(0).all() and {"lora" in name for name in result.grads()} == {bool(rank)}
    unpadded = F.cross_entropy(network(tokens[1:, :7]).logits[0], targets[1, :7])
    torch.testing.assert_close(task.loss(network, (tokens, targets))[1], unpadded)
    scores = task.score(network, task.test_data)["log_perplexity"]
    torch.testing.assert_close(scores, task.loss(network, task.test_data))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"clients": 4}, "3 roles"),
        ({"lora_rank": 4}, "for a pretrained model"),
        ({"model": "distilgpt2"}, "with a / in it"),
        ({"model": "./absent"}, "does not exist"),
        ({"data_dir": __file__}, "is not a play"),
    ],
)
def test_a_mistake_is_named(play, settings, words):
    with pytest.raises(FedsketchError, match=words):
        fedsketch.load_task("shakespeare", **{"data_dir": play, **settings})


@pytest.mark.skipif("FEDSKETCH_SHAKESPEARE" not in os.environ, reason="set FEDSKETCH_SHAKESPEARE to input.txt")
def test_the_real_play_has_the_checksum_of_the_download():
    path = os.environ["FEDSKETCH_SHAKESPEARE"]
    with open(path, "rb") as file:  # noqa: PTH123
        assert hashlib.file_digest(file, "sha256").hexdigest() == shakespeare.SHA256
    assert 250 < fedsketch.load_task("shakespeare", data_dir=path).clients < 300
