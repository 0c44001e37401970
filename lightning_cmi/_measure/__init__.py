"""From a step to its terms: the engines, their checks, the choice between them, and combining processes."""
