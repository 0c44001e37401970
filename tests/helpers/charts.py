"""Reads the layout of TensorBoard's custom charts back from a run's event file."""

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout


def charts(folder):
    """For each category's title, the keys of each of its charts, in the order in which they show.

    A chart with a band has three keys. TensorBoard shows "Margin" charts from last to first.
    """
    (event,) = EventAccumulator(str(folder)).Reload().Tensors("custom_scalars__config__")
    found = {}
    for category in Layout.FromString(event.tensor_proto.string_val[0]).category:
        multiline = [tuple(x.multiline.tag) for x in category.chart if x.multiline.tag]
        series = [one for x in reversed(category.chart) for one in x.margin.series]
        margin = [tuple(dict.fromkeys([x.value, x.lower, x.upper])) for x in series]
        found[category.title] = multiline + margin
    return found
