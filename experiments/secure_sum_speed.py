"""CPU time of a whole secure sum, all members and the server, and of its Shamir step beside PyCryptodome's."""

import argparse
import functools
import math
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from fedsketch.privacy.secure_sum import Member, SecureSumServer, SumTerms, sharing


def whole_round(terms: SumTerms, values: Tensor) -> Tensor:
    summer, total = SecureSumServer(terms), None
    members = {client: Member(terms, client, {}) for client in terms.members}
    while total is None:
        for client in summer.awaited:
            summer.receive(client, members[client].respond(summer.request(client), lambda: values))
        total = summer.advance()
    return total


def milliseconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return 1e3 * statistics.median(times)


def main() -> None:
    from Crypto.Protocol.SecretSharing import Shamir  # installed with Flower

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, nargs="+", default=[8, 64, 256])
    parser.add_argument("--cells", type=int, default=13_000)
    arguments = parser.parse_args()
    torch.set_num_threads(1)

    seed = sharing.new_seed()
    ours = milliseconds(lambda: sharing.combine(dict(enumerate(sharing.split(seed, 6, 8)[:6]))), 21)
    peer = milliseconds(lambda: Shamir.combine(Shamir.split(6, 8, seed, False)[:6], False), 21)
    print(f"split and combine a seed, 6 of 8: fedsketch {ours:.3f} ms, PyCryptodome {peer:.3f} ms")

    values = torch.randint(2**20, (arguments.cells,))
    for members in arguments.members:
        terms = SumTerms(tuple(range(members)), math.ceil(3 * members / 4), arguments.cells, 20, b"speed")
        taken = milliseconds(functools.partial(whole_round, terms, values), max(1, 200 // members))
        print(f"{members} members: {taken:.1f} ms a round, {taken / members:.1f} ms a member")


if __name__ == "__main__":
    main()
