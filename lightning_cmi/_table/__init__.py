"""Finished runs, as Table 1 and Figure 1 of Haghifam et al. (2020)."""
