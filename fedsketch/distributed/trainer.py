"""Hugging Face's Trainer, with the steps of `make_private`.

The Trainer keeps its loop, optimizer, schedule, callbacks and checkpoints. It gets Poisson batches, and whatever it
would log or store of them is left out: their loss, their gradient's norm and their number of tokens.
"""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import TrainOutput

from fedsketch.clipping.batches import Batch, size_of, take
from fedsketch.clipping.checks import evaluating, same_draws
from fedsketch.clipping.model import for_training
from fedsketch.clipping.writes import left_as_found
from fedsketch.distributed.accelerated import plain_optimizer
from fedsketch.distributed.private import Clipping, Private
from fedsketch.distributed.spending import Spending
from fedsketch.errors import FedsketchError
from fedsketch.problem.own_loss import each_example
from fedsketch.problem.separable import refuse_growth_with_copies

_NOT_NOISED = ("loss", "grad_norm", "train_loss", "total_flos")


def _refuse_arguments(args: TrainingArguments) -> None:
    optimizer = str(getattr(args.optim, "value", args.optim))
    reasons = {
        "auto_find_batch_size would let the data change the sample rate": args.auto_find_batch_size,
        "include_num_input_tokens_seen would log a count that no noise covers": (
            args.include_num_input_tokens_seen not in ("no", False)
        ),
        "skip_memory_metrics=False would log what the size of the batches decides": not args.skip_memory_metrics,
        "deepspeed and fsdp split the model, whose gradients must be clipped whole": args.deepspeed or args.fsdp,
        "one process has several GPUs: start one for each, with torchrun": args.n_gpu > 1,
        f"{optimizer} steps on gradients that are not clipped": "lomo" in optimizer or "layerwise" in optimizer,
        "max_grad_norm bounds each example's gradient, so it must be positive": not (args.max_grad_norm or 0) > 0,
    }
    if reason := next((reason for reason, applies in reasons.items() if applies), None):
        raise FedsketchError(f"PrivateTrainer cannot take these arguments: {reason}")


def _without_accumulation(args: TrainingArguments) -> TrainingArguments:
    """One Poisson sample for each step, of the whole size. The clipper splits it to fit the memory."""
    args = copy.copy(args)
    args.per_device_train_batch_size *= args.gradient_accumulation_steps
    args.gradient_accumulation_steps = 1
    # Older releases of the Trainer can skip batches only in a loader of torch's.
    args.ignore_data_skip = args.ignore_data_skip or not hasattr(Trainer, "get_resumed_dataloader")
    return args


class PrivateTrainer(Trainer):
    """A `Trainer` whose steps are DP-SGD, for adding or removing one item of `train_dataset`.

    `args.max_grad_norm` bounds each example's gradient. The plan is `args.max_steps` or `args.num_train_epochs`, and
    the logs hold the `epsilon` so far in the place of the training loss. `eval_dataset` is taken to be public.

    Args:
        target_delta, target_epsilon, noise_multiplier, compression, microbatch: as for `make_private`.
        Any other: as for `Trainer`.
    """

    def __init__(
        self,
        model: Any = None,
        args: TrainingArguments | None = None,
        *others: Any,
        target_delta: float,
        target_epsilon: float | None = None,
        noise_multiplier: float | None = None,
        compression: float = 1,
        microbatch: int | None = None,
        **kwargs: Any,
    ) -> None:
        if args is not None:
            _refuse_arguments(args)
            args = _without_accumulation(args)
        super().__init__(model, args, *others, **kwargs)
        if self.is_deepspeed_enabled or self.is_fsdp_enabled or self.args.gradient_accumulation_steps != 1:
            raise FedsketchError("PrivateTrainer takes no DeepSpeed, FSDP or accumulation from Accelerate's own config")
        public = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        if self.train_dataset is not None and any(dataset is self.train_dataset for dataset in public):
            raise FedsketchError("eval_dataset is scored without noise, so it must be public, and not train_dataset")
        self._target = target_delta, target_epsilon, noise_multiplier
        self._clipping = Clipping(self._losses, self.args.max_grad_norm, compression, microbatch)
        self._private: Private | None = None
        self._is_loss_tried = self._is_in_private_loss = False

    def epsilon(self) -> float:
        """Of the steps so far, at `target_delta`."""
        return 0.0 if self._private is None else self._private.epsilon()

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        if self.model_init is not None and self._private is not None:
            raise FedsketchError("a second model would spend epsilon again, which this trainer's count would not show")
        return super().train(*args, **kwargs)._replace(training_loss=math.nan)

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        raise FedsketchError("each trial of a search would spend epsilon, which is not counted: search on public data")

    def get_train_dataloader(self) -> Any:
        if self._private is None:
            loader = super().get_train_dataloader()
            self.create_optimizer()
            self._private = Private(self.model, plain_optimizer(self.optimizer), loader, self._clipping, self._plan)
        return self._private.data_loader

    def _plan(self, rate: float, steps_in_epoch: int) -> Spending:
        args = self.args
        steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * steps_in_epoch)
        return Spending(rate, steps, *self._target)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Poisson batches are independent, so there is none to skip."""
        return dataloader

    def num_examples(self, dataloader: Any) -> int:
        is_private = self._private is not None and dataloader is self._private.data_loader
        return dataloader.examples if is_private else super().num_examples(dataloader)

    def _mean_loss(self, batch: Batch) -> Tensor:
        self._is_in_private_loss = True
        try:
            with self.compute_loss_context_manager():
                return self.compute_loss(self.model, copy.copy(batch))  # which may take the labels out
        finally:
            self._is_in_private_loss = False

    def _losses(self, model: nn.Module, batch: Batch) -> Tensor:
        return each_example(self._mean_loss, batch)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        private = self._private
        assert private is not None
        if private.steps < self.state.global_step:
            raise FedsketchError(
                f"the checkpoint is at step {self.state.global_step}, but its optimizer has no count of what that "
                "spent: resume from one of a PrivateTrainer's that was saved without save_only_model"
            )
        for_training(self.model)
        if callable(getattr(self.optimizer, "train", None)):  # a schedule-free one has modes
            self.optimizer.train()
        if not self._is_loss_tried and size_of(inputs):
            self._try_loss(self._prepare_inputs(take(inputs, [0])))
        private.backward(inputs)
        if private.steps + 1 == private.planned_steps:  # sooner than the Trainer thinks, if steps were taken twice
            self.control.should_training_stop = True
        return torch.zeros((), device=self.args.device)

    def _try_loss(self, example: Batch) -> None:
        with evaluating(self.model), left_as_found(self.model), same_draws(self.args.device):
            refuse_growth_with_copies(lambda count: self._mean_loss(take(example, [0] * count)))
        self._is_loss_tried = True

    def floating_point_ops(self, inputs: Any) -> int:
        """The Trainer stores their total, which would tell how many tokens were sampled."""
        return 0

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._is_in_private_loss:  # a subclass's `compute_loss` may log the parts of its loss
            return
        for name in _NOT_NOISED:
            logs.pop(name, None)
        logs["epsilon"] = self.epsilon()
        super().log(logs, *args, **kwargs)
