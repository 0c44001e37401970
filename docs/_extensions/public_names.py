"""Keeps the package's private bases, and the methods that only a framework calls, off the pages."""

#: Lightning, torch or the package itself uses these members. So it does every `on_...` hook.
PLUMBING = {"forward", "key", "keys", "possible_keys", "sampler", "setup", "teardown"}


def skip_plumbing(app, what, name, member, skip, options):
    """Leave out hooks, and attributes: a class's docstring describes those that a user reads."""
    is_attribute = not callable(member) and not isinstance(member, property)
    if name.startswith("on_") or name in PLUMBING or is_attribute:
        return True
    return None  # autodoc decides


def show_public_base(app, name, cls, options, bases):
    """Name the nearest base from another package, such as Lightning's `Callback`, as the base."""
    bases[:] = [
        next(base for base in cls.__mro__ if not base.__module__.startswith("lightning_cmi"))
    ]


def setup(app):
    """Hook into autodoc."""
    app.connect("autodoc-skip-member", skip_plumbing)
    app.connect("autodoc-process-bases", show_public_base)
    return {"parallel_read_safe": True}
