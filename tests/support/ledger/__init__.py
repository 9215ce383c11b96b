"""A run of real workers under trouble, and a ledger outside the store that judges it.

`workload.py` is the app, whose handlers write down their calls. `traffic.py` publishes and
operates, and `cluster.py` strikes the workers and the servers. All of them only write `records.py`.
Afterwards `audit.py` reads those, and says which guarantees were broken.
"""
