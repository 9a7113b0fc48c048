"""Checkpoints: one safetensors file, keyed by leaf path.

`file` has `save` and `load`. A file's `header` says what tree was saved, `reading` fits
that to the tree that is asked for, `arrays` converts each array, and `disk` replaces a
file atomically. Only `v1` knows how the first format differs from today's.
"""
