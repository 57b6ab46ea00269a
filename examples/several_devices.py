"""Private training on one device or several, where the devices sum one small table a step.

    python examples/several_devices.py
    torchrun --nproc_per_node 2 examples/several_devices.py

Each process takes a GPU if there are any, and the CPU otherwise. `--task cifar10` picks another built-in task.
"""

import argparse
import math
import os

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

import fedsketch
from fedsketch.distributed import make_private


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--task", default="digits")
    parser.add_argument("--data-dir")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=360, help="expected, over all processes")
    parser.add_argument("--lr", type=float, default=3.0)
    parser.add_argument("--epsilon", type=float, default=3.0)
    parser.add_argument("--compression", type=float, default=10.0)
    args = parser.parse_args()

    # 1. torchrun tells each process its place. Under plain python there is no group, and nothing else changes.
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    # 2. Every process has the whole data set, a plain model and a plain optimizer.
    task = fedsketch.load_task(args.task, clients=1, data_dir=args.data_dir)
    loader = DataLoader(TensorDataset(*task.client_data(0)), batch_size=args.batch_size)
    model = task.build_model().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)

    # 3. One call copies rank 0's weights, shares out the examples and finds the noise for this epsilon.
    private = make_private(
        module=model,
        optimizer=optimizer,
        data_loader=loader,
        loss_fn=task.loss,  # (model, batch) -> one loss for each example
        max_grad_norm=0.1,
        epochs=args.epochs,
        target_epsilon=args.epsilon,
        target_delta=1e-5,
        compression=args.compression,
    )

    for _ in range(args.epochs):
        for batch in private.data_loader:
            private.backward(batch)  # sketches and clips each example
            optimizer.step()  # sums the tables, adds noise to the sum, then updates

    # 4. All processes now hold the same weights. The test set is public; a training loss would not be.
    if rank == 0:
        model.eval()
        with torch.no_grad():
            tests = DataLoader(TensorDataset(*task.test_data), batch_size=512)
            right = torch.cat([task.score(model, [x.to(device) for x in batch])["accuracy"] for batch in tests])
        epsilon = math.ceil(1000 * private.epsilon()) / 1000
        print(f"{ranks} process(es): accuracy {right.float().mean():.3f} at epsilon {epsilon:.3f}, delta 1e-05")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
