"""The features of a date, in torch, so that an exported model makes them too."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_DAY = 86400  # seconds
_YEAR = 365.2425  # days


def informative_parts(seconds: Tensor, days_for_seasons: float) -> tuple[str, ...]:
    """Returns the features worth making of these dates: a cycle only if they cover enough of it, and no constant."""
    present = seconds[~seconds.isnan()]
    days = float(present.max() - present.min()) / _DAY if len(present) else 0
    is_covered = {
        "years": days >= 1,
        "season_sin": days > days_for_seasons,
        "season_cos": days > days_for_seasons,
        "day": days > 58,
        "weekday": days > 12,
        "hour": True,
    }
    names = [name for name in is_covered if is_covered[name]]
    values = date_features(present, names, 0.0)
    varies = values.ne(values[:1]).any(0).tolist()
    return tuple(itertools.compress(names, varies)) or ("years",)


def date_features(seconds: Tensor, parts: Sequence[str], start: float) -> Tensor:
    """Turns float64 seconds since 1970 into float32 [row, part]. `years` are counted from `start`."""

    def constant(value: float) -> Tensor:  # ONNX would round a plain number to float32.
        return torch.tensor(value, dtype=torch.float64)

    def floor_divide(values: Tensor, divisor: float) -> Tensor:
        return (values / constant(divisor)).floor()

    def season_angle() -> Tensor:
        return 2 * math.pi * (days / constant(_YEAR) - floor_divide(days, _YEAR)).float()

    def day_of_month() -> Tensor:
        # This counts in eras of 400 years, whose years begin in March so that the leap day comes last.
        of_era = days + 719468 - 146097 * floor_divide(days + 719468, 146097)
        without_leaps = of_era - floor_divide(of_era, 1460) + floor_divide(of_era, 36524) - floor_divide(of_era, 146096)
        year = floor_divide(without_leaps, 365)
        of_year = of_era - 365 * year - floor_divide(year, 4) + floor_divide(year, 100)
        month = floor_divide(5 * of_year + 2, 153)
        return of_year - floor_divide(153 * month + 2, 5) + 1

    days = floor_divide(seconds, _DAY)
    makers: dict[str, Callable[[], Tensor]] = {
        "years": lambda: (seconds - constant(start)) / constant(_DAY * _YEAR),
        "season_sin": lambda: season_angle().sin(),
        "season_cos": lambda: season_angle().cos(),
        "day": day_of_month,
        "weekday": lambda: days + 3 - 7 * floor_divide(days + 3, 7),  # from Monday
        "hour": lambda: (seconds - days * _DAY) / 3600,
    }
    return torch.stack([makers[part]().float() for part in parts], 1)
