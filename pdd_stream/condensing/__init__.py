"""Choosing prototypes: CPDD, Fast CPDD, pruning, the choice of theta, and updates.

`api` takes the user's options, `fitting` makes one model at one theta, and `cpdd` and `fast`
follow Figures 1 and 3 of Angiulli's paper.
"""
