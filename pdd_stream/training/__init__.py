"""The steps of the verbs. Each returns data, and the verb's own file says in what order they run.

Every verb searches with `search.Index`, and `model.calibration` turns any scores into a threshold.

For several verbs:

options      the checked options
passes       passes over the input, and how they share the memory budget
sampling     a uniform sample of the input's rows, and their counts
checks       columns that cannot be learned, and warnings about the data and the threshold
dependence   copies of rows, and rows in an order such as time
split        rows to learn from, and rows to set the threshold
scaling      each column's centre and divisor
kmeans       typical rows by k-means, and rare ones farthest first

For `fit`:

clock        whether the model is temporal, and what it keeps of a row's past
rare_rows    reading the rows, once or twice, for the sample and for what it misses
groups       the rows of each detector
blend        a detector that judges each row alone
conditions   its regression on the columns that are causes
rule         the constants of its blend rule
temporal     a detector that also judges each row's past
clusters     remote clusters among the training rows, which are reported

For `condense`, `update` and the estimators:

preparation  from a table to scaled training rows, and from prototypes to a calibrated model
updating     opening, checking and scoring the old and the new rows of `update`

For `coreset` and `deduplicate`:

subsets      their input, each row's nearest chosen row, the weights and the output
quotas       how many rows of a coreset each class gets
candidates   the passes of `coreset`, and its choice among the rows that they draw
survivors    near-duplicates among rows in memory, dropped in order
"""
