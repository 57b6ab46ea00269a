"""several_devices.py in Lightning, which starts the processes itself.

    python examples/several_devices_lightning.py --devices 2

It needs `pip install lightning`, and takes GPUs if there are any. `--task cifar10` picks another built-in task.
"""

import argparse
import math
from collections.abc import Iterable

import lightning
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

import fedsketch
from fedsketch.distributed import make_private


class PrivateModel(lightning.LightningModule):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.automatic_optimization = False  # Lightning's own backward would all-reduce the whole gradient
        self.args, self.task = args, fedsketch.load_task(args.task, clients=1, data_dir=args.data_dir)
        self.model = self.task.build_model()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # By now the process group exists and the model is on its device.
        optimizer = torch.optim.SGD(self.model.parameters(), lr=self.args.lr, momentum=0.9)
        self.private = make_private(
            module=self.model,
            optimizer=optimizer,
            data_loader=DataLoader(TensorDataset(*self.task.client_data(0)), batch_size=self.args.batch_size),
            loss_fn=self.task.loss,
            max_grad_norm=0.1,
            epochs=self.args.epochs,
            target_epsilon=self.args.epsilon,
            target_delta=1e-5,
            compression=self.args.compression,
        )
        return optimizer

    def train_dataloader(self) -> Iterable:
        return self.private.data_loader

    def training_step(self, batch: list[Tensor]) -> None:
        self.private.backward(batch)
        self.optimizers().step()

    def on_train_end(self) -> None:
        if self.trainer.is_global_zero:
            self.model.eval()
            with torch.no_grad():
                tests = DataLoader(TensorDataset(*self.task.test_data), batch_size=512)
                scores = [self.task.score(self.model, [x.to(self.device) for x in batch]) for batch in tests]
            accuracy = torch.cat([score["accuracy"] for score in scores]).float().mean()
            ranks, epsilon = self.trainer.world_size, math.ceil(1000 * self.private.epsilon()) / 1000
            print(f"\n{ranks} process(es): accuracy {accuracy:.3f} at epsilon {epsilon:.3f}, delta 1e-05")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--task", default="digits")
    parser.add_argument("--data-dir")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=360, help="expected, over all devices")
    parser.add_argument("--lr", type=float, default=3.0)
    parser.add_argument("--epsilon", type=float, default=3.0)
    parser.add_argument("--compression", type=float, default=10.0)
    args = parser.parse_args()
    trainer = lightning.Trainer(
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=args.devices,
        strategy="ddp" if args.devices > 1 else "auto",
        max_epochs=args.epochs,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(PrivateModel(args))


if __name__ == "__main__":
    main()
