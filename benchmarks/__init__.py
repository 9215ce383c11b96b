"""Thresher measured beside hand-written floors and its peers. docs/performance.md has the method.

`plan` lists the cases and targets, `rounds` puts their runs in pairs, `runner` gives each run its
own place and processes, and `step` is what those processes run. `results` holds the figures, which
`report`, `page` and `chart` show. The peers' environment imports `step`, `workload` and `peers`.
"""
