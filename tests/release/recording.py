"""What record.py has a release write, into the working directory."""

import contextlib
import json
import pickle
import shutil
import tempfile
from pathlib import Path

import torch

from tests.release import adapter, programs, runs, surface, toy, transcripts
from tests.release.commands import output_of
from tests.release.comparing import save
from tests.release.messages import parsed, uploaders

_SEEDS = range(1, 60)


def record_all():
    toy.write_files(Path("files"))
    expected = {"folder": str(Path.cwd()), "runs": _runs(), "ledgers": _ledgers(), "objects": _objects()}
    expected["plans"] = {name: json.loads(output_of("plan", "--json", **x)) for name, x in runs.PLANS.items()}
    with _in_a_copy():
        expected["programs"] = {name: program() for name, program in programs.PROGRAMS.items()}
    _messages()
    save(Path("expected.json.xz"), expected)
    save(Path("transcripts.json.xz"), {name: _transcript(name) for name in transcripts.CASES})
    names = {"signatures": surface.signatures(), "flags": surface.flags(), "run-config": surface.run_config()}
    save(Path("surface.json"), names)


@contextlib.contextmanager
def _in_a_copy():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(shutil.copytree(".", Path(folder, "copy"))):
        yield


def _runs():
    """Returns what the release itself makes of each folder: a finished run's scores, and a stopped one's end."""
    expected = {}
    for name, settings in runs.FINISHED.items():
        output_of("run", out=f"finished/{name}", **settings)
        expected[f"finished/{name}"] = runs.scores_of(f"finished/{name}")
    for name, settings in runs.STOPPED.items():
        output_of("run", out=f"stopped/{name}", stop_after=runs.STOP, **settings)
    # A crash in the next round leaves the newer journal beside the older checkpoint.
    checkpoint = Path("stopped/lost-round/checkpoint.safetensors")
    older = checkpoint.read_bytes()
    output_of("run", out=checkpoint.parent, resume=True, stop_after=runs.STOP + 1)
    checkpoint.write_bytes(older)
    output_of("ledger", "ledgers/of-a-stopped-run.ledger", epsilon=8)
    charged = {"ledger": "ledgers/of-a-stopped-run.ledger"}
    output_of("run", out="stopped/with-ledger", stop_after=runs.STOP, **runs.WITH_LEDGER, **charged)
    runs.train_from_python(stop_after=runs.STOP)
    with _in_a_copy():
        runs.train_from_python(resume=True)
        expected["stopped/python"] = runs.result_in("stopped/python")
        for name in [*runs.STOPPED, "with-ledger"]:
            with adapter.listening() as heard:
                output_of("run", out=f"stopped/{name}", resume=True, **(charged if name == "with-ledger" else {}))
            expected[f"stopped/{name}"] = runs.result_in(f"stopped/{name}") | {"uploads": uploaders(heard)}
    return expected


def _ledgers():
    for name, (terms, settings) in runs.LEDGERS.items():
        output_of("ledger", f"ledgers/{name}.ledger", **terms)
        if name != "unused":
            with tempfile.TemporaryDirectory() as out:
                output_of("run", ledger=f"ledgers/{name}.ledger", out=out, **settings)
    return {path.stem: runs.statement_of(path) for path in sorted(Path("ledgers").iterdir())}


def _objects():
    Path("objects").mkdir()
    torch.save(programs.sketches(), "objects/sketches.pt")
    Path("objects/sketches.pickle").write_bytes(pickle.dumps(programs.sketches()))
    private, optimizer = programs.private_training()
    halfway = programs.one_epoch(private, optimizer)
    torch.save(optimizer.state_dict(), "objects/optimizer.pt")
    epochs = [halfway, programs.one_epoch(private, optimizer)]
    return {"sketches": programs.use_sketches(programs.sketches()), "epochs": epochs}


def _messages():
    """Three conversations, byte for byte, that hold every kind of message between them."""
    with _in_a_copy(), adapter.listening() as memories:
        output_of("run", out="stopped/client-memories", resume=True, stop_after=runs.STOP + 1)
    with _in_a_copy(), adapter.listening() as secure:
        output_of("run", out="stopped/shared-noise", resume=True, stop_after=runs.STOP + 1)
    ask = next(data for data in memories if parsed(data)[0]["kind"] == "ask")
    Path("messages").mkdir()
    for name, heard in {"memories": memories, "secure": secure, "lost": [ask, *adapter.node(toy.task())(ask)]}.items():
        save(Path(f"messages/{name}.json"), [data.hex() for data in heard])


def _transcript(name):
    """Under the first seed at which no top-k, sign or rounding lies so near a tie that jitter changes the run."""
    for seed in _SEEDS:
        settings = transcripts.CASES[name] | {"seed": seed}
        played, tolerance = transcripts.play(settings), transcripts.tolerance_of(settings)
        jittered = (transcripts.play(settings, sign * transcripts.jitter_of(settings)) for sign in (1, -1))
        if not any(transcripts.transcript_differences(other, played, tolerance) for other in jittered):
            return {"settings": settings, **played}
    raise RuntimeError(f"{name} lies at a tie under every seed")
