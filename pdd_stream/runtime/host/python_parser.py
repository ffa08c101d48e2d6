"""Python's own parser, which reads the header of every NumPy file, takes one thread at a time.

In early releases of 3.11 and 3.12 its threads share one depth counter, and two at once can end in
a SystemError (CPython's gh-106905).
"""

import threading

PYTHON_PARSER = threading.RLock()
