"""The columns of a table that hold text for a pretrained model."""

from collections.abc import Callable, Iterator, Sequence

from fedsketch.errors import FedsketchError
from fedsketch.settings import flag_name, names_in
from fedsketch.tasks import schemas
from fedsketch.tasks.folders import key
from fedsketch.tasks.pretrained import hub
from fedsketch.tasks.request import Request
from fedsketch.tasks.tables.blocks import Block, Sheet
from fedsketch.tasks.tables.cells import as_text
from fedsketch.tasks.tables.header import Header
from fedsketch.tasks.tables.reader import Select


def header_for(request: Request, classes: Callable[[], list[str] | None]) -> Header:
    """Its inputs are any prompt's column, and the text's. A node checks the header, so the settings must agree."""
    settings = request.settings
    if not (settings.text_column and hub.is_named(settings.model)):
        raise FedsketchError(f"on a table, --text-column and a pretrained --model go together: {hub.CHOICE}")
    if idle := [name for name in ("schema_file", "ignore", "categorical") if getattr(settings, name)]:
        raise FedsketchError(f"{flag_name(idle[0])} has no effect beside a text-column, which is the only input")
    label, inputs = settings.label or "", [name for name in (settings.prompt_column, settings.text_column) if name]
    roles = [key(name) for name in (*inputs, label, settings.person_column) if name]
    if len(set(roles)) < len(roles):
        raise FedsketchError("the text, the prompt, the label and the person each need a column of their own")
    listed = set(map(key, names_in(settings.columns) or inputs))
    if absent := [name for name in inputs if key(name) not in listed]:
        raise FedsketchError(f"{absent[0]!r} is not among the columns {settings.columns}")
    header = schemas.stored(request, Header, schemas.HEADER) or schemas.checked(
        Header, {"label": label, "classes": classes(), "inputs": inputs}, "the table"
    )
    if (header.label, header.inputs) != (label, inputs):
        raise FedsketchError(f"the run's {schemas.HEADER} names other columns than its settings do")
    return header


def blocks_of(sheets: Sequence[Sheet], select: Select) -> Iterator[Block]:
    return (block for sheet in sheets for block in map(select, sheet.blocks()) if len(block))


def texts_in(block: Block, column: str) -> list[str]:
    """As they are written, but for the space around them."""
    return as_text(block.columns[block.sheet.column(column)]).to_pylist()
