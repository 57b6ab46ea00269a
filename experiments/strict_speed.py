"""What it costs a round to hold against a server that chooses the weights.

Copies of a Fashion-MNIST run take turns. The one called `trusting` adds the same noise, but clips as it would
for a trusted server. Times are milliseconds, and `node` is the product as a site runs it, on no setting of the server.
"""

import itertools
from collections.abc import Callable
from pathlib import Path

import torch

from experiments.common import machine, parser_for, race, write_csv
from fedsketch.config.preparation import Job, prepare
from fedsketch.engines.local import LocalLink, link_for
from fedsketch.federation.clients import Clients
from fedsketch.federation.hub import Hub
from fedsketch.queries.data import ClientData
from fedsketch.queries.gradients import Gradients
from fedsketch.settings import parse


def _as_node(job: Job) -> LocalLink:
    return LocalLink([Clients(job.server.setup, job.task, range(job.task.clients), job.server.replica.device)])


def _as_if_trusted(job: Job) -> LocalLink:
    link = link_for(job)
    (clients,) = link.clients
    data = ClientData(job.task, clients.setup.plan, clients.replica.device)
    data.forms(clients.held)  # reads them now, as the other copies do
    clients.worker.query = Gradients(clients.replica.model, job.task.loss, data, job.settings.microbatch)
    return link


def _rounds(connect: Callable[[Job], LocalLink], **values: object) -> Callable[[], object]:
    job = prepare(parse({"task": "fashion-mnist", **values}), "local")
    hub = Hub(job.server, connect(job))
    hub.wait_for_quorum(everyone=True)
    return hub.play_round


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", nargs="+", default=["mlp", "cnn"])
    parser.add_argument("--repeats", type=int, default=60)
    parser.add_argument("--data-dir", type=Path)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    links, rows = {"trusting": _as_if_trusted, "simulation": link_for, "node": _as_node}, []
    for model, noise in itertools.product(args.model, ("worker", "shared")):
        values = {"model": model, "noise": noise, "device": str(args.device), "data_dir": args.data_dir}
        times = race({name: _rounds(link, **values) for name, link in links.items()}, args.device, args.repeats)
        ratios = {f"{name}_over_trusting": times[name] / times["trusting"] for name in ("simulation", "node")}
        rows.append({"model": model, "noise": noise, **times, **ratios, **machine(args.device)})
        print(f"{model}, {noise} noise: " + ", ".join(f"{name} {x:.3g}" for name, x in (times | ratios).items()))
    write_csv(args.out / "strict_speed.csv", rows)


if __name__ == "__main__":
    main()
