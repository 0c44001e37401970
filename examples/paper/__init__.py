"""The four experiments of Haghifam et al. (2020)."""
