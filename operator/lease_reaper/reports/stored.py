"""The parts that all stored resources share: a base model, value types, and a forgiving reader."""

import copy
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    ValidationError,
)
from pydantic.alias_generators import to_camel

from lease_reaper.views.documents import Document, moment, timestamp


def _check_time(text: str) -> str:
    """Accept only a time that can be parsed and then printed again."""
    try:
        timestamp(moment(text))
    except OverflowError as error:
        raise ValueError("the time is out of range") from error
    return text


Time = Annotated[str, AfterValidator(_check_time)]
# The union keeps a whole number whole, so that 1 is not written as 1.0.
Amount = NonNegativeInt | Annotated[FiniteFloat, Field(ge=0)]


class Stored(BaseModel):
    """A part of a resource. Its JSON is in camelCase, and keeps fields of later releases."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, extra="allow")

    def to_json(self) -> Document:
        return self.model_dump(by_alias=True, exclude_unset=True, exclude_none=True)


class StoredResource(Stored):
    """A whole Kubernetes object."""

    api_version: str = ""
    kind: str = ""
    metadata: dict[str, Any] = Field(default_factory=dict)

    @property
    def place(self) -> tuple[str, str]:
        return self.metadata["namespace"], self.metadata["name"]


Model = TypeVar("Model", bound=Stored)


def read_without_damaged_values(model: type[Model], stored: Document) -> Model:
    """Validate a stored object, leaving out each value that fails validation."""
    body = stored
    while True:
        try:
            return model.model_validate(body)
        except ValidationError as error:
            body = copy.deepcopy(stored) if body is stored else body
            _delete(body, error.errors()[0]["loc"])


def _delete(container: Any, path: Sequence[str | int]) -> None:
    """Delete the value at a path. Pydantic ends some paths with a type's name, which is ignored."""
    step, *rest = path
    value = container[step]
    if rest and (rest[0] in value if isinstance(value, dict) else isinstance(rest[0], int)):
        _delete(value, rest)
    else:
        del container[step]
