"""Lets an operation that runs out of memory succeed, by making room and calling it again.

`operations` catches the failure. `saved` is the first tier and `managed` the second. Nothing here knows of batches.
"""
