"""The reductions: nearest rows, k-th distance, balls, marking and least score.

`Searcher` runs them on one partition; the other modules merge them over a whole store or table.
"""
