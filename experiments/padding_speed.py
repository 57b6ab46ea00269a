"""What it costs `make_private` to collate each example alone: `python -m experiments.padding_speed`.

A small transformer classifies texts of random lengths. The baseline clips the batch padded to its longest text.
"""

import argparse
import functools
import statistics
import time

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fedsketch import Clipper
from fedsketch.distributed import make_private

WORDS, WIDTH = 2000, 64
LENGTHS = {
    "8 to 24": lambda count: torch.randint(8, 25, (count,)),
    "8 to 128": lambda count: torch.randint(8, 129, (count,)),
    "log-normal, median 20": lambda count: torch.empty(count).log_normal_(3, 0.6).clamp(2, 128).long(),
}


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(128, WIDTH)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 4, 128, 0, batch_first=True) for _ in range(2))
        self.out = nn.Linear(WIDTH, 2)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]).expand_as(ids))
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=ids == 0)
        return self.out(x[:, 0])


def losses(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")


def padded(rows: list[tuple[Tensor, int]], multiple: int = 1) -> tuple[Tensor, Tensor]:
    ids = nn.utils.rnn.pad_sequence([ids for ids, _ in rows], batch_first=True)
    return nn.functional.pad(ids, (0, -ids.shape[1] % multiple)), torch.tensor([label for _, label in rows])


def seconds(rows: list[tuple[Tensor, int]], multiple: int | None, steps: int) -> float:
    """The median CPU time to collate and clip all the rows. With no `multiple`, that of the baseline."""
    model, times = Classifier(), []
    clipper, optimizer = Clipper(model, losses, 1), torch.optim.SGD(model.parameters(), 0)
    private = make_private(
        module=model,
        optimizer=optimizer,
        data_loader=DataLoader(rows, len(rows), collate_fn=functools.partial(padded, multiple=multiple or 1)),  # type: ignore[arg-type]
        loss_fn=losses,
        max_grad_norm=1,
        epochs=steps,
        target_delta=1e-5,
        noise_multiplier=10,
    )
    for step in range(steps):
        start = time.process_time()
        if multiple is None:
            clipper(padded(rows), step)
        else:
            private.backward(next(iter(private.data_loader)))
        times.append(time.process_time() - start)
        if multiple is not None:
            optimizer.step()
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()
    torch.manual_seed(0)
    print("| Lengths | Padded as one batch | Each alone | Each to a multiple of 16 |\n|---|---|---|---|")
    for name, draw in LENGTHS.items():
        rows = [(torch.randint(1, WORDS, (int(length),)), int(length) % 2) for length in draw(args.batch_size)]
        print(f"| {name} |", *(f"{1000 * seconds(rows, x, args.steps):.0f} ms |" for x in (None, 1, 16)), flush=True)


if __name__ == "__main__":
    main()
