"""Links the classes of torch, Lightning and torchmetrics to their manuals, without a network.

Intersphinx would download each manual's index at every build. This table does its job for the few
classes that we name. The build warns of a class that is missing here.
"""

from docutils import nodes

TORCH = "https://docs.pytorch.org/docs/stable"
LIGHTNING = "https://lightning.ai/docs/pytorch/stable/api"
TORCHMETRICS = "https://lightning.ai/docs/torchmetrics/stable"

#: The page of each class, by the class's anchor on that page. In it, {} stands for the anchor.
PAGES = {
    "torch.Tensor": TORCH + "/tensors.html",
    "torch.nn.GroupNorm": TORCH + "/generated/{}.html",
    "torch.nn.Module": TORCH + "/generated/{}.html",
    "torch.optim.Optimizer": TORCH + "/optim.html",
    "torch.optim.SGD": TORCH + "/generated/{}.html",
    "torch.utils.data.DataLoader": TORCH + "/data.html",
    "torch.utils.data.Dataset": TORCH + "/data.html",
    "torch.utils.data.Sampler": TORCH + "/data.html",
    "torch.utils.data.Subset": TORCH + "/data.html",
    "lightning.pytorch.callbacks.Callback": LIGHTNING + "/{}.html",
    "lightning.pytorch.core.LightningModule": LIGHTNING + "/{}.html",
    "lightning.pytorch.trainer.trainer.Trainer": LIGHTNING + "/{}.html",
    "torchmetrics.Metric": TORCHMETRICS + "/references/metric.html",
    "torchmetrics.MetricCollection": TORCHMETRICS + "/pages/overview.html",
}


def package_and_class(path):
    """The two ends of a dotted path. They are the same wherever a package exports the class."""
    parts = path.split(".")
    return parts[0].removeprefix("pytorch_"), parts[-1]


URLS = {package_and_class(name): f"{page.format(name)}#{name}" for name, page in PAGES.items()}


def link(app, env, node, text):
    """Return a link for a reference that Sphinx could not resolve, or None if it is not listed."""
    url = URLS.get(package_and_class(node["reftarget"]))
    if url is None:
        return None
    return nodes.reference("", "", text, internal=False, refuri=url)


def setup(app):
    """Hook into the resolution of references."""
    app.connect("missing-reference", link)
    return {"parallel_read_safe": True}
