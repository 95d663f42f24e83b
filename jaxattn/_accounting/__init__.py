"""The privacy budget, epsilon, calibration and the report, for both engines."""
