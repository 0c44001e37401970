"""The classes that users get but never build. The reference shows them under this module's name."""

from lightning_cmi._report.certificate_search import CertifiedModel
from lightning_cmi._report.noise_search import NoiseSearch

__all__ = ["CertifiedModel", "NoiseSearch"]
