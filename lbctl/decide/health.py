"""Turns a backend's probe results into its health."""

from typing import Literal, NamedTuple

from lbctl.config.check import Check

Health = Literal["unknown", "up", "down"]

MAX_DOUBLINGS = 5
STEADY_SECONDS = 60
STEADY_INTERVALS = 30


class Standing(NamedTuple):
    health: Health = "unknown"
    since: float = 0.0
    reason: str = "not checked yet"
    flaps: int = 0  # how often in a row it fell again soon after recovering
    recovered: bool = False  # it has been down before
    fell: bool = False  # it is down, and was up before that
    streak: int = 0  # results in a row: passes above zero, failures below
    confirmed: bool = False  # this daemon has seen it pass


def passes_needed(standing: Standing, check: Check) -> int:
    """Doubles with each flap, until the extra wait reaches `max_hold`."""
    doubled = check.rise << min(standing.flaps, MAX_DOUBLINGS)
    return min(doubled, check.rise + int(check.max_hold / check.interval))


def after_pass(standing: Standing, check: Check, detail: str, now: float) -> Standing:
    streak = max(standing.streak, 0) + 1
    if standing.health == "up":
        return standing._replace(streak=streak, confirmed=True, reason=detail)
    if streak >= (needed := passes_needed(standing, check)):
        recovered = standing.health == "down"
        return Standing("up", now, detail, standing.flaps, recovered, False, streak, True)
    if streak >= check.rise:
        reason = f"held down for flapping: {streak} of {needed} passes"
        return standing._replace(streak=streak, reason=reason)
    return standing._replace(streak=streak)


def after_failure(standing: Standing, check: Check, cause: str, now: float) -> Standing:
    streak = min(standing.streak, 0) - 1
    if standing.health == "down":
        return standing._replace(streak=streak, reason=cause)
    # A backend that passes and fails by turns must not stay unknown: its service waits for it.
    undecided_for_long = standing.health == "unknown" and standing.streak > 0
    if -streak < check.fall and not undecided_for_long:
        return standing._replace(streak=streak)
    steady = now - standing.since > max(STEADY_SECONDS, STEADY_INTERVALS * check.interval)
    flaps = standing.flaps + 1 if standing.recovered and not steady else 0
    return Standing("down", now, cause, flaps, True, standing.health == "up", streak)


def is_firsthand(standing: Standing, check: Check) -> bool:
    """Whether the latest probes bear the health out. It may have been inherited."""
    if standing.health == "up":
        return standing.streak > 0
    return standing.streak < 0 or standing.streak >= check.rise


def after_verdict(standing: Standing, health: Health, reason: str, now: float) -> Standing:
    """For a verdict of the fleet's, whose checkers have already counted rise, fall and flaps."""
    if health == standing.health:
        return standing._replace(reason=reason)
    recovered = "down" in (health, standing.health)
    return Standing(health, now, reason, 0, recovered, fell=standing.health == "up")
