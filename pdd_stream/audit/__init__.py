"""Looking at a finished model from outside.

`verify` checks its promises against its training data, by the plain loops of `brute_force`.
`evaluate` measures it on labelled rows. `report` writes a page about it, with the figures of
`plots` and the incidents of `timelines`.
"""
