"""Checkpoints: one safetensors file, keyed by leaf path.

`file` has `save` and `load`. A file's `header` says what tree was saved, `reading` fits
that to the tree that is asked for, `arrays` converts each array, and `disk` replaces a
file atomically. States of earlier releases go through `added` and `rereading`, and only
`v1` knows what else is peculiar to the first format. `plain` and `rebuild` serve `fit`.
"""
