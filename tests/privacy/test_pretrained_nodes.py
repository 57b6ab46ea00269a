"""What a server, a model's files or one row can make a node do with a pretrained model."""

import json
import shutil
import types

import pytest

from fedsketch import FedsketchError
from fedsketch.config.nodes import local_settings
from fedsketch.config.sites import SiteFolder
from fedsketch.settings import parse
from fedsketch.tasks import limits
from fedsketch.tasks.pretrained import causal
from fedsketch.tasks.pretrained.backbones import ForTexts
from tests import tiny_models
from tests.engines.sites.cheating import Cheat, refusal_in
from tests.tiny_models import hf

TEXTS = {"task": "csv", "model": "some/model", "text-column": "a", "prompt-column": "q", "context": 16}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_models.language_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def site(tmp_path, monkeypatch, llama):
    """Two sites of 60 rows. The first accepts the language model."""
    cheat = Cheat(tmp_path, monkeypatch, sites=2)
    cheat.set_policy(0, models=[llama])
    return cheat


def documents(site, llama, context):
    job = {"label": None, "classes": None, "text_column": "ill", "examples": 120, "rounds": 1}
    return site.plan(**job, model=llama, context=context).start()


def test_a_flower_node_accepts_the_texts_that_its_config_names():
    client = pytest.importorskip("fedsketch.engines.flower.client")
    context = types.SimpleNamespace(node_config={"partition-id": 0, "num-partitions": 1, **TEXTS})
    assert local_settings(parse(TEXTS), client._operators_choices(context, client._OWN)[2]).text_column == "a"


def test_a_server_cannot_choose_how_much_memory_each_of_a_nodes_rows_takes():
    assert local_settings(parse(TEXTS), parse(TEXTS)).context == 16
    with pytest.raises(FedsketchError, match="asks for context 32"):
        local_settings(parse(TEXTS, {"context": 32}), parse(TEXTS))


def test_a_site_bounds_the_context_and_has_room_for_it_before_any_run(site, llama, monkeypatch):
    site.set_policy(0, context=16)
    assert "at most 16 tokens" in refusal_in(site.tell(0, documents(site, llama, 17)))
    assert refusal_in(site.tell(0, documents(site, llama, 16))) is None
    monkeypatch.setattr(limits, "most_bytes", lambda: 60 * 16 * 2 * 8)
    assert "60 rows" in SiteFolder.open(site.folder(0)).check_data()
    site.set_policy(0, context=17)
    with pytest.raises(FedsketchError, match="lower context"):
        SiteFolder.open(site.folder(0)).check_data()


def test_a_proposal_says_what_one_example_is(site, llama):
    assert refusal_in(site.tell(0, documents(site, llama, 16))) is None
    assert "Example   a document, which is one row" in site.proposals[0]


def test_a_language_models_config_cannot_name_a_kernel_to_fetch(tmp_path, llama, monkeypatch):
    fetched, usual = [], causal.model(llama, None).config._attn_implementation
    monkeypatch.setattr("transformers.modeling_utils.lazy_import_flash_attention", lambda x, **_: fetched.append(x))
    config = shutil.copytree(llama, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attn_implementation": "someone/kernel"}))
    loaded = causal.model(str(config.parent), None)
    assert not fetched and loaded.config._attn_implementation == usual


def test_a_token_that_the_encoder_lacks_never_reaches_it(tmp_path):
    """On a GPU the failed lookup would take all later rows with it."""
    name = tiny_models.text_encoder(tmp_path)
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.add_tokens(["hail"])
    tokenizer.save_pretrained(name)
    backbone = ForTexts(name, None, None, padded=False)
    assert backbone.inputs("the ice")[0].shape == (1, 4)
    with pytest.raises(FedsketchError, match="no embedding"):
        backbone.inputs("the hail")
