"""A real SuperLink and SuperNodes over TLS on loopback, started by the scripts in server/ and clients/."""

import contextlib
import json
import socket
import subprocess
from pathlib import Path

import pytest

from fedsketch import load_task
from tests.clinics import ROWS, new_ledger, steps_paid, write_table
from tests.processes import PATIENCE, kill, marked, rounds_begun, start, wait_for

pytestmark = pytest.mark.engine
ROOT = Path(__file__).parents[2]
ROUNDS, STEPS = 3, 10


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def script(name, *arguments):
    done = subprocess.run([ROOT / name, *map(str, arguments)], capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    for name in ("the link", "north", "south", "stranger"):
        kill(marked(tmp_path / name))


def test_registered_nodes_train_on_their_own_files_and_pay_and_one_may_die(folder):
    link, out = folder / "the link", folder / "out"
    port, *local_ports = free_ports(4)
    script("server/init.sh", link, "localhost", port)
    log = link / "log"
    superlink = start([ROOT / "server/start.sh", link], link, log)
    public = write_table(folder / "public.csv", 9)
    schema = load_task("csv", label="ill", test_data=public, clients=1, examples=1).files["schema.toml"]
    north, south, stranger = sites = [folder / name for name in ("north", "south", "stranger")]
    for index, site in enumerate(sites):
        script("clients/init.sh", site, link / "ca.crt", index % 2, 2)
        write_table(site / "data" / "patients.csv", index)
        (site / "schema.toml").write_bytes(schema)
    ledgers = {site: new_ledger(site / "own.ledger") for site in sites}

    def listens():
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", port)) == 0

    wait_for(listens, superlink, log)
    for site in (north, south):
        script("server/flwr.sh", link, "supernode", "register", site / "key.pub")
    nodes = {
        site: start([ROOT / "clients/start.sh", site, f"127.0.0.1:{port}", local], site, site / "log")
        for site, local in zip(sites, local_ports, strict=True)
    }
    assert nodes[stranger].wait(PATIENCE) != 0
    assert "No SuperNode found with the given public key" in log.read_text()

    settings = {"task": "csv", "label": "ill", "test-data": str(public)}
    settings |= {"clients": 2, "examples": 2 * ROWS, "out": str(out), "device": "cpu"}
    settings |= {"method": "fedavg", "noise": "worker", "local-steps": STEPS, "rounds": ROUNDS}
    run_config = " ".join(f"{name}={json.dumps(value)}" for name, value in settings.items())
    log = link / "run.log"
    run = start([ROOT / "server/flwr.sh", link, "run", ROOT, "--stream", "-c", run_config], link, log)
    wait_for(lambda: rounds_begun(out) == 2, run, log)
    kill(marked(south))
    assert run.wait(PATIENCE) == 0 and (out / "summary.json").exists(), log.read_text()

    summary = json.loads((out / "summary.json").read_text())
    assert (summary["updates"], summary["guarantee"], summary["engine"]) == (ROUNDS, "holds", "flower")
    assert summary["epsilon_against_server"] <= 3 and summary["accuracy"] > 0.8
    assert [steps_paid(ledgers[site]) for site in sites] == [ROUNDS * STEPS, STEPS, 0]
    assert nodes[north].poll() is None
    (bundle,) = (north / "flower" / "apps").iterdir()
    assert (bundle / "fedsketch" / "kernels" / "cuda_source.py").is_file()
    assert list((bundle / "fedsketch" / "kernels").rglob("*.nbi")), "the bundle's own kernels did not run"
