"""Every setting, defined once. Flags, TOML files and Flower's run config all come through `parse`."""

import csv
import difflib
import io
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin

import pydantic
import tomli_w
from pydantic import Field

from fedsketch.errors import FedsketchError

FORMAT = 1
_LORA_RANK = 8
_LONGEST_NAME = 255  # on the usual file systems
PATHS = ("data_dir", "test_data", "schema_file", "ledger", "out", "roster", "site")
OF_ONE_COMMAND = (
    "out",
    "engine",
    "ledger",
    "stop_after",
    "resume",
    "roster",
    "site",
)  # a stored run does not repeat these
# They choose a task or an engine, so they mean nothing to a caller that brings its own model and data.
OF_NAMED_TASKS = (
    "task", "model", "lora_rank", "data_dir", "test_data", "label", "client_column", "schema_file", "partition",
    "dirichlet_alpha", "classes_per_client", "redraw_partition", "windows", "person_column", "classes",
    "columns", "ignore", "categorical", "encoding", "engine", "tune", "frozen_dtype", "context", "text_column",
    "prompt_column",
)  # fmt: skip
_PRIVACY_CHOICE = ("privacy", "epsilon", "noise_multiplier")
# A run stores each of these whatever its value, as hardly a file that is written by hand does.
_ALWAYS_STORED = {
    "format",
    "dirichlet-alpha",
    "classes-per-client",
    "redraw-partition",
    "compressibility",
    "eval-every",
}
OWN_FILES = ("csv", "images", "text")  # the tasks that read users' files
OF_COLUMNS = ("classes", "columns", "ignore", "categorical")  # they say what a written schema would
OF_TEXT = ("shakespeare", "text")  # the tasks whose examples are windows
BUILT_IN = {  # the classes that these names stand for; any other is named as package.module:Class
    "method": {
        "fresh": "fedsketch.methods.fresh:Fresh",
        "fetchsgd": "fedsketch.methods.fetchsgd:FetchSGD",
        "none": "fedsketch.methods.uncompressed:Uncompressed",
        "true-topk": "fedsketch.methods.true_top_k:TrueTopK",
        "sketched-sgd": "fedsketch.methods.sketched_sgd:SketchedSGD",
        "tophcs": "fedsketch.methods.tophcs:TopHCS",
        "local-topk": "fedsketch.methods.local_top_k:LocalTopK",
        "pkk": "fedsketch.methods.pkk:Pkk",
        "random-k": "fedsketch.methods.random_k:RandomK",
        "signum": "fedsketch.methods.signum:Signum",
        "fedavg": "fedsketch.methods.fedavg:FedAvg",
        "aimed": "fedsketch.methods.aimed:Aimed",
    },
    "optimizer": {
        "sgd": "fedsketch.optim.base:SGD",
        "adam": "fedsketch.optim:Adam",
        "yogi": "fedsketch.optim:Yogi",
    },
}


class Settings(pydantic.BaseModel):
    """None stands for a default that depends on other settings; `config.defaults` fills it in."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    task: str = Field("digits", description="a built-in task, csv, images, text, or package.module:function")
    model: str | None = Field(None, description="one of the task's networks, or a Hugging Face name or folder")
    lora_rank: int | None = Field(None, ge=1, description="for a pretrained model: train adapters of this rank")
    tune: Literal["head", "lora", "full"] | None = Field(None, description="for a pretrained model: what is trained")
    frozen_dtype: Literal["float32", "bfloat16"] | None = Field(None, description="the type of the frozen weights")
    context: int | None = Field(None, ge=4, le=2**17, description="for a text column: the most tokens of a text")
    data_dir: Path | None = Field(None, description="the folder or file that holds the task's data")
    test_data: Path | None = Field(None, description="for your own files: the server's test set, which is public")
    label: str | None = Field(None, description="for csv: the column to predict")
    text_column: str | None = Field(None, description="for csv: the column of text that a pretrained model reads")
    prompt_column: str | None = Field(None, description="for csv: the column of prompts to which that text replies")
    client_column: str | None = Field(None, description="for csv: the column that names each row's client")
    person_column: str | None = Field(None, description="for csv: the column of ids that makes the person the unit")
    classes: str | None = Field(None, description="for csv with no schema: the label's values, as in 'no,yes'")
    columns: str | None = Field(None, description="for csv with no schema: the inputs; the header's by default")
    ignore: str | None = Field(None, description="for csv with no schema: columns to leave out, as in 'id,note_*'")
    categorical: str | None = Field(None, description="for csv with no schema: columns whose numbers are codes")
    schema_file: Path | None = Field(None, description="for csv and images: ranges and categories, or public rows")
    encoding: str | None = Field(None, description="for csv and text: the encoding of the files here; UTF-8 by default")
    windows: Literal["paragraphs", "fixed"] | None = Field(
        None, description="for text: examples are cut from each paragraph, or counted from a text's start"
    )
    examples: int | None = Field(None, ge=1, description="the declared number of training examples, over all clients")
    clients: int | None = Field(None, ge=1, le=10**8, description="how many clients; 8 unless the data decides")
    partition: str = Field("iid", description="iid, dirichlet, classes, or package.module:function")
    dirichlet_alpha: float = Field(0.5, gt=0, description="for partition dirichlet: smaller is more uneven")
    classes_per_client: int = Field(2, ge=1, description="for partition classes: the classes of each client")
    redraw_partition: bool = Field(False, description="share the data out anew in each epoch")

    method: str = Field("fresh", description="how messages are compressed; or package.module:Class")
    compression: Annotated[float, Field(ge=1)] | Literal["auto"] | None = Field(
        None, description="times fewer bytes than the float32 model, or auto"
    )
    sketch_error: float | None = Field(None, gt=0, description="for auto: the sketch's variance over the noise's")
    least_bytes: int | None = Field(None, ge=0, description="for auto: it compresses no message below this size")
    rows: int | None = Field(None, ge=1, description="independent hashes that share the sketch's cells")
    top_k: int | None = Field(None, ge=1, description="coordinates in a sparse update")
    top_h: int | None = Field(None, ge=0, description="for tophcs: values that a client sends exactly")
    candidates: int | None = Field(None, ge=0, description="for sketched-sgd and pkk: candidates, in multiples of k")
    error_feedback: bool | None = Field(None, description="keep what a sparse update leaves out for later rounds")
    unsketched: str | None = Field(None, description="parameters that travel whole, as in '*.bias,head.*'")
    unsketched_below: int | None = Field(None, ge=1, description="parameters with fewer values travel whole")
    bits: Literal[32, 16, 8, 4] | None = Field(None, description="bits for each value in a message")
    rotate_uploads: bool | None = Field(None, description="for server noise: rotate a sketch before rounding it")
    hash_rounds: int | None = Field(None, ge=1, le=10**7, description="rounds that share a hash, and so one table")
    table_bits: Literal[32, 16, 8, 4] | None = Field(
        None, description="keep and send the model as a table for each hash, with values of so many bits"
    )

    privacy: bool = Field(True, description="train with differential privacy (default: on)")
    unit: Literal["example", "person", "client"] = Field("example", description="what the guarantee protects")
    sites_per_person: int | None = Field(
        None, ge=1, le=100, description="the most clients that hold one person; 1 by default"
    )
    holdout: float | None = Field(
        None, ge=0, le=0.5, description="the share of units to score the model on, with no test set"
    )
    epsilon: float | None = Field(None, gt=0, description="the privacy budget of the whole run; 3 by default")
    noise_multiplier: float | None = Field(None, description="in place of epsilon: noise deviation / clip norm")
    delta: float = Field(1e-5, ge=1e-10, lt=1, description="the guarantee's delta")
    noise: Literal["server", "worker", "shared"] | None = Field(
        None, description="who adds the noise: a trusted server (the usual default), each client, or all in shares"
    )
    secure_sum: Literal["signed", "bonawitz"] | None = Field(
        None, description="for shared noise: one exchange among a roster's sites, or four with unsigned keys"
    )
    roster: Path | None = Field(None, description="for the signed secure sum on Flower or MPI: the sites' cards")
    site: Path | None = Field(None, description="for the signed secure sum on Flower or MPI: this node's keys")
    colluders: int | None = Field(None, ge=1, description="for shared noise: nodes that may pool what they know")
    clip_norm: float | None = Field(None, gt=0, description="the largest norm of one unit's sketch")
    clip_quantile: float | None = Field(None, gt=0, lt=1, description="adapt the clip norm to leave this share whole")
    ledger: Path | None = Field(None, description="this process's own ledger, or a folder with one for each client")
    repeatable_noise: bool = Field(False, description="seed noise and sampling, which voids the guarantee")

    rounds: int | None = Field(None, ge=0, le=10**7, description="how many rounds to train")
    batch_size: int | None = Field(None, ge=1, description="expected examples in a step, over all clients")
    clients_per_round: int | None = Field(None, ge=1, description="for unit client: the expected size of a cohort")
    cohorts: Literal["sampled", "cyclic"] | None = Field(None, description="for unit client: drawn, or in turns")
    bands: int | None = Field(
        None, ge=1, description="for cyclic cohorts: rounds over which server noise is correlated"
    )
    local_steps: int | None = Field(None, ge=1, le=10**4, description="for unit client or fedavg: steps in a round")
    local_batch_size: int | None = Field(None, ge=1, description="for unit client: examples in a local step")
    local_lr: float | None = Field(None, gt=0, description="for unit client: the learning rate of local steps")
    proximal: float | None = Field(None, ge=0, description="for local steps: FedProx's pull to the round's weights")
    optimizer: str = Field("sgd", description="turns a gradient into a step; or package.module:Class")
    beta1: float | None = Field(None, ge=0, lt=1, description="for adam and yogi: the decay of the first moment")
    beta2: float | None = Field(None, ge=0, lt=1, description="for adam and yogi: the decay of the second moment")
    tau: float | None = Field(None, gt=0, description="for adam and yogi: what is added to the second moment's root")
    lr: float | None = Field(None, gt=0, description="the peak learning rate")
    lr_schedule: Literal["linear", "cosine", "constant"] = Field("linear", description="how the rate falls")
    momentum: float | None = Field(None, ge=0, lt=1, description="heavy-ball momentum")
    weight_decay: float = Field(0.0, ge=0, description="weights shrink by lr times this in a round")
    seed: int = Field(0, ge=0, lt=2**32, description="seeds the model, partition and hashes, never the noise")

    engine: Literal["local", "flower", "mpi"] | None = Field(None, description="what moves the messages")
    device: str = Field("auto", description="auto, cpu, cuda or cuda:N")
    microbatch: int | None = Field(None, ge=1, description="the most examples in one pass")
    eval_every: int | None = Field(None, ge=1, description="rounds between evaluations")
    compressibility: bool = Field(False, description="chart how compressible gradients are; NOT private")
    out: Path | None = Field(None, description="the folder for results; a new one under runs/ by default")

    quorum: float | None = Field(None, gt=0, le=1, description="the share of a round's clients that must answer")
    timeout: float = Field(600, gt=0, description="seconds to wait for clients in an exchange")
    checkpoint_every: int | None = Field(None, ge=1, description="rounds between checkpoints; by their cost if unset")
    stop_after: int | None = Field(None, ge=1, description="stop, ready to resume, when this many rounds are done")
    resume: bool = Field(False, description="go on with the run in --out")

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _as_typed(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        name = str(info.field_name)
        if isinstance(value, bool) and not is_switch(name):
            raise ValueError("input should not be true or false")
        if isinstance(value, str | Path) and name in PATHS:
            return _as_path(str(value))
        if name in OF_COLUMNS and value is not None:
            return _listed(value)
        if name == "unsketched" and value is not None:
            patterns = value.split(",") if isinstance(value, str) else value
            if not isinstance(patterns, list) or not all(isinstance(p, str) and p.strip() for p in patterns):
                raise ValueError("input should be names or patterns, separated by commas")
            return ",".join(pattern.strip() for pattern in patterns) or None
        if name == "device" and not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(value).strip().lower()):
            raise ValueError("input should be auto, cpu, cuda or cuda:N")
        if name in ("bits", "table_bits") and isinstance(value, str) and value.strip().isdecimal():
            return int(value)
        if not isinstance(value, str):
            return value
        names_code_or_data = name == "label" or name.endswith("_column") or ":" in value or "/" in value
        return value.strip() if names_code_or_data and name != "device" else value.strip().lower()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _person_as_the_unit(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"unit": "person"} | values if values.get("person_column") else values

    @pydantic.model_validator(mode="before")
    @classmethod
    def _rank_of_adapters(cls, values: dict[str, Any]) -> dict[str, Any]:
        is_unset = str(values.get("tune")).strip().lower() == "lora" and values.get("lora_rank") is None
        return values | {"lora_rank": _LORA_RANK} if is_unset else values

    @pydantic.field_validator(*BUILT_IN)
    @classmethod
    def _names_a_class(cls, value: str, info: pydantic.ValidationInfo) -> str:
        names = BUILT_IN[str(info.field_name)]
        if value not in names and ":" not in value:
            raise ValueError(f"input should be {', '.join(map(repr, names))} or package.module:Class")
        return value

    @pydantic.model_validator(mode="after")
    def _agree(self) -> Self:
        if self.epsilon is not None and self.noise_multiplier is not None:
            raise ValueError("give epsilon or noise-multiplier, not both")
        if not self.privacy and (self.epsilon is not None or self.noise_multiplier is not None):
            raise ValueError("privacy is off, so epsilon and noise-multiplier would have no effect")
        needs = {
            "compression auto": (self.compression == "auto", ["sketch_error", "least_bytes"]),
            "tune lora": (self.tune in (None, "lora"), ["lora_rank"]),
            "tune head or lora": (self.tune != "full", ["frozen_dtype"]),
            "noise shared": (self.noise == "shared", ["colluders", "secure_sum"]),
            "unit client": (self.unit == "client", ["clients_per_round", "cohorts", "local_batch_size", "local_lr"]),
            "cohorts cyclic": (self.cohorts == "cyclic", ["bands"]),
            "unit example": (self.unit == "example", ["redraw_partition"]),
            "unit example or person": (self.unit != "client", ["batch_size", "compressibility", "holdout"]),
            "unit person": (self.unit == "person", ["person_column"]),
            "privacy or a clip-norm": (self.privacy or self.clip_norm is not None, ["clip_quantile"]),
        }
        for setting, (holds, names) in needs.items():
            if not holds and (idle := [name for name in names if getattr(self, name)]):
                raise ValueError(f"{flag_name(idle[0])} goes only with {setting}")
        if self.compressibility and self.ledger:
            raise ValueError("compressibility is not private, so a ledger cannot pay for it")
        return self

    def as_mapping(self) -> dict[str, Any]:
        """What `parse` reads back."""
        return {flag_name(name): value for name, value in self.model_dump(mode="json", exclude_none=True).items()}

    def as_stored(self) -> dict[str, Any]:
        """The same, less what belongs to one command, and the number of examples where no sample rate needs it."""
        left_out = {*map(flag_name, OF_ONE_COMMAND), *["examples"] * (self.unit == "client")}
        return {key: value for key, value in self.as_mapping().items() if key not in left_out}

    def as_toml(self) -> str:
        """A file for `--config`."""
        return tomli_w.dumps({"format": FORMAT, **self.as_stored()})


def names_in(listed: str | None) -> list[str]:
    """The names in a setting that lists some, as a line of CSV: one that holds a comma is in quotation marks."""
    return [name.strip() for name in next(csv.reader([listed], skipinitialspace=True))] if listed else []


def _as_path(text: str) -> Path:
    """One that the file system can hold, and that a run's stored settings can name."""
    if not text.strip() or "\0" in text:
        raise ValueError("input should be a path")
    try:
        path = Path(text).expanduser()
        longest = max(len(part.encode()) for part in path.absolute().parts)
    except RuntimeError:
        raise ValueError("there is no such home folder") from None
    except UnicodeEncodeError:
        raise ValueError("a name in its path is not valid UTF-8") from None
    if longest > _LONGEST_NAME:
        raise ValueError(f"name too long: the limit is {_LONGEST_NAME} bytes")
    return path


def _listed(value: Any) -> str:
    names = names_in(value) if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not names or not all(str(name).strip() for name in names):
        raise ValueError("input should be names, separated by commas")
    csv.writer(line := io.StringIO(), lineterminator="").writerow(names)
    return line.getvalue()


def flag_name(name: str) -> str:
    return "schema" if name == "schema_file" else name.replace("_", "-")  # pydantic has taken the name `schema`


def is_switch(name: str) -> bool:
    return Settings.model_fields[name].annotation in (bool, bool | None)


def choices(name: str) -> tuple[str, ...]:
    if name in BUILT_IN:
        return tuple(BUILT_IN[name])
    annotation = Settings.model_fields[name].annotation
    literals = [option for option in (annotation, *get_args(annotation)) if get_origin(option) is Literal]
    return tuple(map(str, get_args(literals[0]))) if literals and name != "compression" else ()


def unknown_setting(key: str) -> FedsketchError:
    known = [*map(flag_name, Settings.model_fields), "no-privacy", "no-error-feedback", "config"]
    close = difflib.get_close_matches(flag_name(key).lstrip("-").lower(), known, 1)
    return FedsketchError(f"unknown setting {key!r}" + (f"; did you mean {close[0]!r}?" if close else ""))


def _named(values: Mapping[str, Any]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for key, value in values.items():
        name = key.strip().lower().replace("-", "_")
        name = "schema_file" if name == "schema" else name
        if name in ("no_privacy", "no_error_feedback") and isinstance(value, bool):
            name, value = name.removeprefix("no_"), not value
        if name not in Settings.model_fields:
            raise unknown_setting(key)
        if name in named:
            raise FedsketchError(f"setting {flag_name(name)!r} is given twice")
        named[name] = value
    return named


def parse(values: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Settings:
    """Settings from `values`, with `overrides` on top. An override replaces the whole choice of noise."""
    base, top = _named(values), _named(overrides or {})
    if top.get("privacy") is False or "epsilon" in top or "noise_multiplier" in top:
        base = {name: value for name, value in base.items() if name not in _PRIVACY_CHOICE}
    try:
        settings = Settings(**{**base, **top})
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        if first["loc"]:
            reason = f"{flag_name(str(first['loc'][0]))} = {first['input']!r}: {reason[0].lower()}{reason[1:]}"
        raise FedsketchError(reason) from None
    if settings.unit == "client":  # such a run does not store it, so a resumed one has nothing to compare it with
        settings.model_fields_set.discard("examples")
    return settings


def with_first_defaults(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run's stored settings, with the choices that release 0.1.0 made without storing them. Later runs store them."""
    values = dict(stored)
    if values.get("task") in OF_TEXT:
        values.setdefault("windows", "fixed")
    if values.get("compression") == "auto":
        values.setdefault("least-bytes", 0)
    has_cohorts = values.get("unit") == "client" and values.get("clients-per-round") != values.get("clients")
    if has_cohorts:
        values.setdefault("hash-rounds", 1)
    if has_cohorts and values.get("privacy") and values.get("noise") in ("worker", "shared"):
        values.setdefault("cohorts", "sampled")
    return values


def read_file(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise FedsketchError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise FedsketchError(f"cannot read the settings in {path}: {error}") from None
    if not values:
        raise FedsketchError(f"{path} holds no settings")
    is_a_runs = values.keys() >= _ALWAYS_STORED
    version = values.pop("format", FORMAT)
    if version != FORMAT:
        raise FedsketchError(f"{path} is in settings format {version!r}, and this release reads format {FORMAT}")
    return with_first_defaults(values) if is_a_runs else values
