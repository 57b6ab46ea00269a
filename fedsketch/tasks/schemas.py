"""A schema holds the public facts that turn users' files into tensors. It is never fitted on private examples."""

import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import pydantic
import tomli_w

from fedsketch.errors import FedsketchError
from fedsketch.tasks.folders import key, read_text
from fedsketch.tasks.request import Request

FILE, HEADER = "schema.toml", "columns.toml"  # a run on a table with no schema has the second
FORMAT = 1


class Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


Schema = TypeVar("Schema", bound=Strict)


def _distinct(names: list[str]) -> list[str]:
    if len(set(map(key, names))) != len(names):
        raise ValueError("names must differ in more than letter case and spacing")
    return names


Names = Annotated[list[str], pydantic.AfterValidator(_distinct)]


def files_of(schema: Strict, name: str = FILE) -> dict[str, bytes]:
    return {name: tomli_w.dumps({"format": FORMAT, **schema.model_dump(exclude_none=True)}).encode()}


def stored_in(run: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for name in (FILE, HEADER) for path in run.glob(name)}


def resolve(request: Request, kind: type[Schema], derive: Callable[[Path], dict[str, Any]]) -> Schema:
    """The stored schema, else the declared one, else one that `derive` finds in public examples."""
    settings = request.settings
    source = settings.schema_file or settings.test_data
    if schema := stored(request, kind, FILE):
        return schema
    if source is None:
        raise FedsketchError(
            f"task {settings.task} needs --schema or --test-data, which are public: "
            "scales and classes taken from the clients' data would leak it"
        )
    if settings.schema_file and source.suffix.lower() == ".toml":
        values, where = _parsed(read_text(source), str(source)), str(source)
    else:
        require_apart(source, settings.data_dir)
        values, where = derive(source), str(source)
    return checked(kind, values, where)


def stored(request: Request, kind: type[Schema], name: str) -> Schema | None:
    """The one in a run's files. A node takes no other."""
    if name in request.files:
        return checked(kind, _parsed(request.files[name].decode(errors="replace"), name), name)
    if request.node:
        raise FedsketchError(f"the server sent no {name}")
    return None


def of_run(run: Path, kind: type[Schema], name: str = FILE) -> Schema:
    if not (path := run / name).is_file():
        raise FedsketchError(f"{run} has no {name}, which says how the model reads its inputs")
    return checked(kind, _parsed(read_text(path), str(path)), str(path))


def checked(kind: type[Schema], values: dict[str, Any], where: str) -> Schema:
    try:
        return kind(**values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = "".join(f", {part}" for part in first["loc"])
        raise FedsketchError(f"the schema of {where}{place}: {first['msg'].removeprefix('Value error, ')}") from None


def test_path(request: Request) -> Path | None:
    """Where the test set is, if this process reads one."""
    if request.node or request.settings.test_data is None:
        return None
    require_apart(request.settings.test_data, request.settings.data_dir)
    return request.settings.test_data


def require_apart(path: Path, data: Path | None) -> None:
    if data and (path.resolve().is_relative_to(data.resolve()) or data.resolve().is_relative_to(path.resolve())):
        raise FedsketchError(f"{path} is treated as public, so it must lie apart from the private data in {data}")


def _parsed(text: str, where: str) -> dict[str, Any]:
    try:
        values = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise FedsketchError(f"cannot read the schema in {where}: {error}") from None
    version = values.pop("format", FORMAT)
    if version != FORMAT:
        raise FedsketchError(f"{where} is in schema format {version!r}, and this release reads format {FORMAT}")
    return values
