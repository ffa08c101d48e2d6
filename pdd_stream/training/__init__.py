"""The steps that `fit`, `condense`, `update` and `coreset` share. Each returns data.

options      the checked options of each verb
passes       passes over the input, and how they share the memory budget
clock        whether `fit` is temporal, and what it keeps of a row's past
sampling     the first pass: a uniform sample of the rows
checks       columns that cannot be learned, and warnings about the data
dependence   copies of rows, and rows in an order such as time
split        rows to learn from, and rows to set the threshold
scaling      each column's centre and divisor
calibration  the scores of held-out rows, and the threshold that they give
kmeans       typical rows by k-means, and rare ones farthest first
blend        a detector of `fit` from its rows
temporal     a detector of a temporal model
rare_rows    the second pass of `fit`, for what the sample missed
census       the first steps of `coreset` and `deduplicate`: their input, its classes and its scale
quotas       how many rows of a coreset each class gets
candidates   the passes of `coreset`, which draw the rows to choose from and weigh those chosen
survivors    near-duplicates among rows in memory, dropped in order
assignment   each row's nearest chosen row, and the weights that those receive
"""
