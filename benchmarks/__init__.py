"""Thresher measured beside hand-written floors and its peers. docs/performance.md has the method.

`plan` lists the cases and targets, `runner` gives each case its own place and processes, and
`step` is what those processes run. The peers' environment imports `step`, `workload` and `peers`.
"""
