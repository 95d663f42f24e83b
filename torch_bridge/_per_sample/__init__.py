"""The gradient of each example's own loss, whole or clipped and summed."""

from jaxattn._core.moved import keep_importable

keep_importable(__name__, {"verification": ("verify.verification", "Verification")})
