"""Looking at a finished model from outside.

verify       checks a model's promises against its training data
brute_force  its plain distance loops
evaluate     measures a model on labelled rows
report       writes a page about a model, from the HTML templates here and the files below
overview     the counts, samples and highest scores of the data
plots        Matplotlib's three figures of those
timelines    the incidents, with a timeline for each group and traces of the worst
trends       each machine's scores over the nights of a job
axis         the axis of times or numbers along which those two are drawn, as SVG paths
"""
