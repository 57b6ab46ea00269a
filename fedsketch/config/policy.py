"""site.toml: a site's own data, and the runs that it accepts. No server can change any of it."""

from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

import pydantic
import tomli_w
from pydantic import Field

from fedsketch.errors import FedsketchError
from fedsketch.federation.roster import FORMAT, Stored
from fedsketch.privacy.accounting import rounded_up
from fedsketch.privacy.ledger import Trust
from fedsketch.privacy.plan import Plan
from fedsketch.privacy.secure_sum import MOST_MEMBERS
from fedsketch.privacy.units import UNITS
from fedsketch.settings import BUILT_IN, OWN_FILES, Settings
from fedsketch.tasks.registry import BUILT_IN as PUBLIC_TASKS

FILE, LEDGER = "site.toml", "site.ledger"
_TRUSTS = ("nobody", "secure-sum", "server")
_MOST_DELTA = 1e-4
_NEEDED = {"secure-sum": "a secure sum", "server": "a server that is trusted to follow the protocol"}


class Site(Stored):
    """Paths are relative to the site's folder."""

    model_config = pydantic.ConfigDict(alias_generator=lambda name: name.removesuffix("_file").replace("_", "-"))

    data_dir: str | None = Field(None, description="The file or folder that holds this site's data.")
    encoding: str | None = Field(None, description="Of its tables or texts, unless they are UTF-8.")
    columns: list[str] = Field([], description="The columns that a run may use. Their names are shown to the server.")
    schema_file: str | None = Field(None, description="For pictures, and for models with a schema: the one accepted.")
    unit: Literal["example", "person", "client"] = Field("example", description="The least that a run must protect.")
    person_column: str | None = Field(None, description="The column that says whose each row is.")
    device: str = Field("auto", description="auto, cpu, cuda or cuda:N.")
    microbatch: int | None = Field(None, ge=1, description="The examples in one pass; 288 unless it is set.")
    largest_message_mb: int = Field(2000, ge=1, description="From the server. Its first holds the whole model.")

    tasks: list[str] = Field([*OWN_FILES, *PUBLIC_TASKS], description="Own code is named as package.module:function.")
    models: list[str] = Field(["built-in"], description="Name a pretrained one, or built-in ones singly.")
    context: int = Field(512, ge=4, description="The most tokens of a text that a pretrained model may read.")
    plug_ins: list[str] = Field([], description="Methods, optimizers and partitions, as package.module:name.")
    trust: Trust = Field("secure-sum", description="Whose noise may count beside ours: nobody, secure-sum or server.")
    epsilon: float = Field(gt=0, description="The most for one run. The ledger has the limit over all runs.")
    smallest_cohort: int = Field(2, ge=2, le=MOST_MEMBERS, description="The fewest sites in a secure sum.")
    colluders: int = Field(
        1, ge=1, lt=MOST_MEMBERS, description="The fewest sites that a secure sum must allow to side with the server."
    )

    @pydantic.model_validator(mode="after")
    def _person_column_is_no_input(self) -> Self:
        if self.person_column in self.columns:
            raise ValueError("columns must not list the person column")
        return self

    def write(self, path: Path) -> None:
        """With a line of explanation for each setting, and those that are not set as comments."""
        lines = [f"format = {FORMAT}\n"]
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            setting = f"# {field.alias} =\n" if value is None else tomli_w.dumps({str(field.alias): value})
            lines.append(f"\n# {field.description}\n{setting}")
        path.write_text("".join(lines), encoding="utf-8")

    def require_accepted(self, asked: Settings, plan: Plan, delta: float) -> None:
        """Refuses a run that does not fit. This reads no data and imports no code, so the server may be told why."""
        if asked.task not in self.tasks:
            raise FedsketchError(f"this site does not accept task {asked.task}")
        is_built_in = "/" not in (asked.model or "")
        if asked.model not in self.models and not (is_built_in and "built-in" in self.models):
            raise FedsketchError(f"this site does not accept model {asked.model}")
        if asked.text_column and not (asked.context and asked.context <= self.context):
            raise FedsketchError(f"this site accepts a context of at most {self.context} tokens")
        for name in (*BUILT_IN, "partition"):
            if ":" in (value := getattr(asked, name)) and value not in self.plug_ins:
                raise FedsketchError(f"this site does not accept {name} {value}")
        if self.columns and asked.task in OWN_FILES and asked.task != "csv":
            raise FedsketchError(f"this site holds tables, which task {asked.task} must not read")
        if asked.windows == "fixed" and plan.protected.within_client:
            raise FedsketchError("this site does not accept fixed windows, which protect a passage far less")
        if list(UNITS).index(plan.unit) < list(UNITS).index(self.unit):
            raise FedsketchError(f"this site protects each {self.unit}, and the run only each {plan.unit}")
        self._require_guarantee(plan, delta)

    def _require_guarantee(self, plan: Plan, delta: float) -> None:
        if plan.noise is None or plan.is_void:
            raise FedsketchError("this site takes part only in private runs with secret noise")
        if _TRUSTS.index(needed := plan.mechanism.trust) > _TRUSTS.index(self.trust):
            raise FedsketchError(f"this run needs {_NEEDED[needed]}, and this site's trust is {self.trust}")
        if plan.mechanism.counts_colluders and (fewest := plan.min_clients(plan.clients)) < self.smallest_cohort:
            raise FedsketchError(f"a sum may have only {fewest} sites, and this site needs {self.smallest_cohort}")
        if plan.mechanism.counts_colluders and plan.colluders < self.colluders:
            raise FedsketchError(f"the run allows for {plan.colluders} colluder(s), and this site for {self.colluders}")
        if (epsilon := self.epsilon_of(plan, delta)) > self.epsilon:
            raise FedsketchError(
                f"this run's epsilon is {rounded_up(epsilon)} at delta {delta:g} for each {self.unit}; "
                f"this site accepts {self.epsilon:g}"
            )
        if plan.delta > max(delta, _MOST_DELTA):  # the run's summary states its epsilon at that delta
            raise FedsketchError(f"this site accepts no delta above {max(delta, _MOST_DELTA):g}")

    def epsilon_of(self, plan: Plan, delta: float) -> float:
        """For this site's unit, and at its delta: a server's large one would make any epsilon look small.

        A part of a larger unit can turn that unit's clipped sum round, which is twice the bound away.
        """
        if plan.unit == self.unit:
            return replace(plan, delta=delta).epsilon() or 0
        return replace(plan, delta=delta, sample_rate=1.0).epsilon_with(plan.mechanism.secret_share() / 2)
