"""The files that embedkit stores: caches, results, training runs, exports and answers to `annotate`."""
