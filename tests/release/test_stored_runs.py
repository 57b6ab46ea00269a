"""The release's finished runs are scored and repeated, and its stopped ones go on to the same end."""

import json
import tomllib
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.release import RECORDED, adapter, runs, toy
from tests.release.commands import attempt, output_of
from tests.release.comparing import differences, plain
from tests.release.messages import parsed, uploaders
from tests.release.transcripts import tolerance_of

# These describe the release or the machine, or are prose. They must be there, with any value.
_FREE = ("fedsketch", "seconds", "privacy_statement")


@pytest.fixture
def restored(copy_of, expected):
    """Copies a run and the data. A run names its data by absolute paths, which are made to lead to the copy."""

    def restore(run):
        copy_of(run, "files")
        for path in (Path(run, "settings.toml"), Path(run, "journal")):
            path.write_bytes(path.read_bytes().replace(expected["folder"].encode(), Path.cwd().as_posix().encode()))
        return run

    return restore


def figure_differences(today, released, tolerance):
    """Of two summaries or plans. Keys may be added, and the bound against someone who sees cohorts may tighten."""
    today, seen = (
        today | {key: released[key] for key in _FREE if key in today and key in released},
        "epsilon_if_cohorts_are_seen",
    )
    if released[seen] and released["epsilon"] < today[seen] < released[seen]:
        today[seen] = released[seen]
    return differences(today, released, tolerance, may_grow=True)


def assert_ends_as(run, released, settings):
    today, tolerance = runs.result_in(run), tolerance_of(settings)
    assert differences(today["weights"], released["weights"], tolerance) == []
    assert figure_differences(today["summary"], released["summary"], 1e-3) == []


@pytest.mark.parametrize("name", runs.FINISHED)
def test_a_finished_run_is_scored_as_before_and_left_alone(name, restored, expected):
    run = restored(f"finished/{name}")
    before = {path: path.read_bytes() for path in Path(run).iterdir()}
    assert differences(runs.scores_of(run), expected["runs"][run], may_grow=True) == []
    assert "finished" in output_of("run", out=run, resume=True)
    assert attempt("run", out=run, **runs.FINISHED[name]).status == 2
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("name", runs.FINISHED)
def test_a_stored_settings_file_repeats_its_run(name, restored):
    run = restored(f"finished/{name}")
    output_of("run", config=f"{run}/settings.toml", out="again")
    assert_ends_as("again", plain(runs.result_in(run)), runs.FINISHED[name])
    for file in Path(run).glob("*.toml"):
        today, released = (tomllib.loads(path.read_text()) for path in (Path("again", file.name), file))
        if released.get("unit") == "client":
            released.pop("examples", None)
        assert differences(today | {"format": 1}, released, may_grow=True) == []


@pytest.mark.parametrize(("name", "test_data"), [("tables", "public.csv"), ("pictures", "public")])
def test_a_stored_schema_reads_the_data_as_before(name, test_data, copy_of, expected):
    run, settings = f"finished/{name}", runs.FINISHED[name]
    copy_of(run, "files")
    scores = runs.scores_of(run, test_data=f"files/{test_data}", data_dir=settings["data_dir"], device="cpu")
    assert differences(scores, expected["runs"][run], may_grow=True) == []
    output_of("run", out="again", **settings, schema=f"{run}/schema.toml")
    assert_ends_as("again", plain(runs.result_in(run)), settings)


def test_a_stored_model_is_a_plain_state_dict(expected):
    model, task = toy.model(), toy.task()
    model.load_state_dict(load_file(RECORDED / "finished/toy/model.safetensors"))
    loss = task.loss(model, task.test_data).mean().item()
    assert loss == pytest.approx(expected["runs"]["finished/toy"]["loss"], rel=1e-4)


@pytest.mark.parametrize("name", runs.STOPPED)
def test_a_stopped_run_goes_on_to_the_releases_end(name, restored, expected):
    run = restored(f"stopped/{name}")
    output_of("run", out=run, resume=True)
    assert_ends_as(run, expected["runs"][run], runs.STOPPED[name])


@pytest.mark.parametrize("name", ["client-memories", "default-cohorts-worker", "tables-by-client"])
def test_it_does_so_under_its_first_command_and_across_another_stop(name, restored, expected):
    run = restored(f"stopped/{name}")
    settings = runs.STOPPED[name]
    output_of("run", out=run, resume=True, stop_after=runs.STOP + 1, **settings)
    output_of("run", out=run, resume=True, config=f"{run}/settings.toml")
    assert_ends_as(run, expected["runs"][run], settings)


def test_a_stopped_run_follows_its_data_to_another_folder(copy_of, expected):
    run = "stopped/tables"
    copy_of(run, "files")
    output_of("run", out=run, resume=True, data_dir="files/tables", test_data="files/public.csv")
    assert_ends_as(run, expected["runs"][run], runs.STOPPED["tables"])


def test_a_stopped_run_of_train_goes_on_from_python(copy_of, expected):
    copy_of("stopped/python")
    model = runs.train_from_python(resume=True)
    assert_ends_as("stopped/python", expected["runs"]["stopped/python"], {})
    assert differences(model.state_dict(), expected["runs"]["stopped/python"]["weights"]) == []


def test_a_run_that_lost_its_checkpoint_ends_elsewhere(restored, expected):
    """So the tests above do depend on what the checkpoints hold."""
    run = restored("stopped/client-memories")
    Path(run, "checkpoint.safetensors").unlink()
    output_of("run", out=run, resume=True)
    assert differences(runs.result_in(run)["weights"], expected["runs"][run]["weights"], 1e-2)


def test_a_run_that_named_no_cohorts_keeps_its_sampled_ones(restored, expected):
    run = restored("stopped/default-cohorts-worker")
    assert "cohorts" not in tomllib.loads(Path(run, "settings.toml").read_text())
    assert attempt("run", out=run, resume=True, cohorts="cyclic").status == 2
    with adapter.listening() as heard:
        output_of("run", out=run, resume=True)
    released = expected["runs"][run]["uploads"]
    assert uploaders(heard) == released
    assert any(round % 2 != client % 2 for round, client in released)  # which no cycle of two rounds allows


def test_a_run_that_began_with_a_ledger_goes_on_only_with_it_and_pays_for_the_rest(restored, copy_of, expected):
    run, ledger = restored("stopped/with-ledger"), "ledgers/of-a-stopped-run.ledger"
    copy_of(ledger)
    refused = attempt("run", out=run, resume=True)
    assert refused.status == 2 and "ledger" in refused.errors
    with adapter.listening() as heard:
        output_of("run", out=run, resume=True, ledger=ledger)
    saved = load_file(RECORDED / run / "checkpoint.safetensors")["replica.weights"]
    start = [tensors for header, tensors in map(parsed, heard) if header["kind"] == "start"][-1]
    assert start["replica.weights"].equal(saved)
    ((steps, *kind),) = expected["ledgers"]["of-a-stopped-run"]["releases"]
    assert steps == runs.STOP and runs.statement_of(ledger)["releases"] == [[runs.ROUNDS, *kind]]
    today, released = runs.result_in(run)["summary"], expected["runs"][run]["summary"]
    scores = {key: released[key] for key in ("metrics", "accuracy", "loss")}  # the noise is secret
    assert figure_differences(today | scores, released, 1e-3) == []


@pytest.mark.parametrize("name", runs.PLANS)
def test_a_plan_has_the_releases_keys_and_figures(name, copy_of, expected):
    copy_of("ledgers")
    # The release's `auto` gave up accuracy to shrink even a tiny message, which now has to be asked for.
    floor = {"least_bytes": 0} if name == "auto" else {}
    today = json.loads(output_of("plan", "--json", **runs.PLANS[name], **floor))
    assert figure_differences(today, expected["plans"][name], 2e-3) == []
