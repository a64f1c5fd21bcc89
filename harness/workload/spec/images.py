"""Generated images, as a workload file declares them."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from cbench.harness.workload.requests import ImageSize
from cbench.harness.workload.spec.units import Positive, SpecModel, Whole

MAX_PIXELS = 1 << 26  # in one request, and in all of a class's sizes together. As a JPEG of noise, that is 40 MB

_Side = Annotated[Whole, Field(ge=1, le=8192)]
_Count = Annotated[Whole, Field(ge=0, le=255)]


class Size(SpecModel):
    width: _Side
    height: _Side
    weight: Positive = 1.0


class CountRange(SpecModel):
    min: _Count
    max: _Count


def _as_range(count: object) -> object:
    return count if isinstance(count, dict | CountRange) else {"min": count, "max": count}


class Images(SpecModel):
    width: _Side | None = None
    height: _Side | None = None
    sizes: list[Size] | None = Field(None, min_length=1, max_length=100, description="Each image has one of these.")
    count: Annotated[CountRange, BeforeValidator(_as_range, int | CountRange)] = Field(
        1, validate_default=True, description="In each request: a number, or a range like {min: 0, max: 4}."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.width, self.height).count(None) != (2 if self.sizes else 0):
            raise ValueError("needs width and height, like {width: 1280, height: 720}, or else a list of sizes")
        if self.count.min > self.count.max:
            raise ValueError("count.min must not be above count.max")
        areas = [width * height for width, height in self.weights]
        if max(sum(areas), max(areas) * self.count.max) > MAX_PIXELS:
            raise ValueError(f"a request's images, and all sizes together, may have at most {MAX_PIXELS:,} pixels")
        return self

    @property
    def weights(self) -> dict[ImageSize, float]:
        weights: dict[ImageSize, float] = {}
        for size in self.sizes or [Size(width=self.width, height=self.height)]:
            key = ImageSize(size.width, size.height)
            weights[key] = weights.get(key, 0) + size.weight
        return weights

    def describe(self) -> str:
        count = " to ".join(map(str, dict.fromkeys([self.count.min, self.count.max])))
        return f"{count} of {' or '.join(f'{width} × {height}' for width, height in self.weights)}"
