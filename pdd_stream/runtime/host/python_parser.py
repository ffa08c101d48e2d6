"""Python's own parser, which reads the header of every NumPy file, takes one thread at a time.

In early releases of 3.11 and 3.12 its threads share one depth counter, and two at once can end in
a SystemError (CPython's gh-106905).
"""

import os
import threading

PYTHON_PARSER = threading.RLock()

# A forked child must not inherit a lock that another thread holds.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=PYTHON_PARSER.acquire,
        after_in_parent=PYTHON_PARSER.release,
        after_in_child=PYTHON_PARSER.release,
    )
