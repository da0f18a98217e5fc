"""Token ids that carry their prompt's images. Engines import this, so it needs no library."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from io import BytesIO
from typing import Any


@dataclass(frozen=True)
class Image:
    """The bytes of an image file."""

    # A hash of what it shows.
    key: str
    data: bytes = field(compare=False, repr=False)

    def opened(self) -> Any:
        """As a Pillow image in RGB, turned as its camera says."""
        from PIL import Image, ImageOps

        return ImageOps.exif_transpose(Image.open(BytesIO(self.data))).convert("RGB")


class WithImages(tuple[int, ...]):
    """Token ids with one placeholder for each image, which the engine's own processor expands.

    Joining and slicing keep the images, so that no step can drop them unnoticed.
    """

    images: tuple[Image, ...] = ()

    @classmethod
    def of(cls, tokens: Sequence[int], images: Sequence[Image]) -> tuple[int, ...]:
        if not images:
            return tuple(tokens)
        found = cls(tokens)
        found.images = tuple(images)
        return found

    def __add__(self, more: Any) -> Any:
        return self.of([*self, *more], self.images)

    def __radd__(self, before: Any) -> Any:
        return self.of([*before, *self], self.images)

    def __getitem__(self, at: Any) -> Any:
        part: Any = super().__getitem__(at)
        return self.of(part, self.images) if isinstance(at, slice) else part

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and images_of(other) == self.images

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((*self, self.images))


def images_of(tokens: object) -> tuple[Image, ...]:
    return tokens.images if isinstance(tokens, WithImages) else ()


def as_plain_data(tokens: Sequence[int]) -> list[int | str]:
    """All that a hash of a prompt must cover."""
    return [*tokens, *(image.key for image in images_of(tokens))]
