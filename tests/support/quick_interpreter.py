"""Halves the time that Triton's interpreter takes, without changing what it computes.

The interpreter patches `triton.language` at a launch, and again at every call of one device
function from another. It also checks each integer operation for overflow, through an assertion
that it then ignores.
"""

import dataclasses


def install():
    from triton.runtime import interpreter

    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    seen = set()

    def patch_once(fn):
        # What gets patched depends only on which of these two names the function's module has.
        key = "tl" in fn.__globals__, "core" in fn.__globals__
        if key not in seen:
            seen.add(key)
            return patch(fn)

    def launch_afresh(self, *args, **kwargs):
        seen.clear()
        try:
            return launch(self, *args, **kwargs)
        finally:
            seen.clear()

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
