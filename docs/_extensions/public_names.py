"""Tidies what autodoc writes: no private classes, and no methods that only a framework calls."""

from docutils import nodes
from sphinx.addnodes import pending_xref

#: Lightning, torch or the package itself uses these members. So it does every `on_...` hook.
PLUMBING = {"forward", "key", "keys", "possible_keys", "sampler", "setup", "teardown"}

#: The public name to show for each private path that is in the type hints of public names.
PUBLIC_TYPES = {
    "lightning_cmi.metrics._collection.RunMetrics": "torchmetrics.MetricCollection",
    "lightning_cmi._report.certificate_search.CertifiedModel": "unexported.CertifiedModel",
    "lightning_cmi._report.noise_search.NoiseSearch": "unexported.NoiseSearch",
    "lightning_cmi.study._report.Report": "lightning_cmi.study.Report",
}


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


def show_public_types(app, doctree):
    """Point each reference to one of `PUBLIC_TYPES` to its public class."""
    for reference in doctree.findall(pending_xref):
        if public := PUBLIC_TYPES.get(reference["reftarget"]):
            reference["reftarget"] = public
            reference[:] = [nodes.Text(public.rpartition(".")[2])]


def put_return_type_after_returns(app, doctree):
    """Autodoc adds the field "Return type" last, which would set it after "Raises"."""
    for fields in doctree.findall(nodes.field_list):
        by_name = {field[0].astext(): field for field in fields}
        if {"Returns", "Return type"} <= by_name.keys():
            fields.remove(by_name["Return type"])
            fields.insert(fields.index(by_name["Returns"]) + 1, by_name["Return type"])


def setup(app):
    """Hook into autodoc."""
    app.connect("autodoc-skip-member", skip_plumbing)
    app.connect("autodoc-process-bases", show_public_base)
    app.connect("doctree-read", show_public_types)
    app.connect("doctree-read", put_return_type_after_returns)
    return {"parallel_read_safe": True}
