"""Task csv with a text column and no label: a causal model learns the texts, or to reply with them to prompts."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.problem.task import Task
from fedsketch.tasks import language, schemas
from fedsketch.tasks.pretrained import causal, columns, hub
from fedsketch.tasks.pretrained.examples import Examples
from fedsketch.tasks.request import Request
from fedsketch.tasks.tables.blocks import Sheet
from fedsketch.tasks.tables.reader import Reader, Select
from fedsketch.tasks.tables.task import roster_for, test_rows

_USUAL_CONTEXT = 128
Row = tuple[str, ...]  # a text, after its prompt if it has one


class Tokens:
    """Makes each row one example of `context` tokens. Only the text's own tokens, and its end, are predicted."""

    def __init__(self, name: str, context: int | None) -> None:
        config, self._tokenizer = hub.load("AutoConfig", name), hub.tokenizer(name)
        causal.require_causal(config, name, ". To classify the texts, give --label")
        self.context = hub.context(context, _USUAL_CONTEXT, hub.most_tokens(config, self._tokenizer), name)
        self._plain, self._end, start = (
            causal.tokeniser(name),
            self._tokenizer.eos_token_id,
            self._tokenizer.bos_token_id,
        )
        if self._end is None:
            raise FedsketchError(f"the tokenizer of {name} has no token for the end of a text")
        self._start = [self._end if start is None else start]

    def _prompt(self, prompt: str) -> list[int]:
        """As a text-generation pipeline gives it to the model: in the chat template, or else on a line of its own."""
        if not self._tokenizer.chat_template:
            return self._tokenizer.encode(f"{prompt}\n", split_special_tokens=True, verbose=False) or self._start
        chat = [{"role": "user", "content": prompt}]
        text = self._tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def __call__(self, row: Row) -> tuple[Tensor, Tensor]:
        """A row that is too long loses its prompt's start, down to half of the context, and then its text's end."""
        given, text = self._prompt(row[0]) if len(row) > 1 else self._start, [*self._plain(row[-1]), self._end]
        room = self.context + 1  # the last token is only a target
        if len(given) + len(text) > room:
            message = f"texts are cut to fit {self.context} tokens: a larger --context would keep more of them"
            warnings.warn(message, stacklevel=1)
        given = given[-max(room - len(text), room // 2) :]
        tokens = (given + text)[:room]
        gap = room - len(tokens)
        targets = [language.PADDING] * (len(given) - 1) + tokens[len(given) :] + [language.PADDING] * gap
        return torch.tensor([(tokens + [self._end] * gap)[:-1]]), torch.tensor([targets])


def load(request: Request) -> Task:
    settings = request.settings
    header = columns.header_for(request, lambda: None)
    if settings.classes:
        raise FedsketchError("classes need --label, the column to predict")
    chosen, tokens = language.choose(request, "utf-8"), Tokens(str(settings.model), settings.context)
    with warnings.catch_warnings(action="ignore"):
        examples = Examples(tokens, tokens(("a",) * len(header.inputs)), lambda row: json.dumps(row).encode())

    def read(sheets: Sequence[Sheet], select: Select) -> tuple[Tensor, ...]:
        rows: list[Row] = []
        for block in columns.blocks_of(sheets, select):
            rows += zip(*map(partial(columns.texts_in, block), header.inputs), strict=True)
        return (examples.places(rows),)

    reader = Reader(header.inputs, "", read)
    clients, row_ids = examples.of_clients(roster_for(request, reader, counted=True))
    fields, test = chosen.fields(), test_rows(request, reader)
    defaults = {**fields["recipe"].defaults, "context": tokens.context}
    fields |= {
        "recipe": replace(fields["recipe"], row_ids=row_ids, defaults=defaults),
        "example": "a prompt with its reply" if settings.prompt_column else "a document, which is one row",
        "files": schemas.files_of(header, schemas.HEADER),
    }
    return Task(test_data=test and examples.batch(test), **fields, **clients)
