"""The rules that run a layer on its shared weight, and record its gradient's factors."""
