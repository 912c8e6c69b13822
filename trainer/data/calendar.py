"""The features of a date, in torch, so that an exported model makes them too."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_DAY, _YEAR = 86400, 365.2425


def parts_for(seconds: Tensor) -> tuple[str, ...]:
    """Those that the dates can teach: a cycle only if they go round it, and none that never changes."""
    present = seconds[~seconds.isnan()]
    days = float(present.max() - present.min()) / _DAY if len(present) else 0
    wanted = {"years": days >= 1, "season_sin": days > 360, "season_cos": days > 360, "day": days > 58}
    wanted |= {"weekday": days > 12, "hour": True}
    names = [name for name, is_wanted in wanted.items() if is_wanted]
    varies = (values := date_features(present, names, 0.0)).ne(values[:1]).any(0).tolist()
    return tuple(name for name, does in zip(names, varies, strict=True) if does) or ("years",)


def date_features(seconds: Tensor, parts: Sequence[str], start: float) -> Tensor:
    """From float64 seconds since 1970 to float32 [row, part]. `years` are counted from `start`."""

    def constant(value: float) -> Tensor:  # ONNX would round a plain number to float32
        return torch.tensor(value, dtype=torch.float64)

    def over(values: Tensor, divisor: float) -> Tensor:
        return (values / constant(divisor)).floor()

    def turn() -> Tensor:
        return 2 * math.pi * (days / constant(_YEAR) - over(days, _YEAR)).float()

    def day_of_month() -> Tensor:  # in a calendar of 400-year eras whose years begin in March
        of_era = days + 719468 - 146097 * over(days + 719468, 146097)
        year = over(of_era - over(of_era, 1460) + over(of_era, 36524) - over(of_era, 146096), 365)
        of_year = of_era - 365 * year - over(year, 4) + over(year, 100)
        return of_year - over(153 * over(5 * of_year + 2, 153) + 2, 5) + 1

    days = over(seconds, _DAY)
    makers: dict[str, Callable[[], Tensor]] = {
        "years": lambda: (seconds - constant(start)) / constant(_DAY * _YEAR),
        "season_sin": lambda: turn().sin(),
        "season_cos": lambda: turn().cos(),
        "day": day_of_month,
        "weekday": lambda: days + 3 - 7 * over(days + 3, 7),  # from Monday
        "hour": lambda: (seconds - days * _DAY) / 3600,
    }
    return torch.stack([makers[part]().float() for part in parts], 1)
