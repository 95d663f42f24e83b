"""The adapters for Accelerate, Lightning and the trainers."""
