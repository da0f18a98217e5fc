"""What the tables of the matrix file are made of."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from quantgate.matrix.sampling import Sampling

Name = Annotated[str, Meta(pattern=r"^\w[\w.-]{0,63}\Z")]
Text = Annotated[str, Meta(min_length=1)]
Texts = Annotated[list[Text], Meta(min_length=1)]
Count = Annotated[int, Meta(ge=1)]
Index = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(gt=0, le=1e7)]
Share = Annotated[float, Meta(ge=0, le=1)]


class Table(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Sampled(Table, frozen=True, kw_only=True):
    """A table with sampling keys."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0

    def sampling_with(self, **more: Any) -> Sampling:
        return Sampling(**{name: getattr(self, name) for name in Sampled.__struct_fields__} | more)


def as_list(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value
