"""Splits a batch into examples, and joins the auxiliary outputs of their losses."""
