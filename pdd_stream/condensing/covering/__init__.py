"""One cover at one theta, by `cpdd` or `fast_cpdd`: Figures 1 and 3 of Angiulli's paper.

`stages` takes a `problem` to `prototypes` by either. They share `marking` and `greedy`.
"""
