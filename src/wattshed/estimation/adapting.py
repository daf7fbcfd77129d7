"""A profile from a file, fitted to the devices that are really here."""

from collections.abc import Mapping
from math import exp, hypot, log

from msgspec.structs import replace

from wattshed.estimation.factors import Factors
from wattshed.model.device import Device
from wattshed.model.gpu_specs import find_gpu
from wattshed.model.profile import Curve, Point, Profile


def adapt(
    profile: Profile, devices: Mapping[str, Device], speeds: Factors, powers: Factors
) -> Profile:
    """`devices` has one of each type that the job may use. Types that the file lacks are scaled."""
    found = {name: _curve_for(profile, device) for name, device in devices.items()}
    if len(found) == len(profile.curves) and all(
        c and c is profile.curves.get(n) for n, c in found.items()
    ):
        return profile
    row = {name: log(curve.points[0].speed) for name, curve in profile.curves.items()}
    draws = {name: curve.points[0].power_w for name, curve in profile.curves.items()}
    watts = {name: log(power_w) for name, power_w in draws.items() if power_w}

    def scaled(name: str) -> Point:
        power_w = exp(powers.fill(watts, name)) if watts and devices[name].is_gpu else None
        return Point(exp(speeds.fill(row, name)), None, power_w)

    sigma = hypot(max(curve.sigma for curve in profile.curves.values()), speeds.sigma)
    curves = {name: curve or Curve((scaled(name),), sigma) for name, curve in found.items()}
    return replace(profile, curves=curves)


def _curve_for(profile: Profile, device: Device) -> Curve | None:
    curve = profile.curves.get(device.type)
    if curve is None and not device.is_slice and (spec := find_gpu(device.type)):
        curve = next((c for name, c in profile.curves.items() if find_gpu(name) == spec), None)
    if curve is None or device.limit_w is None or device.is_slice:
        return curve
    # The queue never goes above the limit that it found, so the nearest point is the default.
    found_w, default = device.limit_w, curve.points[0]
    if default.limit_w is None or default.limit_w <= found_w:
        return curve
    first = min(curve.points, key=lambda point: abs((point.limit_w or 0.0) - found_w))
    lower = [p for p in curve.points if p is not first and (p.limit_w or found_w) < found_w]
    return replace(curve, points=(first, *lower))
