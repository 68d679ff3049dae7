"""A user's function: what it implements, what it supports, and how its tensors differ from ours."""
