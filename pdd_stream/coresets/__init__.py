"""`coreset`: rows that stand for all the others, chosen with the passes and k-means of `fit`.

- `rounds` samples the rows and chooses among them, as many at a time as the budget holds.
- `serving` is the pass that gives every row to its nearest chosen one, and draws the next sample.
- `sketches` shortens wide rows for the steps that only draw lots.
"""
