"""`condense`, stage by stage.

1. `api` takes the user's options, and `diagnostics` warns of unfit data.
2. `theta` chooses k and theta, unless they are given.
3. `covering` holds the paper's two algorithms, `cpdd` and `fast_cpdd`.
4. `finishing` prunes or fills the cover, and makes the model.

`extending` takes a model through the last two stages again, for new rows.
"""
