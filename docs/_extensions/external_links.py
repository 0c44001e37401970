"""Links the names of torch, Lightning and torchmetrics to their manuals, without a network.

Intersphinx would download each manual's index at every build. This table does its job for the few
names that we use.
"""

from docutils import nodes

TORCH = "https://docs.pytorch.org/docs/stable"
LIGHTNING = "https://lightning.ai/docs/pytorch/stable"
TORCHMETRICS = "https://lightning.ai/docs/torchmetrics/stable"

#: The page of each name. The name is also its anchor there.
PAGES = {
    "torch.Tensor": f"{TORCH}/tensors.html",
}


def link(app, env, node, text):
    """Return a link for a reference that Sphinx could not resolve, or None if it is not listed."""
    name = node["reftarget"]
    if name not in PAGES:
        return None
    return nodes.reference("", "", text, internal=False, refuri=f"{PAGES[name]}#{name}")


def setup(app):
    """Hook into the resolution of references."""
    app.connect("missing-reference", link)
    return {"parallel_read_safe": True}
