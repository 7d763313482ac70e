"""Local time. Daily and weekly seasons follow the wall clock, so a date input is its local time.

A model records the zone of its training table, and the dates of later tables are converted to that zone.
"""

import datetime
from collections.abc import Sequence

import numpy as np
import pandas as pd

from . import dates

#: An IANA name; or the UTC offsets, in minutes, of dates whose zone had no name; or None for dates without a zone.
type TimeZone = str | Sequence[int] | None

_DAYLIGHT_SAVING_MINUTES = 60


def infer_time_zone(tzinfo: datetime.tzinfo | None, utc_offsets: np.ndarray) -> TimeZone:
    """The zone of a training column. Offsets that differ by more than daylight saving share only UTC."""
    name = getattr(tzinfo, "key", None) or getattr(tzinfo, "zone", None)  # zoneinfo or pytz
    if name is not None:
        return str(name)
    distinct = np.unique(utc_offsets[~np.isnan(utc_offsets)])
    if not len(distinct):
        return None
    if not distinct.any() or np.ptp(distinct) > _DAYLIGHT_SAVING_MINUTES:
        return "UTC"
    return distinct.astype(int).tolist()


def convert_to_zone(days: np.ndarray, utc_offsets: np.ndarray, time_zone: TimeZone) -> np.ndarray:
    """The wall-clock days in `time_zone` of each date, or NaN if they cannot be known. A naive date is local."""
    has_offset = ~np.isnan(utc_offsets)
    if time_zone is None or not has_offset.any():
        return days
    utc_days = dates.add_minutes(days, -utc_offsets)
    if isinstance(time_zone, str):
        local_days = dates.to_days(dates.to_timestamps(utc_days).tz_localize("UTC").tz_convert(time_zone))
        return np.where(has_offset, local_days, days)
    is_local = ~has_offset | np.isin(utc_offsets, time_zone)
    if len(time_zone) > 1:  # The dates of the clock changes are unknown.
        return np.where(is_local, days, np.nan)
    is_clock_change = (np.abs(utc_offsets - time_zone[0]) <= _DAYLIGHT_SAVING_MINUTES) & (utc_offsets != 0)
    return np.where(is_local | is_clock_change, days, dates.add_minutes(utc_days, np.array(time_zone[0])))


def localize(wall_clock: pd.DatetimeIndex, time_zone: str | datetime.tzinfo) -> pd.DatetimeIndex:
    """A repeated wall-clock time takes its first occurrence, and a skipped one moves forward."""
    return wall_clock.tz_localize(time_zone, ambiguous=np.ones(len(wall_clock), bool), nonexistent="shift_forward")
