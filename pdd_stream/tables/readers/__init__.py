"""The readers, each of which opens one kind of input as a `Source` of typed columns.

`files` chooses the reader for a path, and `objects` for something that is already in the process.
A reader that needs an optional library is imported only when it is used.
"""
